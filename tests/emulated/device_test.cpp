// Which device a run takes, and how it ends when a GPU or NCCL fails.
#include <csignal>

#include "emulated/emulated_test.h"

namespace ddp {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

using Choice = OnEmulator<ProgramTest>;
using Failure = OnEmulator<ProgramTest>;
using FailureOfRanks = OnEmulator<PlainSrunTest>;
using ChoiceOfRanks = OnEmulator<PlainSrunTest>;
using RealProgram = ProgramTest;

const Words kOneStep{"--max-steps", "1"};

auto runs_on(int rank, int ordinal) {
  return testing::ContainsRegex(fmt::format(
      "rank {} of [0-9]: host [^ ]+, device cuda \\(GPU {}, emulated GPU\\)", rank, ordinal));
}

TEST_F(Choice, EachRankTakesTheGpuOfItsLocalRank) {
  set_machine({"CUDA_VISIBLE_DEVICES=2,0"});
  const Outcome outcome = run(kOneStep, mpiexec(2));
  EXPECT_EQ(outcome.status, 0) << outcome;
  EXPECT_THAT(outcome.err, AllOf(runs_on(0, 0), runs_on(1, 1), HasSubstr("through NCCL"),
                                 Not(HasSubstr("warning"))));
  for (const int gpu : {0, 2}) EXPECT_THAT(trace(gpu), HasSubstr("all-reduce"));
}

TEST_F(Choice, LocalRanksStartAtZeroOnEveryNode) {
  program_.insert(
      program_.end() - 1,
      {"sh", "-c", R"(DDP_EMULATOR_HOST=node$((${PMI_RANK:-$PMIX_RANK} % 2)) exec "$0" "$@")"});
  const Outcome outcome = run(kOneStep + kOnCuda, mpiexec(3));
  EXPECT_EQ(outcome.status, 0) << outcome;
  EXPECT_THAT(outcome.err, AllOf(runs_on(0, 0), runs_on(1, 0), runs_on(2, 1)));
}

TEST_F(ChoiceOfRanks, ARankThatSeesOneGpuTakesIt) {
  // As srun --gpus-per-task=1 does.
  program_.insert(program_.end() - 1,
                  {"sh", "-c", R"(CUDA_VISIBLE_DEVICES=$SLURM_PROCID exec "$0" "$@")"});
  const std::vector<Outcome> ranks = run_ranks({kOneStep, kOneStep});
  EXPECT_EQ(ranks[0].status, 0) << ranks[0];
  EXPECT_THAT(ranks[0].err, AllOf(runs_on(0, 0), runs_on(1, 0)));
}

TEST_F(ChoiceOfRanks, TwoOnOneGpuAreNamedAndRefusedBeforeNcclStarts) {
  set_machine({"DDP_EMULATOR_GPUS=2"});
  EXPECT_THAT(one_error(run_ranks({{}, {}, {}}), 2),
              AllOf(HasSubstr("ranks 0 and 2"), HasSubstr("would share a GPU"),
                    HasSubstr("--ntasks-per-node")));
  EXPECT_THAT(trace(1), Not(HasSubstr("NCCL")));
}

TEST_F(Choice, RanksWithNcclHostIdsOfTheirOwnShareAGpu) {
  set_machine({"DDP_EMULATOR_GPUS=1", "sh", "-c", R"(NCCL_HOSTID=$$ exec "$0" "$@")"});
  const Outcome outcome = run(kOneStep + kOnCuda, mpiexec(2));
  EXPECT_EQ(outcome.status, 0) << outcome;
  EXPECT_THAT(outcome.err, AllOf(runs_on(0, 0), runs_on(1, 0), HasSubstr("through NCCL")));
}

TEST_F(Choice, OutsideASchedulerTooFewGpusMeanTheCpu) {
  set_machine({"DDP_EMULATOR_GPUS=1"});
  const Outcome outcome = run(kOneStep, mpiexec(2));
  EXPECT_EQ(outcome.status, 0) << outcome;
  EXPECT_THAT(outcome.err,
              AllOf(HasSubstr("using the CPU, because ranks 0 and 1"), HasSubstr("device cpu")));
}

TEST_F(Choice, FewerRanksThanGpusDrawAWarning) {
  const Outcome outcome = run(kOneStep);
  EXPECT_EQ(outcome.status, 0) << outcome;
  EXPECT_THAT(outcome.err, AllOf(runs_on(0, 0), HasSubstr("has 3 GPUs and only 1 rank")));
}

TEST_F(Choice, AGpuThatCannotBeUsedIsExplained) {
  for (const auto& [variable, cause, fix] : std::vector<std::array<std::string, 3>>{
           {"DDP_EMULATOR_GPUS=0", "no GPU is visible", "--gpus-per-node"},
           {"DDP_EMULATOR_DEFECT=no-driver", "no NVIDIA driver", "apptainer --nv"},
           {"DDP_EMULATOR_DEFECT=stub", "the toolkit's stub", "LD_LIBRARY_PATH"},
           {"DDP_EMULATOR_DEFECT=old-driver", "driver serves CUDA 10.2", "update the driver"},
           {"DDP_EMULATOR_DEFECT=wrong-architecture", "has no code", "make CUDAARCHS=80"}}) {
    SCOPED_TRACE(variable);
    const auto explains = AllOf(HasSubstr(cause), HasSubstr(fix));
    set_machine({variable});
    const Outcome unasked = run(kOneStep);
    EXPECT_EQ(unasked.status, 0) << unasked;
    EXPECT_THAT(unasked.err, AllOf(explains, HasSubstr("using the CPU"), HasSubstr("device cpu")));
    EXPECT_THAT(one_error({run(kOnCuda)}, 2), explains);

    set_machine({variable, "CUDA_VISIBLE_DEVICES=0"});
    EXPECT_THAT(one_error({run({})}, 2),
                AllOf(explains, HasSubstr("the job has GPUs"), HasSubstr("--device cpu")));
  }
}

TEST_F(Choice, AnOldGpuTrainsInFp32Only) {
  set_machine({"DDP_EMULATOR_CAPABILITY=75"});
  EXPECT_EQ(run(kOneStep + kOnCuda).status, 0);
  for (const char* precision : {"tf32", "bf16"}) {
    EXPECT_THAT(one_error({run({"--precision", precision})}, 2),
                AllOf(HasSubstr("has 7.5"), HasSubstr("--precision fp32")));
  }
}

TEST_F(RealProgram, WithoutAGpuTakesTheCpuAndSaysWhy) {
  const Outcome outcome = run(kOneStep);
  EXPECT_EQ(outcome.status, 0) << outcome;
  const auto cause = testing::ContainsRegex("no GPU is visible|NVIDIA driver|toolkit's stub");
  EXPECT_THAT(outcome.err,
              AllOf(HasSubstr("using the CPU, because"), cause, HasSubstr("device cpu")));
  EXPECT_THAT(one_error({run(kOnCuda)}, 2), cause);
}

TEST_F(Failure, OutOfMemoryNamesTheSizeAndTheFlag) {
  set_machine({"DDP_EMULATOR_MEGABYTES=50"});
  EXPECT_THAT(one_error({run({"--model", "mlp", "--hidden", "4000,4000"})}, 1),
              AllOf(HasSubstr("out of GPU memory: 64.6 MB"), HasSubstr("of 50.0 are free"),
                    HasSubstr("--hidden")));
}

TEST_F(Failure, ATensorOf2To31ElementsIsRefusedWithTheFlag) {
  EXPECT_THAT(one_error({run(words("--model mlp --hidden 65536,32768"))}, 2),
              AllOf(HasSubstr("fewer than 2^31"), HasSubstr("Lower --batch_size")));
}

TEST_F(Failure, ALaunchThatIsRefusedEndsTheRun) {
  set_machine({"DDP_EMULATOR_DEFECT=few-registers"});
  EXPECT_THAT(one_error({run({})}, 1), AllOf(HasSubstr("starting a kernel"), HasSubstr("701")));
}

TEST_F(FailureOfRanks, NanStopsEveryRank) {
  const Words flags =
      kOnCuda + Words{"--lr", "1e38", "--model", "mlp", "--hidden", "9,9", "--batch_size", "16"};
  EXPECT_THAT(one_error({run(flags)}, 1), HasSubstr("the loss became NaN"));
  EXPECT_THAT(one_error(run_ranks({flags, flags}), 1), HasSubstr("the loss became NaN"));
}

TEST_F(FailureOfRanks, AnErrorWithinNcclEndsTheRun) {
  set_machine({"DDP_EMULATOR_DEFECT=nccl-error"});
  EXPECT_THAT(
      one_error(run_ranks({kOnCuda, kOnCuda}), 1),
      testing::ContainsRegex("on rank .: NCCL failed while all-reducing the gradients: emulated"));
}

TEST_F(FailureOfRanks, AnAllReduceThatNeverEndsIsADeadlock) {
  set_machine({"DDP_EMULATOR_DEFECT=endless-all-reduce"});
  const Words flags{"--timeout", "5"};
  for (const Outcome& rank : run_ranks({flags, flags})) {
    EXPECT_THAT(
        one_error({rank}, 1),
        AllOf(HasSubstr("deadlock"), HasSubstr("rank 0, 1 in NCCL's all-reduce of the gradients")));
  }
}

using ShutDown = OnEmulator<PlainSrunTest>;

const Words kEndless = kOnCuda + words("--batch_size 1 --epochs 999999");

// The emulator faults if a graph outlives the communicator.
TEST_F(ShutDown, EveryOrderlyEndFinalizesAndDestroysNccl) {
  const auto expect_end = [&](const std::vector<Outcome>& ranks, int status) {
    for (const int rank : {0, 1}) {
      EXPECT_EQ(ranks[rank].status, status) << ranks[rank];
      EXPECT_THAT(ranks[rank].err, Not(HasSubstr("shut")));
      EXPECT_THAT(trace(rank), HasSubstr("finalize NCCL\ndestroy NCCL\n"));
    }
  };
  for (const auto& [flags, status] :
       {std::pair(kOnCuda + words("--max-steps 3 --batch_size 4"), 0),
        {kEndless + words("--time-limit 1e-6"), 75},
        {words("--lr 1e38 --model mlp --hidden 9,9 --batch_size 16"), 1}}) {
    expect_end(run_ranks({flags, flags}), status);
  }
  const auto ranks = start_ranks({kEndless, kEndless});
  ranks[0]->wait_for_output("Epoch 0,");
  kill(ranks[1]->id(), SIGTERM);
  expect_end({ranks[0]->wait(), ranks[1]->wait()}, 75);
}

TEST_F(ShutDown, ThatHangsOnOneRankKeepsTheJobsStatusAndWork) {
  set_machine(
      {"sh", "-c",
       R"([ $SLURM_PROCID = 0 ] || export DDP_EMULATOR_DEFECT=endless-finalize; exec "$0" "$@")"});
  const Words flags = words("--device cuda --timeout 8 --time-limit 1e-6 --output-dir run");
  const std::vector<Outcome> ranks = run_ranks({flags, flags});
  for (const Outcome& rank : ranks) EXPECT_EQ(rank.status, 75) << rank;
  EXPECT_THAT(ranks[0].err, AllOf(HasSubstr("NCCL did not shut down"), Not(HasSubstr("error"))));
  EXPECT_TRUE(fs::exists(folder_ / "run/checkpoint-1.safetensors"));
}

TEST_F(ChoiceOfRanks, LaunchStartsARankForEachGpu) {
  const Words launch = Words{"launch", "--nproc-per-node", "gpu", "--"} + kOneStep;
  const Outcome outcome = run(launch);
  EXPECT_EQ(outcome.status, 0) << outcome;
  EXPECT_THAT(outcome.err, AllOf(runs_on(0, 0), runs_on(1, 1), runs_on(2, 2)));
  set_machine({"DDP_EMULATOR_GPUS=0"});
  EXPECT_THAT(one_error({run(launch)}, 2), HasSubstr("no GPU is visible"));
}

using CheckOfGpus = OnEmulator<ProgramTest>;

TEST_F(CheckOfGpus, AllReducesThroughNcclAndNamesItsTransport) {
  const Outcome outcome = run({"check", "--json"}, mpiexec(2));
  ASSERT_EQ(outcome.status, 0) << outcome;
  const auto report = nlohmann::json::parse(outcome.out);
  EXPECT_EQ(report["communicator"], "NCCL");
  EXPECT_EQ(report["transport"], "NET/Emulated/0");
  EXPECT_THAT(report["ranks"][1]["device"], HasSubstr("GPU 1"));
  EXPECT_THAT(
      report["ranks"][1]["libraries"],
      testing::ContainsRegex(
          "CUDA .*cuBLAS [0-9.]+ from the emulator, .*cuDNN .*NCCL 2[0-9.]+ from the emulator"));
}

TEST_F(CheckOfGpus, FailsOnOneThatComputesOrAllReducesWronglyOrCannotBeUsed) {
  for (const auto& [defect, ranks, cause] : std::vector<std::tuple<std::string, int, std::string>>{
           {"wrong-product", 1, "is off the plain CPU's by"},
           {"wrong-all-reduce", 2, "NCCL all-reduced 1024 bytes wrongly"},
           {"old-driver", 1, "update the driver"}}) {
    set_machine({"DDP_EMULATOR_DEFECT=" + defect});
    const Outcome outcome = run(Words{"check"} + kOnCuda, mpiexec(ranks));
    EXPECT_THAT(one_error({outcome}, 1), HasSubstr(cause));
    EXPECT_THAT(outcome.out, HasSubstr("check FAILED"));
  }
}

}  // namespace
}  // namespace ddp
