#include <hwy/targets.h>

#include "engine/cpu/fast_backend.h"
#include "engine/cpu/plain_backend.h"
#include "support/backend_test.h"

namespace ddp {
namespace {

// The backend of a processor that has `target` and no other instruction set.
std::unique_ptr<Backend> make_for(int64_t target, int threads) {
  hwy::SetSupportedTargetsForTest(target);
  auto backend = make_fast_backend(threads);
  hwy::SetSupportedTargetsForTest(0);
  return backend;
}

struct Target {
  int64_t bits;
  const char* name;
  const char* details;
};

class InstructionSet : public testing::TestWithParam<Target> {};

const std::vector<Target> kTargets {
#if HWY_ARCH_X86
  {HWY_AVX3, "Avx512", "AVX-512"}, {HWY_AVX2, "Avx2", "AVX2"},
#endif
#if HWY_ARCH_ARM_A64  // where every processor has NEON, and no portable code is built
      {HWY_NEON, "Neon", "NEON"},
#else
  {HWY_EMU128 | HWY_SCALAR, "Portable", "portable"},
#endif
};

bool runs_here(const Target& target) { return (hwy::SupportedTargets() & target.bits) != 0; }

TEST_P(InstructionSet, IsChosenAtRunTime) {
  if (!runs_here(GetParam())) GTEST_SKIP() << "this processor cannot run these kernels";
  EXPECT_EQ(make_for(GetParam().bits, 1)->details(), GetParam().details);
}

INSTANTIATE_TEST_SUITE_P(Of, InstructionSet, testing::ValuesIn(kTargets),
                         [](const auto& info) { return info.param.name; });

}  // namespace

std::vector<BackendCase> backends_under_test() {
  std::vector<BackendCase> cases{{"Plain", [] { return std::make_unique<PlainBackend>(); }},
                                 {"ThreeThreads", [] { return make_fast_backend(3); }}};
  for (const Target& target : kTargets) {
    if (runs_here(target)) cases.push_back({target.name, [=] { return make_for(target.bits, 1); }});
  }
  return cases;
}

}  // namespace ddp
