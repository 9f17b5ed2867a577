// Augmentation and fine-tuning against the timm, torchvision and Pillow that PYTHON has, and with
// pretrained models from the real hub.
#include "system/against_timm.h"
#include "system/cluster.h"

namespace ddp {
namespace {

using testing::HasSubstr;

// Importing timm takes seconds, so each test has several parts.
TEST_F(AgainstTimm, CropsAndJitterGiveTheSameBytes) {
  expect_passes("augment.py", "centre_crop resized_crop box_distribution jitter");
}

TEST_F(AgainstTimm, ErasingAndMixingAgree) {
  expect_passes("augment.py", "erasing mixing mixing_distribution");
}

TEST_F(AgainstTimm, TrainingOnTheDumpedBatchesGivesOurWeights) {
  expect_passes("fine_tuning.py", "deep_resnets mixed_targets average freezing decay top5");
}

TEST_F(AgainstTimm, TheManualHandsARunsFolderToTimmAndTransformers) {
  expect_passes("hand_over.py", "in_timm in_transformers");
}

TEST_F(AgainstTimm, PretrainedModelsPredictAlikeFromOneCache) {
  if (!fetch_from_hub("fetch_by_us fetch_by_python", folder_.path()))
    GTEST_SKIP() << "THE HUB CANNOT BE REACHED, so no pretrained model is tested";
  expect_passes("fine_tuning.py", "pretrained");
}

using FineTuningRehearsal = ProgramTest;

TEST_F(FineTuningRehearsal, GpuCheckPassesOnTheEmulator) {
  const fs::path build = kEmulatedProgram.parent_path();
  if (!python_has({"safetensors"}) || !fs::exists(kEmulatedProgram))
    GTEST_SKIP() << "needs a PYTHON and the emulator";
  const Words flags = words("--built --rehearse --report report.md --only streaming fine-tuning");
  EXPECT_THAT(run_python(Words{DDP_TESTS_DIR "/gpu/check.py", build} + flags, folder_.path()),
              HasSubstr("2 passed, 0 failed, 0 skipped, 0 not run (in emulation"));
}

using FineTuningOnSlurm = ClusterTest;

// The nodes have no way out, so the model comes from what `download` left in the cache.
TEST_F(FineTuningOnSlurm, StartsOnTwoNodesGoesOnOnOneAndPredicts) {
  if (!has_timm()) GTEST_SKIP() << kNeedsTimm;
  if (!fetch_from_hub("fetch_by_us write_three_classes", folder_.path()))
    GTEST_SKIP() << "THE HUB CANNOT BE REACHED, so fine-tuning is not tested";
  const Words flags = words(
      "--init hf-hub:timm/resnet18.a1_in1k --data_dir ../photos --image-size 48 --device cpu "
      "--augment rrc,flip --scale 0.5,1 --opt adamw --lr 5e-4 --batch_size 16 "
      "--global-batch-size 32 --log-every 1 --output-dir run --resume auto");
  const auto job = start(R"sh(
      export "$1" && shift
      srun -N2 -n2 ./ddp_mnist "$@" --epochs 999 >first.out 2>&1 &
      trap 'cat first.out' EXIT
      until grep -qs '"step": *3,' run/steps.jsonl; do
        kill -0 $!
        [ $SECONDS -lt 200 ]
        sleep 0.1
      done
      scancel --signal=TERM $(squeue --noheader --format=%i)
      wait $! || echo "the first job ended with $?"
      srun -N1 -n1 ./ddp_mnist "$@" --epochs 3 2>&1
      ./ddp_mnist predict --json --checkpoint run/model.safetensors ../photos/test/*/* >answers)sh",
                         Words{kHubHome} + flags);
  const Outcome outcome = job->wait();
  ASSERT_EQ(outcome.status, 0) << outcome;
  for (const char* part :
       {"rank 0 of 2: host node1,", "rank 1 of 2: host node2,", "300 training and 30 test",
        "stopped by SIGTERM", "the first job ended with 75", "resuming from", "rank 0 of 1"}) {
    EXPECT_THAT(outcome.out, HasSubstr(part));
  }

  const auto steps = metrics("0/run", "steps.jsonl");
  ASSERT_EQ(steps.size(), 30);
  for (size_t i = 0; i < steps.size(); ++i) EXPECT_EQ(steps[i]["step"], i + 1);

  const auto answers = nlohmann::json::parse(read_file(root_of(0) / "answers"));
  ASSERT_EQ(answers.size(), 30);
  const auto right = std::ranges::count_if(answers, [](const nlohmann::json& answer) {
    const fs::path file = answer["file"].get<std::string>();
    return file.parent_path().filename() == answer["name"].get<std::string>();
  });
  EXPECT_GE(right, 27);
  EXPECT_NEAR(metrics("0/run").back()["test_accuracy"], right / 30.0, 1e-6);
}

}  // namespace
}  // namespace ddp
