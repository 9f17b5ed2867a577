// What keeps a GPU from waiting: saves beside the steps, and few waits in evaluation and
// verification.
#include <csignal>
#include <thread>

#include "emulated/training_test.h"
#include "engine/train/run_folder.h"

namespace ddp {
namespace {

using testing::HasSubstr;

class Saving : public Training {
 protected:
  // An epoch is 6 steps.
  const Words flags_ = kSmallMlp + kOnCuda +
                       words(
                           "--global-batch-size 20 --optimizer adamw --dropout 0.1 --model-ema "
                           "--model-ema-decay 0.5 --epochs 3 --log-every 1 --resume auto");

  // The first epoch's checkpoint cannot be written for as long as the file "stall" exists.
  std::unique_ptr<Process> start_stalled(const Words& machine = {}) {
    write_file(folder_ / "stall", "");
    set_machine(machine + Words{"LD_PRELOAD=" DDP_SLOW_FILES, "STALLED_FILE=.checkpoint-6."});
    return std::make_unique<Process>(program_ + flags_ + words("--output-dir run"), folder_.path());
  }

  void wait_for_step(int step) const {
    const fs::path log = folder_ / "run/steps.jsonl";
    for (const Stopwatch waited; !fs::exists(log) || occurrences(read_file(log), "\n") < step;) {
      ASSERT_LT(waited.seconds(), 120);
      std::this_thread::sleep_for(Seconds(0.01));
    }
  }
};

// The second epoch's save waits for the first's, so training gets just so far.
TEST_F(Saving, TrainingGoesOnButNothingIsClaimedAndAStopWaits) {
  train("unbroken", flags_);
  const auto process = start_stalled();
  wait_for_step(12);
  EXPECT_THAT(names_in(folder_ / "run"), testing::Each(testing::Not(HasSubstr(".safetensors"))));
  EXPECT_FALSE(fs::exists(folder_ / "run/metrics.jsonl"));
  kill(process->id(), SIGTERM);
  fs::remove(folder_ / "stall");
  const Outcome outcome = process->wait();
  EXPECT_EQ(outcome.status, 75) << outcome;
  EXPECT_THAT(outcome.err, HasSubstr("saved run/checkpoint-12."));
  EXPECT_THAT(outcome.out, testing::ContainsRegex("^Epoch 0, .*\nEpoch 1, "));
  EXPECT_GT(occurrences(trace(0), "pinned download"), 0);

  // What was written late is the state of its own step.
  fs::remove(folder_ / "run/checkpoint-12.safetensors");
  train("run", flags_);
  expect_same_run("run", "unbroken");
}

TEST_F(Saving, WithoutRoomForASnapshotTheRunIsTheSame) {
  const Words flags = flags_ + words("--hidden 1500,1500 --epochs 2 --global-batch-size 60");
  train("roomy", flags);
  const int allocations = occurrences(trace(0), "allocate");
  set_machine({"DDP_EMULATOR_MEGABYTES=140"});
  train("tight", flags);
  EXPECT_LT(occurrences(trace(0), "allocate"), allocations);
  EXPECT_EQ(read_file(folder_ / "tight/model.safetensors"),
            read_file(folder_ / "roomy/model.safetensors"));
}

TEST_F(Saving, KillsAtRandomMomentsEndInTheUnbrokenRun) {
  // With more GPUs than ranks, start-up would warn.
  set_machine({"sh", "-c", R"([ "$1" = launch ] && gpus=2 || gpus=1
                              DDP_EMULATOR_GPUS=$gpus exec "$0" "$@")"});
  expect_to_survive_kills(kOnCuda + words("--hidden 40,20 --epochs 4"));
}

// Past the hundredth epoch, not each one gets a checkpoint.
TEST_F(Saving, ManyShortEpochsAreClaimedOnlyOnceTheyAreSaved) {
  Process process(program_ + kOnCuda + words("--batch_size 103 --epochs 99999 --output-dir run"),
                  folder_.path());
  process.wait_for_output("Epoch 150,");
  kill(process.id(), SIGKILL);
  const int printed = occurrences(process.wait().out, "\n");
  const std::string saved =
      peek_metadata(open_file(checkpoints_in(folder_ / "run")[0])).at("metrics");
  EXPECT_LE(printed, occurrences(saved, "\n"));
}

TEST_F(Saving, VerificationVouchesForTheSnapshot) {
  const Words flags = flags_ + words("--verify-every 100");
  train("unverified", flags_ + words("--reproducible"));
  train("verified", flags + words("--reproducible"), mpiexec(2));
  EXPECT_EQ(read_tensors(folder_ / "verified/model.safetensors"),
            read_tensors(folder_ / "unverified/model.safetensors"));

  set_machine({"DDP_EMULATOR_DEFECT=failing-memory"});
  const Outcome outcome = run(flags + words("--output-dir run"));
  EXPECT_THAT(one_error({outcome}, 1),
              testing::ContainsRegex("at step 6: .* changed before they were saved"));
  EXPECT_EQ(outcome.out, "");
  EXPECT_THAT(names_in(folder_ / "run"),
              testing::ElementsAre("recipe.toml", "report.html", "steps.jsonl"));
}

TEST_F(Saving, TheBestAndTheModelAreNotFetchedAgain) {
  train("run", kOnCuda + words("--epochs 1"));
  EXPECT_EQ(occurrences(trace(0), "pinned download"), 2) << "one weight and one bias";
}

TEST_F(Saving, AResumeIsBroadcastByNccl) {
  train("run", flags_ + words("--max-steps 2"), mpiexec(2));
  EXPECT_EQ(occurrences(trace(1), "broadcast"), 0);
  train("run", flags_ + words("--max-steps 3"), mpiexec(2));
  EXPECT_EQ(occurrences(trace(1), "broadcast"), 4) << "the weights, their average and two moments";
}

using Waits = Training;

TEST_F(Waits, OfAVerificationDoNotGrowWithTheBatch) {
  // The clock decides into how many bursts an evaluation is cut, but one batch is always one burst.
  write_dataset(folder_ / "data", {toy_dataset(103, 4, 8, 5, 1), toy_dataset(2, 4, 8, 5, 2)});
  const auto waits = [&](const std::string& flags) {
    train("run", kSmallMlp + kOnCuda + words("--max-steps 2 --log-every 1 --overwrite " + flags));
    return occurrences(trace(0), "wait");
  };
  const auto of_a_verification = [&](const std::string& batch) {
    return waits("--verify-every 1 --batch_size " + batch) -
           waits("--verify-every 2 --batch_size " + batch);
  };
  EXPECT_THAT(of_a_verification("50"), testing::AllOf(testing::Gt(0), of_a_verification("2")));
}

TEST_F(Waits, OfAnEvaluationAreFewAndItsBatchesLarge) {
  use_old_gpus();
  write_dataset(folder_ / "data", {toy_dataset(8, 4, 8, 5, 1), toy_dataset(9000, 4, 8, 5, 2)});
  const Words flags = kSmallMlp + words("--batch_size 8 --lr 0.5 --epochs 1");
  train("run", flags + words("--device cpu"));
  const Words eval = words("eval --checkpoint run/model.safetensors --batch_size 8");
  const Outcome outcome = run(eval + kOnCuda);
  EXPECT_EQ(outcome.out, run(eval + words("--device cpu")).out);
  const std::string calls = trace(0);
  // Four batches of 2,048, of which two run eagerly, and a shorter one.
  EXPECT_EQ(occurrences(calls, "replay"), 2);
  const std::string from_first_replay = calls.substr(calls.find("replay"));
  EXPECT_EQ(occurrences(from_first_replay.substr(0, from_first_replay.rfind("launch")), "wait"), 0);
}

}  // namespace
}  // namespace ddp
