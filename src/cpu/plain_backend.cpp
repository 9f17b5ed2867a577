#include "cpu/plain_backend.h"

#include <cstring>
#include <new>

namespace ddp {

// The loops of ops/loops.h. A thread takes its own copy of the operation, which stays in registers.
class HostLoops {
 public:
  explicit HostLoops(ThreadPool& pool) : pool_(pool) {}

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

  template <class Op>
  void columns(const Tensor& all, const Op& op) {
    split(all.cols(), all.rows(), [&](int begin, int end) {
      for (int c = begin; c < end; ++c) {
        Sums sums;
        for (int r = 0; r < all.rows(); ++r) {
          const Terms terms = op.terms(r, c);
          sums += {terms.first, terms.second};
        }
        op.finish(c, sums);
      }
    });
  }

  void multiply(const Products& op) {
    const int terms = op.a.transposed ? op.a.area() : op.a.cols();
    split(op.c.rows(), op.c.cols(), [&](int begin, int end) {
      for (int r = begin; r < end; ++r) {
        const auto at = [&](const Factor& m, int row, int col) {
          return m.pixel(r / op.c.area(), 0, m.transposed ? col : row)[m.transposed ? row : col];
        };
        for (int c = 0; c < op.c.cols(); ++c) {
          float sum = 0;
          for (int i = 0; i < terms; ++i) sum += at(op.a, r % op.c.area(), i) * at(op.b, i, c);
          op.c[r][c] = op.scale * sum;
        }
      }
    });
  }

 private:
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

  ThreadPool& pool_;
};

Form PlainBackend::run(const Op& op) {
  HostLoops loops(pool_);
  std::visit([&](const auto& own) { own.run(loops); }, op);
  return Form::plain;
}

std::shared_ptr<void> PlainBackend::allocate(std::size_t bytes) {
  constexpr std::align_val_t kAlignment{256};
  return {std::memset(operator new(bytes, kAlignment), 0, bytes),
          [](void* memory) { operator delete(memory, kAlignment); }};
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
