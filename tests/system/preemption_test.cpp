// Requeues on a real SLURM, and disks that really fill.
#include "system/cluster.h"

namespace ddp {
namespace {

using testing::HasSubstr;

using Preemption = ClusterTest;

// The job is warned and requeues itself, and is then requeued from outside, as on pre-emption. Only
// its third start is given an end.
TEST_F(Preemption, TheRequeueScriptRunsToItsEnd) {
  const Words flags = words("--device cpu --global-batch-size 17 --lr 0.01");
  const auto job = start(R"sh(
      echo 'epochs = 999999' >end.toml
      job=$(sbatch --parsable --ntasks-per-node=1 jobs/requeue.sbatch --config end.toml "$@")
      log=slurm-$job.out
      trap 'grep -v ^Epoch $log' EXIT
      until_start_trains() {
        until awk '/^launcher/ { n++ } /^Epoch/ { e = n } END { exit e != '$1' }' $log; do
          [ $SECONDS -lt 200 ]
          sleep 0.1
        done 2>/dev/null
      }
      # A requeued job would wait two minutes. Started within the same second, it is refused.
      hurry() {
        until [ "$(squeue --noheader --format=%t)" = PD ]; do [ $SECONDS -lt 200 ]; sleep 0.1; done
        sleep 2
        eval "$1"
        scontrol update job=$job StartTime=now
      }
      until_start_trains 1
      scancel --signal=USR2 $job
      hurry
      until_start_trains 2
      scontrol requeue $job
      hurry 'echo epochs = $(($(wc -l <runs/job-$job/metrics.jsonl) + 3)) >end.toml'
      until_start_trains 3
      while [ "$(squeue --noheader)" ]; do sleep 0.2; done
      ln -s runs/job-$job run
      scontrol show job $job)sh",
                         flags);
  const Outcome outcome = job->wait();
  ASSERT_EQ(outcome.status, 0) << outcome;
  EXPECT_THAT(outcome.out,
              testing::AllOf(HasSubstr("JobState=COMPLETED"), HasSubstr("Restarts=2"),
                             HasSubstr("stopped by SIGUSR2"), HasSubstr("stopped by SIGTERM")));
  EXPECT_EQ(occurrences(outcome.out, "resuming from"), 2);
  train("unbroken", flags + words("--config 0/end.toml"), mpiexec(2));
  expect_same_run("0/run", "unbroken");
}

// The last element of an array has the array's own job id.
TEST_F(Preemption, AnElementOfAnArrayRequeuesItselfAlone) {
  const auto job = start(R"sh(
      job=$(sbatch --parsable --array=0-1 -N1 --ntasks-per-node=1 --output=%a.out \
        jobs/requeue.sbatch --device cpu --epochs 999999)
      until grep -qs ^Epoch 0.out && grep -qs ^Epoch 1.out; do [ $SECONDS -lt 200 ]; sleep 0.1; done
      scancel --signal=USR2 ${job}_1
      until scontrol show job ${job}_1 | grep -q Restarts=1; do [ $SECONDS -lt 200 ]; sleep 0.1; done
      scontrol show job ${job}_0)sh");
  EXPECT_THAT(job->wait().out,
              testing::AllOf(HasSubstr("JobState=RUNNING"), HasSubstr("Restarts=0")));
}

TEST_F(Preemption, TheSweepTrainsEachRate) {
  const auto job = start(R"sh(
      job=$(sbatch --parsable jobs/sweep.sbatch --device cpu)
      while [ "$(squeue --noheader)" ]; do sleep 0.2; done
      cat slurm-${job}_[012].out
      ln -s runs/sweep-$job sweep)sh");
  const Outcome outcome = job->wait();
  ASSERT_EQ(outcome.status, 0) << outcome;
  for (const std::string lr : {"0.001", "0.01", "0.1"}) {
    EXPECT_EQ(read_tensors(root_of(0) / "sweep" / ("lr-" + lr) / "model.safetensors"),
              train(lr, {"--lr", lr}));
  }
}

TEST_F(Preemption, AFullOrReadOnlyDiskKeepsTheCheckpoints) {
  // Two checkpoints of over 4 MB fit, and a third does not. A thread gets such a file's pages
  // ahead.
  const Words flags = words("--model mlp --hidden 1024,1024 --epochs 2 --batch_size 20");
  const Outcome outcome =
      run(flags + words("--output-dir disk --resume auto"), {"unshare", "--mount", "sh", "-c", R"sh(
      mkdir disk && mount -t tmpfs -o size=11m tmpfs disk
      "$0" "$@" --checkpoint-every 1; echo $? $(ls -A disk)
      mount -o remount,ro,size=99m disk
      "$0" "$@"; echo $?
      mount -o remount,rw disk
      "$0" "$@" >/dev/null && cp -r disk run)sh"});
  EXPECT_EQ(outcome.out, "1 checkpoint-1.safetensors checkpoint-2.safetensors recipe.toml\n2\n");
  EXPECT_THAT(outcome.err, testing::AllOf(HasSubstr("No space left on device. Check the disk"),
                                          HasSubstr("into disk: Read-only file system"),
                                          HasSubstr("resuming from")));
  train("unbroken", flags);
  expect_same_run("run", "unbroken");
}

#ifdef DDP_EMULATED_PROGRAM
TEST_F(Preemption, AFullDiskEndsARunWhoseSaveIsInFlight) {
  program_ = {"env", "-u", "CUDA_VISIBLE_DEVICES", "DDP_EMULATOR_GPUS=1", DDP_EMULATED_PROGRAM};
  const Words flags = words("--device cuda --model mlp --epochs 2 --batch_size 20");
  const Outcome outcome =
      run(flags + words("--output-dir disk --resume auto"), {"unshare", "--mount", "sh", "-c", R"sh(
      mkdir disk && mount -t tmpfs -o size=400k tmpfs disk
      "$0" "$@" --checkpoint-every 1; echo $? $(ls -A disk)
      mount -o remount,size=9m disk
      "$0" "$@" >/dev/null && cp -r disk run)sh"});
  EXPECT_EQ(outcome.out, "1 checkpoint-1.safetensors checkpoint-2.safetensors recipe.toml\n");
  EXPECT_THAT(outcome.err, HasSubstr("checkpoint-3.safetensors: No space left on device"));
  train("unbroken", flags);
  expect_same_run("run", "unbroken");
}
#endif

}  // namespace
}  // namespace ddp
