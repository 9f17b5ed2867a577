#include "engine/train/optimizer_state.h"

#include "engine/train/broadcast.h"
#include "engine/train/reduce_scatter.h"

namespace ddp {

void OptimizerState::on_root(const std::function<void()>& work) {
  World& world = replica_.world;
  if (!is_sharded_) return world.on_root(work);
  gathered_ = nullptr;
  std::exception_ptr error;
  try {
    if (world.is_root()) work();
  } catch (const std::exception&) {
    error = std::current_exception();
  }
  // The other ranks serve rank 0's requests here. When it comes here too, it has no more.
  while (true) {
    const auto request = static_cast<int>(world.max(-1));
    if (request < 0) break;
    answer(request);
  }
  world.together([&] {
    if (error) std::rethrow_exception(error);
  });
}

void OptimizerState::call(Direction direction, float* moment) {
  const auto moments = optimizer_.moments();
  const auto number = static_cast<int>(std::distance(
      moments.begin(), std::ranges::find(moments, moment, &decltype(moments)::value_type::second)));
  answer(static_cast<int>(replica_.world.max(number * kDirections + direction)));
}

void OptimizerState::answer(int request) {
  const auto moments = optimizer_.moments();
  float* moment = std::next(moments.begin(), request / kDirections)->second;
  const std::span<float> whole =
      replica_.model.gradients_and_loss().first(replica_.model.layout().size());
  const bool gathers = request % kDirections == kGather;
  World& world = replica_.world;
  if (!gathers) ddp::broadcast(world, replica_.backend, whole);
  optimizer_.copy_shards(moment, /*to_gradients=*/gathers);
  const std::vector<Chunk> chunks = chunks_of(whole.size(), world.size());
  if (gathers)
    communicator_.watch([&] { all_gather(communicator_, whole.data(), chunks, world.rank()); });
  replica_.backend.read(whole.data());  // which waits for the queue
  gathered_ = moment;
}

StateDict OptimizerState::state_dict(const Downloader& download) {
  if (!is_sharded_) return optimizer_.state_dict(download);
  return optimizer_.state_dict(download, [this](float* moment) {
    if (moment != gathered_) call(kGather, moment);
  });
}

void OptimizerState::load_state_dict(StateDict tensors) {
  if (!is_sharded_) return optimizer_.load_state_dict(std::move(tensors));
  optimizer_.load_state_dict(std::move(tensors), [this](float* moment) { call(kScatter, moment); });
}

void OptimizerState::broadcast() {
  if (is_sharded_) return;
  for (const std::span<float> array : arrays())
    ddp::broadcast(replica_.world, replica_.backend, array);
}

}  // namespace ddp
