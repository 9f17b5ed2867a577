// Vision transformers against the timm and transformers that PYTHON has, and with the pretrained
// DeiT-tiny from the real hub.
#include "app/tasks/classification.h"
#include "engine/nn/model.h"
#include "system/against_timm.h"
#include "system/cluster.h"

namespace ddp {
namespace {

using testing::HasSubstr;
using VitAgainstTimm = AgainstTimm;

TEST_F(VitAgainstTimm, FirstWeightsAndFourStepsAgreeOnTheCpu) {
  expect_passes("vit.py", "first_weights steps_on_the_cpu");
}

TEST_F(VitAgainstTimm, FourStepsAgreeOnTheEmulatorAndBf16StaysNear) {
  if (!fs::exists(kEmulatedProgram)) GTEST_SKIP() << "needs the emulator";
  expect_passes("vit.py", "steps_on_the_emulator");
}

TEST_F(VitAgainstTimm, PretrainedDeitPredictsAlikeAtAnySize) {
  if (!fetch_from_hub("fetch_deit", folder_.path()))
    GTEST_SKIP() << "THE HUB CANNOT BE REACHED, so no pretrained DeiT is tested";
  expect_passes("vit.py", "pretrained");
}

TEST_F(VitAgainstTimm, HuggingFacesFilesGiveTheAnswersOfTransformers) {
  if (!python_has({"transformers"})) GTEST_SKIP() << "needs a PYTHON with transformers";
  expect_passes("vit.py",
                "their_folders their_other_folders their_bare_files their_headless_model");
}

TEST(NamedVits, HaveAsManyParametersAsTimms) {
  for (const char* family : {"deit", "vit"}) {
    for (const auto& [size, expected] :
         {std::pair("tiny", 5'717'416), {"small", 22'050'664}, {"base", 86'567'656}}) {
      ModelDescription description;
      description.model = fmt::format("{}_{}_patch16_224", family, size);
      description.input = {3, 224, 224};
      description.classes = 1000;
      const Classification task(description, {});
      EXPECT_EQ(ModelSummary(task.as_forward()).arrays.layout.parameter_count(), expected)
          << description.model;
    }
  }
}

using VitRuns = ProgramTest;

TEST_F(VitRuns, DropPathIsTheSameOnThreeRanksAndAfterAResume) {
  const Words plain = words(
      "--device cpu --model vit --num-layers 3 --hidden-size 8 --num-attention-heads 2 "
      "--patch-size 2 --lr 0.1 --momentum 0.9 --batch_size 7 --global-batch-size 40 --epochs 2");
  const Words flags = plain + words("--drop-path 0.5");
  const Tensors alone = train("alone", flags);
  EXPECT_GT(largest_difference(train("plain", plain), alone), 1e-3);
  EXPECT_LE(largest_difference(train("three", flags, mpiexec(3)), alone), 2e-6);
  EXPECT_GE(train_stepwise("resumed", flags, {}), 5);
  expect_same_run("resumed", "alone");
}

// A resnet18 takes the emulator ten seconds a run.
TEST_F(VitRuns, Bf16StaysNearForTheOtherModelsToo) {
  if (!fs::exists(kEmulatedProgram)) GTEST_SKIP() << "needs the emulator";
  program_ = Words{"env", "-u", "CUDA_VISIBLE_DEVICES", kEmulatedProgram};
  for (const std::string model : {"mlp", "cnn"}) {
    const Words flags = words(
        "--device cuda --lr 0.05 --momentum 0.9 --weight-decay 0.05 --batch_size 5 "
        "--global-batch-size 12 --max-steps 4 --model " +
        model);
    const double gap = largest_difference(train(model + "-bf16", flags + words("--precision bf16")),
                                          train(model, flags));
    fmt::print("{} in bf16: weights differ from fp32's by {:.1e}\n", model, gap);
    EXPECT_THAT(gap, testing::AllOf(testing::Gt(1e-6), testing::Le(0.02))) << model;
  }
}

using VitOnSlurm = ClusterTest;

// The nodes have no way out, so the model comes from what `download` left in the cache.
TEST_F(VitOnSlurm, OneCommandFineTunesDeitOnTwoNodes) {
  if (!has_timm()) GTEST_SKIP() << kNeedsTimm;
  if (!fetch_from_hub("fetch_deit write_three_classes", folder_.path()))
    GTEST_SKIP() << "THE HUB CANNOT BE REACHED, so fine-tuning is not tested";
  const Words flags = words(
      "--init hf-hub:timm/deit_tiny_patch16_224.fb_in1k --data_dir ../photos --image-size 48 "
      "--device cpu --threads 1 --augment rrc,flip --scale 0.5,1 --drop-path 0.1 --opt adamw "
      "--lr 2e-4 --weight-decay 0.05 --batch_size 16 --epochs 1 --output-dir run");
  const auto job = start(R"(export "$1" && shift && srun -N2 -n2 ./ddp_mnist "$@" 2>&1)",
                         Words{kHubHome} + flags);
  const Outcome outcome = job->wait();
  ASSERT_EQ(outcome.status, 0) << outcome;
  for (const char* part : {"rank 0 of 2: host node1,", "rank 1 of 2: host node2,",
                           "300 training and 30 test", "14x14 patches are resampled to 3x3"}) {
    EXPECT_THAT(outcome.out, HasSubstr(part));
  }
  EXPECT_GE(metrics("0/run").back()["test_accuracy"], 0.9) << outcome;

  const std::string report = read_file(root_of(0) / "run/report.html");
  for (const char* part : {"deit_tiny_patch16_224", "id=\"confusion\"", "rocket", "node2"})
    EXPECT_THAT(report, HasSubstr(part));
}

}  // namespace
}  // namespace ddp
