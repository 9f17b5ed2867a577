#include "engine/cpu/plain_backend.h"

#include <sys/mman.h>

#include <cstring>
#include <new>

#include "engine/cpu/host_loops.h"

namespace ddp {

void PlainBackend::run(const Op& op) {
  HostLoops loops(*this, pool_);
  op.visit([&](const auto& own) { own.run(loops); });
}

void PlainBackend::multiply(const BatchedMatmul& op) {
  const int terms = op.a.transposed ? op.a.area() : op.a.cols();
  for (int r = 0; r < op.c.rows(); ++r) {
    const auto at = [&](const Operand& m, int row, int col) {
      return m.pixel(r / op.c.area(), 0, m.transposed ? col : row)[m.transposed ? row : col];
    };
    for (int c = 0; c < op.c.cols(); ++c) {
      float sum = 0;
      for (int i = 0; i < terms; ++i) sum += at(op.a, r % op.c.area(), i) * at(op.b, i, c);
      op.c[r][c] = op.scale * sum;
    }
  }
}

std::shared_ptr<void> PlainBackend::allocate(std::size_t bytes) {
  constexpr std::size_t kHugePage = 2 << 20;
  const std::align_val_t alignment{bytes < kHugePage ? 256 : kHugePage};
  void* memory = operator new(bytes, alignment);
  // A product reads a column of a large matrix from as many small pages as it has rows.
  if (bytes >= kHugePage) madvise(memory, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
  return {std::memset(memory, 0, bytes), [=](void* own) { operator delete(own, alignment); }};
}

std::shared_ptr<const void> PlainBackend::place(std::shared_ptr<const void> host,
                                                std::size_t /*bytes*/) {
  return host;
}

void PlainBackend::upload(void* to, const void* host, std::size_t bytes) {
  std::memcpy(to, host, bytes);
}

void PlainBackend::download(void* host, const void* from, std::size_t bytes) {
  std::memcpy(host, from, bytes);
}

}  // namespace ddp
