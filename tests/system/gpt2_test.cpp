// examples/gpt2.cpp
#include "system/against_timm.h"

namespace ddp {
namespace {

class Gpt2AgainstTransformers : public AgainstTimm {
  void SetUp() override {
    if (!python_has({"transformers", "skimage"}))
      GTEST_SKIP() << "needs a PYTHON with transformers and scikit-image";
  }
};

TEST(Gpt2, IsShort) {
  EXPECT_LE(occurrences(read_file(DDP_TESTS_DIR "/../examples/gpt2.cpp"), "\n"), 200);
}

TEST_F(Gpt2AgainstTransformers, ThreeStepsAgreeAndItResumesAndRefusesBadInput) {
  expect_passes("gpt2.py", "steps_on_the_cpu resumes_and_refuses");
}

TEST_F(Gpt2AgainstTransformers, ThreeStepsAgreeOnTheEmulator) {
  if (!fs::exists(kEmulatedProgram)) GTEST_SKIP() << "needs the emulator";
  expect_passes("gpt2.py", "steps_on_the_emulator");
}

TEST_F(Gpt2AgainstTransformers, DistilGpt2HasTheSameFirstLoss) {
  if (!fetch_from_hub("fetch_gpt2", folder_.path()))
    GTEST_SKIP() << "THE HUB CANNOT BE REACHED, so no pretrained GPT-2 is tested";
  expect_passes("gpt2.py", "pretrained");
}

}  // namespace
}  // namespace ddp
