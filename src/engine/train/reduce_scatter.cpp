#include "engine/train/reduce_scatter.h"

namespace ddp {
namespace {

Tensor typed_blocks(void* data, size_t count, Tensor::Type type) {
  return blocks_of(static_cast<float*>(data), count).with_type(type);
}

// `all` is the whole chunk.
PeerPieces shards_in(Tensor all, const Chunk& chunk) {
  const size_t part = chunk.part * all.element_bytes();
  return {all.data, part, part, all.bytes()};
}

Tensor shard_in(Tensor all, const Chunk& chunk, int rank) {
  const Shard own = chunk.of(rank);
  return all.slice(static_cast<int>((own.offset - chunk.offset) / kParameterBlock),
                   static_cast<int>(own.floats / kParameterBlock));
}

void gather_chunk(Communicator& communicator, Tensor all, const Chunk& chunk, int rank) {
  const Tensor own = shard_in(all, chunk, rank);
  communicator.exchange({own.data, 0, own.bytes()}, shards_in(all, chunk));
}

}  // namespace

Shard Chunk::of(int rank) const {
  const size_t first = std::min(rank * part, floats);
  return {offset + first, std::min(part, floats - first)};
}

// Four megabytes, or with many ranks enough that a message is not all latency.
std::vector<Chunk> chunks_of(size_t floats, int ranks) {
  const size_t row = size_t{kParameterBlock} * ranks;
  const size_t most = std::max<size_t>((1 << 20) / row, 1 << 10) * row;
  std::vector<Chunk> chunks;
  for (size_t offset = 0; offset < floats; offset += most) {
    const size_t own = std::min(most, floats - offset);
    chunks.push_back({{offset, own}, (own + row - 1) / row * kParameterBlock});
  }
  return chunks;
}

std::vector<Shard> optimizer_shards(const StepConfig& config, const World& world,
                                    const Model& model) {
  std::vector<Shard> shards;
  for (const Chunk& chunk :
       chunks_of(config.shard_optimizer ? model.layout().size() : 0, world.size()))
    shards.push_back(chunk.of(world.rank()));
  return shards;
}

void all_gather(Communicator& communicator, float* array, std::span<const Chunk> chunks, int rank) {
  for (const Chunk& chunk : chunks)
    gather_chunk(communicator, blocks_of(array + chunk.offset, chunk.floats), chunk, rank);
}

ScatteringReducer::ScatteringReducer(Replica replica, Communicator& communicator,
                                     const Optimizer& optimizer, const StepConfig& config)
    : Reducer(replica.model, communicator, optimizer),
      replica_(replica),
      type_(config.gradient_type),
      is_sharded_(config.shard_optimizer),
      // The norm of shards would depend on how many they are.
      gathers_gradients_(!is_sharded_ || (replica.is_reproducible && optimizer.clips())),
      chunks_(chunks_of(replica.model.layout().size(), replica.world.size())) {
  chunks_.push_back({{replica.model.layout().size(), kParameterBlock}, kParameterBlock});
  const size_t most = chunks_[0].part * replica.world.size();
  received_ = replica.backend.make<float>(most);
  if (type_ == Tensor::bf16) rounded_ = replica.backend.make<uint16_t>(most);
  size_t own = kParameterBlock;
  for (const Chunk& chunk : chunks_) own += chunk.of(replica.world.rank()).floats;
  const int64_t round = int64_t{replica.model.micro_batch_size()} * replica.world.size();
  if (replica.is_reproducible && config.global_batch_size > round)
    sums_ = replica.backend.make<float>(own);
}

// The last round's sum goes to the gradients, and an earlier one's to `sums`.
void ScatteringReducer::reduce_scatter(const Chunk& chunk, Tensor::Type type, float* sums,
                                       bool is_last) {
  const World& world = replica_.world;
  const Tensor gradients = optimizer_.gradients_of(chunk);
  const Tensor sent =
      type == Tensor::bf16 ? typed_blocks(rounded_.get(), chunk.floats, type) : gradients;
  if (type == Tensor::bf16) replica_.backend.run(CopyBlocks{gradients, sent});
  const Tensor own = shard_in(sent, chunk, world.rank());
  const Tensor received = typed_blocks(received_.get(), chunk.part * world.size(), type);
  communicator_.exchange(shards_in(sent, chunk),
                         {received.data, chunk.part * received.element_bytes(), own.bytes()});
  const Tensor kept = blocks_of(sums, own.size());
  replica_.backend.run(
      AddParts{.earlier = has_sums_ ? kept : Tensor(),
               .received = received,
               .part_rows = static_cast<int>(chunk.part / kParameterBlock),
               .ranks = world.size(),
               .rank = world.rank(),
               .own = own,
               .sum = is_last ? optimizer_.gradients_of(chunk.of(world.rank())) : kept});
}

// The rank that made a sum takes it rounded too, or the replicas would drift.
void ScatteringReducer::gather_gradients(const Chunk& chunk, Tensor::Type type) {
  const int rank = replica_.world.rank();
  if (type == Tensor::f32)
    return gather_chunk(communicator_, optimizer_.gradients_of(chunk), chunk, rank);
  const Tensor rounded = typed_blocks(rounded_.get(), chunk.floats, type);
  replica_.backend.run(
      CopyBlocks{optimizer_.gradients_of(chunk.of(rank)), shard_in(rounded, chunk, rank)});
  gather_chunk(communicator_, rounded, chunk, rank);
  replica_.backend.run(CopyBlocks{rounded, optimizer_.gradients_of(chunk)});
}

void ScatteringReducer::reduce(bool is_last) {
  for (size_t kept = 0; const Chunk& chunk : chunks_) {
    const bool is_loss = &chunk == &chunks_.back();
    const Tensor::Type type = is_loss ? Tensor::f32 : type_;
    reduce_scatter(chunk, type, sums_ ? sums_.get() + kept : nullptr, is_last);
    kept += chunk.of(replica_.world.rank()).floats;
    if (is_last && (gathers_gradients_ || is_loss)) gather_gradients(chunk, type);
    if (!is_last && is_loss) replica_.backend.run(CopyBlocks{{}, optimizer_.gradients_of(chunk)});
  }
  has_sums_ = !is_last;
}

void ScatteringReducer::record_reduction(OpList& step) {
  step.ops.emplace_back(
      collective(gathers_gradients_ ? "ReduceScatter+AllGather" : "ReduceScatter",
                 model_.gradients_in(step, {0, model_.layout().size()}).with_type(type_),
                 [this](const MicroBatch& batch) { reduce(batch.is_last); }));
}

// To be reproducible, no rank may add up its own micro-batches first. So each is reduced by itself.
void ScatteringReducer::record_bucket(OpList& step, size_t offset) {
  if (replica_.is_reproducible && offset == 0) record_reduction(step);
}

void ScatteringReducer::record_all_reduce(OpList& step) {
  if (!replica_.is_reproducible) record_reduction(step);
}

void ScatteringReducer::record_update(OpList& step) {
  if (gathers_gradients_) {
    optimizer_.record_clipping(step);
  } else {
    optimizer_.record_clipping_of_shards(step, collective("AllReduce", {}, [this](const auto&) {
                                           communicator_.start_all_reduce(optimizer_.squared_norm(),
                                                                          1);
                                           communicator_.finish_all_reduces();
                                         }));
  }
  optimizer_.record_update(step);
  if (!is_sharded_) return;
  const Tensor weights = model_.weights_in(step, {0, model_.layout().size()});
  step.ops.emplace_back(collective("AllGather", weights, [this](const auto&) {
    all_gather(communicator_, model_.weights(), std::span(chunks_).first(chunks_.size() - 1),
               replica_.world.rank());
  }));
  if (const Tensor copy = model_.bf16_weights_in(step, {0, model_.layout().size()}))
    step.ops.emplace_back(CopyBlocks{weights, copy});
}

}  // namespace ddp
