#include "nn/buffer_pool.h"

#include <algorithm>

#include "ops/arguments.h"

namespace ddp {
namespace {

bool works_in_place(const Op& op) {
  return std::visit(
      [](const auto& own) {
        return requires { own.kInPlace; };
      },
      op);
}

}  // namespace

// The smallest that is large enough, or else the one that has least to grow.
BufferPool::Buffer& BufferPool::best_free(const Tensor& tensor, size_t now) {
  const Padding padding =
      tensor.stride == tensor.cols() ? Padding() : Padding(tensor.cols(), tensor.type);
  const auto misfit = [&](const Buffer& buffer) {
    const ptrdiff_t spare = static_cast<ptrdiff_t>(buffer.bytes - tensor.bytes());
    return std::pair(spare < 0, std::abs(spare));
  };
  Buffer* best = nullptr;
  for (Buffer& buffer : buffers_) {
    if (buffer.padding != padding || buffer.free_from > now) continue;
    if (best == nullptr || misfit(buffer) < misfit(*best)) best = &buffer;
  }
  return best != nullptr ? *best : buffers_.emplace_back(Buffer{padding});
}

void BufferPool::assign(const Ops& ops) {
  for (Buffer& buffer : buffers_) buffer.free_from = 0;
  std::map<void*, size_t> last_use;
  for (size_t i = 0; i < ops.size(); ++i) {
    for (const Tensor& t : tensors_of(ops[i]))
      last_use[t.data] = Storage::of(t).is_output ? ops.size() : i;
  }
  std::map<void*, Buffer*> taken;
  for (size_t i = 0; i < ops.size(); ++i) {
    const std::vector<Tensor> tensors = tensors_of(ops[i]);
    const auto dying = std::ranges::find_if(tensors, [&](const Tensor& t) {
      return taken.contains(t.data) && last_use[t.data] == i && have_one_shape(t, tensors.back()) &&
             t.type == tensors.back().type;
    });
    for (const Tensor& tensor : tensors) {
      if (Storage::of(tensor).array != nullptr) continue;
      const bool in_place =
          &tensor == &tensors.back() && dying != tensors.end() && works_in_place(ops[i]);
      Buffer& buffer = in_place ? *taken[dying->data] : best_free(tensor, i);
      buffer.bytes = std::max(buffer.bytes, tensor.bytes());
      buffer.free_from = last_use[tensor.data] + 1;
      taken[tensor.data] = &buffer;
      Storage::of(tensor).array = &buffer.memory;
    }
  }
}

void BufferPool::allocate(Backend& backend) {
  for (Buffer& buffer : buffers_) buffer.memory = backend.make<float>((buffer.bytes + 3) / 4);
}

}  // namespace ddp
