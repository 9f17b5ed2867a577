#include "cuda/norm_fusion.h"

#include <algorithm>

#include "engine/ops/dataflow.h"

namespace ddp::cuda {
namespace {

bool has_type_of(const Tensor& x, std::initializer_list<Tensor> others) {
  return std::all_of(others.begin(), others.end(),
                     [&](const Tensor& other) { return !other || other.type == x.type; });
}

bool is_served(const BatchNorm& norm) {
  return norm.x.rank == 4 && norm.x.cols() % channels_in_a_pack(norm.x) == 0 &&
         has_type_of(norm.x, {norm.y, norm.shortcut});
}

// Fuses one norm, and notes the indices of the operations that go into it.
class NormFusion {
 public:
  NormFusion(OpList& list, Dataflow& flow, const BatchNorm& norm, size_t index)
      : list_(list), flow_(flow), forward_{norm}, index_(index) {
    for (const size_t reader : flow.readers(norm.statistics)) {
      if (flow[reader].is_any_of<BatchNormBackward>()) backward_index_ = reader;
    }
    if (backward_index_) backward_.norm = *flow.get_if<BatchNormBackward>(backward_index_);
  }

  // Returns no indices if the kernels do not serve it.
  std::set<size_t> apply() {
    const BatchNormBackward& plain = backward_.norm;
    const bool has_other_relu = plain.relu_y && plain.relu_y.data != forward_.norm.y.data;
    if (has_other_relu || !has_type_of(forward_.norm.x, {plain.x, plain.dy})) return {};
    members_.insert(index_);
    take_pool();
    take_projection();
    if (backward_index_) {
      if (plain.relu_y) backward_.dz = plain.dy;
      take_sum_of_gradients();
      if (plain.relu || plain.relu_y || forward_.is_pooled)
        forward_.mask = backward_.mask = new_mask();
      members_.insert(*backward_index_);
      flow_.replace(*backward_index_, backward_);
    }
    flow_.replace(index_, forward_);
    return members_;
  }

 private:
  void take(size_t index) {
    members_.insert(index);
    flow_.erase(index);
  }

  void take_pool() {
    BatchNorm& norm = forward_.norm;
    const std::multiset<size_t>& readers = flow_.readers(norm.y);
    if (readers.size() != 1 || Storage::of(norm.y).is_output || norm.shortcut || norm.relu) return;
    const size_t index = *readers.begin();
    const std::optional<MaxPool> pool = flow_.get_if<MaxPool>(index);
    if (!pool || !pool->relu || pool->window.size != 3 || pool->window.stride != 2 ||
        pool->window.pad != 1 || !has_type_of(norm.x, {pool->y}) ||
        flow_.readers(pool->taps).size() != (backward_index_ ? 1 : 0))
      return;
    if (backward_index_) {
      const std::optional<size_t> source =
          flow_.private_producer(backward_.norm.dy, *backward_index_);
      const auto unpool = flow_.get_if<MaxPoolBackward>(source);
      if (!unpool || !has_type_of(norm.x, {unpool->dy}) ||
          !flow_.can_move(*source, *backward_index_))
        return;
      backward_.norm.dy = unpool->dy;
      take(*source);
    }
    norm.y = pool->y;
    norm.relu = forward_.is_pooled = backward_.is_pooled = true;
    take(index);
  }

  // A shortcut that comes straight from another norm is never stored.
  void take_projection() {
    Tensor& shortcut = forward_.norm.shortcut;
    const std::optional<size_t> source =
        shortcut ? flow_.private_producer(shortcut, index_) : std::nullopt;
    std::optional<FusedNorm> other = flow_.get_if<FusedNorm>(source);
    if (!other || other->norm.relu || other->norm.shortcut) return;
    forward_.projection = static_cast<const NormalisedChannels&>(other->norm);
    shortcut = other->norm.x;
    other->norm.y = {};
    members_.insert(*source);
    flow_.replace(*source, *other);
  }

  void take_sum_of_gradients() {
    Tensor& dy = backward_.norm.dy;
    const std::optional<size_t> source = flow_.producer(dy, *backward_index_);
    const std::optional<Add> sum = flow_.get_if<Add>(source);
    if (!sum || !has_type_of(dy, {sum->a, sum->b})) return;
    // The pool's backward, which has read it, is gone.
    const size_t readers = flow_.readers(dy).size() + (forward_.is_pooled ? 1 : 0);
    if ((readers > 1 && !backward_.dz) || !flow_.can_move(*source, *backward_index_)) return;
    dy = sum->a;
    backward_.other_dy = sum->b;
    take(*source);
  }

  Tensor new_mask() {
    const BatchNorm& norm = forward_.norm;
    const int groups = forward_.is_pooled ? norm.y.area() : (norm.x.area() + 3) / 4;
    const int packs = norm.x.cols() / channels_in_a_pack(norm.x);
    return list_.like({norm.x.data, {norm.x.count(), groups, packs}, Tensor::i32});
  }

  OpList& list_;
  Dataflow& flow_;
  FusedNorm forward_;
  FusedNormBackward backward_{};
  size_t index_;
  std::optional<size_t> backward_index_;
  std::set<size_t> members_;
};

}  // namespace

Replaced fuse_norms(OpList& list) {
  std::map<size_t, Op> originals;
  for (size_t i = 0; i < list.ops.size(); ++i) {
    if (list.ops[i].is_any_of<BatchNorm, BatchNormBackward, MaxPool, MaxPoolBackward, Add>())
      originals.emplace(i, list.ops[i]);
  }
  Replaced replaced;
  Dataflow flow(list);
  flow.for_each<BatchNorm>([&](const BatchNorm& norm, size_t index) {
    if (!is_served(norm)) return;
    Ops plain;
    for (const size_t member : NormFusion(list, flow, norm, index).apply())
      plain.insert(plain.end(), originals.at(member));
    if (!plain.empty()) replaced.push_back(plain);
  });
  return replaced;
}

}  // namespace ddp::cuda
