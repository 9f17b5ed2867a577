#include "emulator/tensor_cores.h"

#include <cstring>

#include "emulator/machine.h"
#include "emulator/threads.h"

namespace ddp::emulator {
namespace {

constexpr size_t kRowBytes = 16;  // of an 8 x 8 matrix, and the most that a copy takes

void require_alignment(const void* address, size_t bytes) {
  if (reinterpret_cast<uintptr_t>(address) % bytes != 0) fault("misaligned address");
}

struct MatrixLoad {
  uint32_t* words;
  const uint16_t* row;
  bool is_transposed;
};

void load_for_all(std::span<void* const> lanes) {
  const auto of = [&](int lane) { return *static_cast<const MatrixLoad*>(lanes[lane]); };
  for (int lane = 0; lane < kWarpSize; ++lane) {
    const int g = lane / 4;
    const int t = lane % 4;
    for (int i = 0; i < 4; ++i) {
      const auto element = [&](int k) -> uint32_t {
        return of(lane).is_transposed ? of(8 * i + 2 * t + k).row[g] : of(8 * i + g).row[2 * t + k];
      };
      of(lane).words[i] = element(0) | element(1) << 16;
    }
  }
}

struct Fragments {
  float* c;
  const uint32_t* a;
  uint32_t b[2];
};

float half_of(uint32_t word, int half) { return std::bit_cast<float>(word >> 16 * half << 16); }

void multiply_for_all(std::span<void* const> lanes) {
  float a[16][16];
  float b[16][8];
  for (int lane = 0; lane < kWarpSize; ++lane) {
    const auto& own = *static_cast<const Fragments*>(lanes[lane]);
    const int g = lane / 4;
    for (int half = 0; half < 2; ++half) {
      const int k = lane % 4 * 2 + half;
      for (int i = 0; i < 4; ++i) a[g + i % 2 * 8][k + i / 2 * 8] = half_of(own.a[i], half);
      for (int i = 0; i < 2; ++i) b[k + i * 8][g] = half_of(own.b[i], half);
    }
  }
  float c[16][8]{};
  for (int r = 0; r < 16; ++r) {
    for (int k = 0; k < 16; ++k) {
      for (int col = 0; col < 8; ++col) c[r][col] += a[r][k] * b[k][col];
    }
  }
  for (int lane = 0; lane < kWarpSize; ++lane) {
    float* sums = static_cast<const Fragments*>(lanes[lane])->c;
    for (int i = 0; i < 4; ++i) sums[i] += c[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
  }
}

}  // namespace

void copy_async(void* to, const void* from, size_t bytes) {
  require_alignment(to, bytes);
  require_alignment(from, bytes);
  if (from != nullptr) check_access(from, bytes, /*write=*/false);
  check_access(to, bytes, /*write=*/true);
  std::memset(to, 0xff, bytes);
  pending_copies().push_back({to, from, bytes});
}

void await_copies() {
  constexpr char kZeros[kRowBytes]{};
  for (const auto& [to, from, bytes] : pending_copies()) {
    check_access(to, bytes, /*write=*/true);
    std::memcpy(to, from != nullptr ? from : kZeros, bytes);
  }
  pending_copies().clear();
}

void load_matrices(uint32_t* words, const uint16_t* row, bool is_transposed, int line) {
  require_alignment(row, kRowBytes);
  check_matrix_row(row, kRowBytes);
  MatrixLoad own{words, row, is_transposed};
  meet_in_warp(&own, load_for_all, line);
}

void mma(float* c, const uint32_t* a, uint32_t b0, uint32_t b1, int line) {
  Fragments own{c, a, {b0, b1}};
  meet_in_warp(&own, multiply_for_all, line);
}

}  // namespace ddp::emulator
