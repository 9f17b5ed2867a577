// Distillation and the binary student against PyTorch, and jobs/deit.sbatch on a real SLURM.
#include "support/photos.h"
#include "system/against_timm.h"
#include "system/cluster.h"

namespace ddp {
namespace {

using testing::HasSubstr;
using DistillationAgainstPytorch = AgainstTimm;

TEST_F(DistillationAgainstPytorch, TheStudentAndItsTeachersAgreeOnTheCpu) {
  expect_passes("distillation.py",
                fmt::format("first_weights one_block_predicts steps_on_the_cpu "
                            "a_resnet_teaches_an_mlp mixed_labels_count_a_tenth {}",
                            python_has({"transformers"}) ? "a_teacher_of_hugging_faces" : ""));
}

TEST_F(DistillationAgainstPytorch, AStepAgreesOnTheEmulatorAndBf16StaysNear) {
  if (!fs::exists(kEmulatedProgram)) GTEST_SKIP() << "needs the emulator";
  expect_passes("distillation.py", "steps_on_the_emulator");
}

using DeitJob = ClusterTest;

// The job is warned of its time limit, and requeues itself. Only its second start is given an end.
TEST_F(DeitJob, LearnsUnderTorchrunAndSurvivesARequeue) {
  if (!python_has({"torch"})) GTEST_SKIP() << "needs a PYTHON with torch";
  tools_ = fs::path(std::getenv("PYTHON")).parent_path().string() + ":";
  write_members(folder_ / "photos", toy_photos("train/", 48));
  write_members(folder_ / "photos", toy_photos("validation/", 12));
  write_members(folder_ / "small", {{"config.json", R"({"model_type": "vit", "image_size": 8,
      "patch_size": 4, "num_hidden_layers": 2, "hidden_size": 16, "num_attention_heads": 2,
      "intermediate_size": 64})"}});
  train("teacher",
        words("--model small --aa noaug --data_dir photos --opt adamw --lr 1e-2 --epochs 20"));

  const auto job = start(R"sh(
      export DATA=../photos TEACHER=../teacher/model.safetensors
      echo 'max-steps = 999999' >end.toml
      job=$(sbatch --parsable --gpus-per-node=2 jobs/deit.sbatch --config end.toml "$@")
      log=slurm-$job.out
      trap 'grep -v ^Epoch $log' EXIT
      until grep -qs ^Epoch $log; do [ $SECONDS -lt 200 ]; sleep 0.1; done
      scancel --batch --signal=USR1 $job
      # A requeued job would wait two minutes. Started within the same second, it is refused.
      until [ "$(squeue --noheader --format=%t)" = PD ]; do [ $SECONDS -lt 200 ]; sleep 0.1; done
      sleep 2
      echo max-steps = $((3 * ($(wc -l <runs/deit-$job/metrics.jsonl) + 10))) >end.toml
      scontrol update job=$job StartTime=now
      while [ "$(squeue --noheader)" ]; do [ $SECONDS -lt 280 ]; sleep 0.2; done
      ln -s runs/deit-$job run
      scontrol show job $job
      srun -N2 sh -c '! ls $TMPDIR | grep ddp_mnist-')sh",
                         words("--device cpu --model ../small --teacher-model ../small "
                               "--batch-size 4 --lr 1e-2 --epochs 999999"));
  const Outcome outcome = job->wait();
  ASSERT_EQ(outcome.status, 0) << outcome;
  for (const char* part : {"JobState=COMPLETED", "Restarts=1", "stopped by SIGTERM",
                           "resuming from", "from /run/slurm-test/tmp/ddp_mnist-"}) {
    EXPECT_THAT(outcome.out, HasSubstr(part));
  }
  for (const char* part : {"launcher: torchrun", "1 of 4: host node1", "3 of 4: host node2"})
    EXPECT_EQ(occurrences(outcome.out, part), 2) << part << "\n" << outcome;
  EXPECT_EQ(occurrences(outcome.out, "teacher: vit with"), 1);

  const auto epochs = metrics("0/run");
  for (size_t i = 0; i < epochs.size(); ++i) EXPECT_EQ(epochs[i]["epoch"], i);
  EXPECT_LT(epochs.back()["train_loss"], 0.7 * epochs[0]["train_loss"].get<double>());
}

}  // namespace
}  // namespace ddp
