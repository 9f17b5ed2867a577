// Matrix products by one warp on the tensor cores, in bf16 with sums in fp32. primitives.cuh says
// which elements each lane has. Everything here is unrolled, so that the arrays are registers.
//
//   sums     float[kStack][kCols / 2]   kStack x 16 rows: the c's of mma(), side by side
//   operand  uint32_t[kStack][4]        the same rows, and 16 columns: the a's of mma()
#pragma once

#include "cuda/device.cuh"
#include "cuda/primitives.cuh"
#include "engine/ops/attention.h"

namespace ddp::cuda {

// In global memory. Each row starts at a multiple of 16 bytes.
struct Bf16Rows {
  uint16_t* data = nullptr;
  int stride = 0;

  Bf16Rows() = default;
  explicit Bf16Rows(const Tensor& x) : data(x.as<uint16_t>()), stride(x.stride) {}

  DDP_DEVICE Bf16Rows from(int64_t row, int col) const {
    Bf16Rows part = *this;
    part.data += row * stride + col;
    return part;
  }
};

// The padding spreads eight rows over all the banks.
template <int kCols>
using SharedRow = uint16_t[kCols + 8];

// The four lanes of a quad share two rows of 16 sums: quad() and quad() + 8.
DDP_DEVICE int quad() { return lane() / 4; }
DDP_DEVICE int pair() { return lane() % 4 * 2; }  // the lane's first column

// Of a lane's i-th sum: which of its two rows it is in, and how far its column is from pair().
DDP_DEVICE constexpr int row_of(int i) { return i / 2 % 2; }
DDP_DEVICE constexpr int col_of(int i) { return i / 4 * 8 + i % 2; }

DDP_DEVICE float max_over_quad(float x) {
  x = fmaxf(x, __shfl_xor_sync(kAllLanes, x, 1));
  return fmaxf(x, __shfl_xor_sync(kAllLanes, x, 2));
}

DDP_DEVICE float sum_over_quad(float x) {
  x += __shfl_xor_sync(kAllLanes, x, 1);
  return x + __shfl_xor_sync(kAllLanes, x, 2);
}

// The shuffle tells the compiler that the whole warp has the same value.
DDP_DEVICE int uniform_warp() { return __shfl_sync(kAllLanes, warp(), 0); }

// kCopiers threads start to copy kRows rows. Those from `rows` on become zeros.
template <int kRows, int kCopiers, int kPitch>
DDP_DEVICE void copy_rows(uint16_t (*to)[kPitch], Bf16Rows from, int rows) {
  constexpr int kCopiesInRow = kPitch / 8 - 1;
  constexpr int kAtOnce = kCopiers / kCopiesInRow;
  const int row = threadIdx.x % kCopiers / kCopiesInRow;
  const int col = threadIdx.x % kCopiesInRow * 8;
  const uint16_t* source = from.data + (row * from.stride + col);
  DDP_UNROLL for (int r = 0; r < kRows; r += kAtOnce, source += kAtOnce * from.stride) {
    copy_async(to[r + row] + col, source, r < rows - row);
  }
}

// What a lane gives to load_matrices() for the four quarters of the 16 x 16 from `col` on.
template <int kPitch>
DDP_DEVICE const uint16_t* down_first(uint16_t (*rows)[kPitch], int col) {
  return rows[lane() % 16] + lane() / 16 * 8 + col;
}
template <int kPitch>
DDP_DEVICE const uint16_t* across_first(uint16_t (*rows)[kPitch], int col) {
  return rows[lane() % 8 + lane() / 16 * 8] + (lane() & 8) + col;
}

// Whole rows, as an operand for every 16 columns.
template <int kSteps, int kStack, int kPitch>
DDP_DEVICE void load_operands(uint32_t (&a)[kSteps][kStack][4], uint16_t (*rows)[kPitch]) {
  DDP_UNROLL for (int k = 0; k < kSteps; ++k) {
    DDP_UNROLL for (int m = 0; m < kStack; ++m) {
      load_matrices(a[k][m], down_first(rows + 16 * m, 16 * k));
    }
  }
}

// Rounds the 16 columns of c from `col` on.
template <int kStack, int kSums>
DDP_DEVICE void to_operand(uint32_t (&a)[kStack][4], const float (&c)[kStack][kSums], int col) {
  DDP_UNROLL for (int m = 0; m < kStack; ++m) {
    DDP_UNROLL for (int i = 0; i < 4; ++i) {
      a[m][i] = pack_bf16(c[m][col / 2 + 2 * i], c[m][col / 2 + 2 * i + 1]);
    }
  }
}

// The 16 columns of c from `col` on += a b.
template <int kStack, int kSums>
DDP_DEVICE void add_product(float (&c)[kStack][kSums], int col, const uint32_t (&a)[kStack][4],
                            const uint32_t (&b)[4]) {
  DDP_UNROLL for (int m = 0; m < kStack; ++m) {
    mma(c[m] + col / 2, a[m], b[0], b[1]);
    mma(c[m] + col / 2 + 4, a[m], b[2], b[3]);
  }
}

// c += a b^T, over whole rows.
template <int kStack, int kSums, int kSteps, int kPitch>
DDP_DEVICE void add_abt(float (&c)[kStack][kSums], const uint32_t (&a)[kSteps][kStack][4],
                        uint16_t (*b)[kPitch]) {
  DDP_UNROLL for (int k = 0; k < kSteps; ++k) {
    DDP_UNROLL for (int col = 0; col < 2 * kSums; col += 16) {
      uint32_t part[4];
      load_matrices(part, across_first(b + col, 16 * k));
      add_product(c, col, a[k], part);
    }
  }
}

// c += a b, over 16 rows of b, and its columns from `first` on.
template <int kStack, int kSums, int kPitch>
DDP_DEVICE void add_ab(float (&c)[kStack][kSums], const uint32_t (&a)[kStack][4],
                       uint16_t (*b)[kPitch], int first = 0) {
  DDP_UNROLL for (int col = 0; col < 2 * kSums; col += 16) {
    uint32_t part[4];
    load_transposed_matrices(part, down_first(b, first + col));
    add_product(c, col, a, part);
  }
}

// Two lanes whose numbers differ in `bit` swap the first one's `high` for the second one's `low`.
DDP_DEVICE void trade(uint32_t& low, uint32_t& high, int bit) {
  const bool is_second = (lane() & bit) != 0;
  const uint32_t got = __shfl_xor_sync(kAllLanes, is_second ? low : high, bit);
  low = is_second ? got : low;
  high = is_second ? high : got;
}

// Stores up to 16 rows, and scales the lane's two by `upper` and `lower`. A quad transposes its
// words, so that each lane stores 16 bytes.
template <int kSums>
DDP_DEVICE void store_rows(Bf16Rows to, int rows, const float (&c)[kSums], float upper,
                           float lower) {
  DDP_UNROLL for (int r = 0; r < 2; ++r) {
    DDP_UNROLL for (int col = 0; col < 2 * kSums; col += 32) {
      const float* from = c + col / 2 + 2 * r;
      const float scale = r == 0 ? upper : lower;
      uint32_t words[4];
      DDP_UNROLL for (int i = 0; i < 4; ++i) {
        words[i] = pack_bf16(from[4 * i] * scale, from[4 * i + 1] * scale);
      }
      trade(words[0], words[1], 1);
      trade(words[2], words[3], 1);
      trade(words[0], words[2], 2);
      trade(words[1], words[3], 2);
      const int row = 8 * r + quad();
      store_words(to.data + (row * to.stride + 4 * pair()) + col, words, row < rows);
    }
  }
}

}  // namespace ddp::cuda
