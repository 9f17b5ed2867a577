// A tuned kernel proves itself before a job uses it: on a small seeded problem of the job's widths,
// it must give the results of the plain operations that it replaces. That finds a GPU or a
// compiler that the kernel does not suit. Large batches and every flag are left to the tests.
#pragma once

#include "engine/ops/backend.h"

namespace ddp::cuda {

constexpr double kFp32Tolerance = 1e-3;
constexpr const char* kWrongResults = "its results are not those of the host.";

// Whether the error is within that share of the distance that the plain form has moved the values
// from `start`. Rounding stays far below it.
bool agree(const std::vector<float>& tuned, const std::vector<float>& plain, const float* start,
           double tolerance = kFp32Tolerance);

// Two recorded lists that do the same work. The plain one starts with a Gather, and runs on the
// host.
struct Proof {
  static constexpr int kSteps = 2;  // the second starts from moments and weights that have moved
  static constexpr int kBatch = 3;
  static constexpr float kRate = 0.01F;

  Ops plain, tuned;  // what the first of `tuned` writes is compared, tensor by tensor
  int classes = 0;

  // Returns what is wrong, or nothing. It leaves the job's own tensors alone.
  std::string fault_on(Backend& gpu, Backend& host) const;
};

}  // namespace ddp::cuda
