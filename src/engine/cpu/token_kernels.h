// The part of the fast backend for operations on many rows, as a transformer's are.
#pragma once

#include "engine/cpu/row_stride.h"
#include "engine/cpu/thread_pool.h"
#include "engine/ops/backend.h"

namespace ddp {

// From this many multiply-adds on, any linear layer's forward repays the packing of its weights.
constexpr double kLargeGemm = 1 << 28;

// Memory that grows as kernels need it. Nothing stays in it from one operation to the next.
class ScratchFloats {
 public:
  float* at_least(size_t floats, Backend& memory) {
    if (floats > size_) {
      *this = {};  // or both would be held at once
      floats_ = memory.make<float>(floats);
      size_ = floats;
    }
    return floats_.get();
  }

 private:
  std::shared_ptr<float> floats_;
  size_t size_ = 0;
};

class Kernels {
 public:
  virtual ~Kernels() = default;

  // Whether it has a kernel for the operation and its shape. run() takes no other.
  virtual bool has_kernel(const Op& op) const = 0;
  virtual void run(const Op& op) = 0;
};

class TokenKernels : public Kernels {
 public:
  virtual void multiply_each(const BatchedMatmul& op) = 0;
  virtual void multiply(Operand a, Operand b, bool keep, Tensor c) = 0;  // as small_conv() wants it
};

std::unique_ptr<TokenKernels> make_token_kernels(Backend& memory, ThreadPool& pool);

}  // namespace ddp
