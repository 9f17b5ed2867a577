#pragma once

#include <map>
#include <set>

#include "engine/ops/backend.h"

namespace ddp {

// Memory for activations and their gradients. A tensor takes a buffer from its first operation to
// its last, and then leaves it to another.
class BufferPool {
 public:
  // For lists that never run at the same time, and so may share all buffers.
  void assign(Ops& ops);
  size_t bytes() const;
  void allocate(Backend& backend);

 private:
  // Where the padding starts: after so many columns of that type. It must stay zero, so only
  // tensors with the same padding may share a buffer.
  using Padding = std::pair<int, Tensor::Type>;

  struct Buffer {
    Padding padding;
    size_t bytes = 0;
    size_t free_from = 0;  // the index of the first operation that may have it next
    std::shared_ptr<float> memory{};
  };

  // These go by a buffer's index.
  size_t take_free(const Tensor& tensor);
  void release(size_t index);

  std::deque<Buffer> buffers_;
  std::map<Padding, std::set<std::pair<size_t, size_t>>> free_;  // their bytes and indices
};

}  // namespace ddp
