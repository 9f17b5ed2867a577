#include "engine/nn/buffer_pool.h"

#include <algorithm>

namespace ddp {
namespace {

std::vector<Tensor> tensors_of(Op& op) {
  std::vector<Tensor> tensors;
  for (const Signature::Argument& argument : op.signature()) tensors.push_back(*argument.tensor);
  return tensors;
}

}  // namespace

// The smallest that is large enough, or else the one that has least to grow.
size_t BufferPool::take_free(const Tensor& tensor) {
  const Padding padding =
      tensor.stride == tensor.cols() ? Padding() : Padding(tensor.cols(), tensor.type);
  auto& candidates = free_[padding];
  if (candidates.empty()) {
    buffers_.push_back({padding});
    return buffers_.size() - 1;
  }
  const size_t bytes = std::min<size_t>(tensor.bytes(), candidates.rbegin()->first);
  return candidates.extract(candidates.lower_bound({bytes, 0})).value().second;
}

void BufferPool::release(size_t index) {
  free_[buffers_[index].padding].emplace(buffers_[index].bytes, index);
}

void BufferPool::assign(Ops& ops) {
  for (size_t index = 0; index < buffers_.size(); ++index) release(index);
  std::map<void*, size_t> last_use;
  for (size_t i = 0; i < ops.size(); ++i) {
    for (const Tensor& t : tensors_of(ops[i]))
      last_use[t.data] = Storage::of(t).is_output ? ops.size() : i;
  }
  std::map<void*, size_t> taken;
  for (size_t i = 0; i < ops.size(); ++i) {
    const std::vector<Tensor> tensors = tensors_of(ops[i]);
    const auto dying = std::ranges::find_if(tensors, [&](const Tensor& t) {
      return taken.contains(t.data) && last_use[t.data] == i && have_one_shape(t, tensors.back()) &&
             t.type == tensors.back().type;
    });
    for (const Tensor& tensor : tensors) {
      if (Storage::of(tensor).array != nullptr) continue;
      const bool in_place =
          &tensor == &tensors.back() && dying != tensors.end() && ops[i].signature().works_in_place;
      const size_t index = in_place ? taken[dying->data] : take_free(tensor);
      Buffer& buffer = buffers_[index];
      buffer.bytes = std::max(buffer.bytes, tensor.bytes());
      buffer.free_from = last_use[tensor.data] + 1;
      taken[tensor.data] = index;
      Storage::of(tensor).array = &buffer.memory;
    }
    for (const Tensor& tensor : tensors) {
      const auto own = taken.find(tensor.data);
      if (own != taken.end() && buffers_[own->second].free_from == i + 1) release(own->second);
    }
  }
}

size_t BufferPool::bytes() const {
  size_t total = 0;
  for (const Buffer& buffer : buffers_) total += buffer.bytes;
  return total;
}

void BufferPool::allocate(Backend& backend) {
  for (Buffer& buffer : buffers_) buffer.memory = backend.make<float>((buffer.bytes + 3) / 4);
}

}  // namespace ddp
