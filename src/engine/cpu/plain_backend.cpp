#include "engine/cpu/plain_backend.h"

#include <sys/mman.h>

#include <cstring>
#include <new>

namespace ddp {

// The loops of ops/loops.h. A thread takes its own copy of the operation, which stays in registers.
class HostLoops {
 public:
  HostLoops(PlainBackend& backend, ThreadPool& pool) : backend_(backend), pool_(pool) {}

  template <class Op>
  void elements(const Tensor& all, const Op& op) {
    split(all.rows(), all.cols(), [&](int begin, int end) {
      const Op own = in_fp32(op);
      for (int r = begin, cols = all.cols(); r < end; ++r) {
#pragma omp simd
        for (int c = 0; c < cols; ++c) own.element(r, c);
      }
    });
  }

  template <class Op>
  void rows(int64_t count, int cols, const Op& op) {
    split(count, cols, [&](int begin, int end) {
      const Op own = in_fp32(op);
      for (int r = begin; r < end; ++r) own.row(r, OneLane());
    });
  }

  template <class Op>
  void total(const Tensor& all, const Op& op) {
    Sums sums;
    for (int r = 0; r < all.rows(); ++r) sums += op.row(r, OneLane());
    op.finish(sums);
  }

  // Neighbouring columns go together, since they share their cache lines.
  template <class Op>
  void columns(const Tensor& all, const Op& op) {
    constexpr int kWidth = 256;
    split(all.cols(), all.rows(), [&](int begin, int end) {
      const Op own = in_fp32(op);
      for (int first = begin; first < end; first += kWidth) {
        const int width = std::min(kWidth, end - first);
        double sums[2][kWidth]{};
        for (int r = 0; r < all.rows(); ++r) {
#pragma omp simd
          for (int c = 0; c < width; ++c) add(own.terms(r, first + c), sums[0][c], sums[1][c]);
        }
        for (int c = 0; c < width; ++c) op.finish(first + c, {sums[0][c], sums[1][c]});
      }
    });
  }

  void multiply(const Products& op) { backend_.multiply(op); }

 private:
  static void add(Terms terms, double& first, double& second) {
    first += terms.first;
    second += terms.second;
  }

  // The host has no bf16. Told so, the compiler leaves out that branch, and vectorises the loops.
  template <class Op>
  [[gnu::always_inline]] static Op in_fp32(Op op) {
    const auto tell = []<class Part>(Part& part) {
      if constexpr (std::is_base_of_v<Tensor, Part>) {
        if (part.type == Tensor::bf16) __builtin_unreachable();
      }
    };
    if constexpr (requires { op.arguments(); })
      std::apply([&](auto&... parts) { (tell(parts), ...); }, op.arguments());
    return op;
  }

  template <class Body>
  void split(int64_t count, int64_t elements_each, const Body& body) {
    pool_.parallel_for(kWorkPerElement * static_cast<double>(count * elements_each), count, body);
  }

  PlainBackend& backend_;
  ThreadPool& pool_;
};

Form PlainBackend::run(const Op& op) {
  HostLoops loops(*this, pool_);
  std::visit([&](const auto& own) { own.run(loops); }, op);
  return Form::plain;
}

void PlainBackend::multiply(const Products& op) {
  const int terms = op.a.transposed ? op.a.area() : op.a.cols();
  for (int r = 0; r < op.c.rows(); ++r) {
    const auto at = [&](const Factor& m, int row, int col) {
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
