// The benchmarks and `make gpu-check` run, and their figures fit together. No test looks at how
// fast anything is.
#include <thread>

#include "system/cluster.h"
#include "system/python.h"

namespace ddp {
namespace {

using testing::HasSubstr;

const std::string kBench = DDP_TESTS_DIR "/../bench/";

class Bench : public ProgramTest {
 protected:
  void SetUp() override {
    if (!python_has(words("torchvision jax optax matplotlib")))
      GTEST_SKIP() << "needs a PYTHON with torchvision, jax, optax and matplotlib";
    write_dataset(folder_ / "digits", {bands(1300), bands(200)});
  }

  // A white band shows each class, so that a hundred small steps learn them.
  static Dataset bands(int count) {
    Dataset data = toy_dataset(count, 28, 28, 10, 0);
    uint8_t* pixels = data.allocate_pixels();
    for (int i = 0; i < count; ++i)
      std::fill_n(pixels + i * 784 + data.labels.get()[i] * 78, 78, 255);
    return data;
  }
};

TEST_F(Bench, EveryPeerLearnsAndTheTableHoldsWhatWasMeasured) {
  const std::string table = run_python(
      Words{kBench + "run.py", "--program", DDP_PROGRAM, "--mpiexec", DDP_MPIEXEC, "--fma-peak",
            DDP_FMA_PEAK} +
          words("--device cpu --rounds 1 --workloads linear --data_dir digits --output-dir out "
                "--contestants ours jax pytorch tutorial ranks ddp"),
      folder_.path());
  const auto report = nlohmann::json::parse(read_file(folder_ / "out/bench.json"));
  const auto& rows = report["results"];
  EXPECT_EQ(rows.size() + occurrences(table, "needs a second core"), 6) << table;
  for (const auto& row : rows) {
    SCOPED_TRACE(row.dump());
    const std::string name = row["contestant"];
    EXPECT_THAT(table, HasSubstr("| linear | " + name + " |"));
    EXPECT_THAT(read_file(folder_ / "out/bench.svg"), HasSubstr(name));
    EXPECT_GT(row["accuracy"], 0.9);
    EXPECT_EQ(row["epoch_seconds"].size(), 9);
    EXPECT_LE(row["quartiles"][0], row["median"]);
    EXPECT_LE(row["median"], row["quartiles"][1]);
    EXPECT_GT(row["command_median"], 5 * row["median"].get<double>());
    EXPECT_GT(row["megabytes"], 1);
    EXPECT_GT(row["share_of_peak"], 0);
  }
  EXPECT_NEAR(report["targets"][0]["ratio"],
              rows[1]["median"].get<double>() / rows[0]["median"].get<double>(), 0.006);
}

TEST_F(Bench, TheLoaderAndResnet50AreHeldAgainstTheirFastestPeers) {
  if (!python_has({"timm"}) || std::thread::hardware_concurrency() < 2)
    GTEST_SKIP() << "needs a PYTHON with timm, and two cores";
  const std::string table = run_python(
      Words{kBench + "run.py", "--program", DDP_PROGRAM, "--fma-peak", DDP_FMA_PEAK} +
          words("--device cpu --rounds 1 --workloads loader resnet50 --images 2 --epochs 2 "
                "--data_dir digits --output-dir out --contestants ours timm timm-bytes threads "
                "pytorch-first"),
      folder_.path());
  const auto report = nlohmann::json::parse(read_file(folder_ / "out/bench.json"));
  const auto& rows = report["results"];
  ASSERT_EQ(rows.size(), 5) << table;
  const auto seconds = [&](int row) -> double { return rows[row]["median"]; };
  EXPECT_NEAR(report["targets"].at(0)["ratio"], seconds(4) / seconds(3), 0.006);
  EXPECT_NEAR(report["targets"].at(1)["ratio"], std::min(seconds(1), seconds(2)) / seconds(0),
              0.006);
  EXPECT_GT(rows[3]["megabytes"], 200);  // resnet50's weights and gradients
  EXPECT_NEAR(report["targets"][0]["memory ratio"],
              rows[3]["megabytes"].get<double>() / rows[4]["megabytes"].get<double>(), 0.006);
  EXPECT_TRUE(report["targets"][1]["memory verdict"].is_null());
  EXPECT_TRUE(rows[0]["share_of_peak"].is_null());
}

TEST_F(Bench, EachFlagBetweenRanksGetsItsCost) {
  const Words flags{kBench + "flag_costs.py", "--program", DDP_PROGRAM, "--launcher",
                    std::string(DDP_MPIEXEC) + " -n 2"};
  EXPECT_THAT(run_python(flags + words("--cases linear --rounds 1"), folder_.path()),
              testing::ContainsRegex(R"(\| linear \| [0-9.]+ ms( \| [-+][0-9.]+%){4} \|)"));
}

TEST_F(Bench, RefusesWhatItWouldNotMeasure) {
  program_ = {std::getenv("PYTHON"), kBench + "run.py", "--program",
              DDP_PROGRAM,           "--data_dir",      "digits"};
  EXPECT_THAT(run({"--batch_size", "1024"}).err, HasSubstr("unrecognized arguments: --batch_size"));
  EXPECT_THAT(run(words("--device cpu --workloads linear cnn --contestants ours")).err,
              HasSubstr("No contestant is left for cnn"));
  EXPECT_THAT(run(words("--device cpu --precision bf16")).err, HasSubstr("bf16 needs a GPU"));
}

// The emulator stands in for the GPU, and the peers run on the CPU.
class Rehearsal : public Bench {
 protected:
  void SetUp() override {
    Bench::SetUp();
    if (!IsSkipped() && !fs::exists(build_ / "ddp_mnist_emulated"))
      GTEST_SKIP() << "needs the emulator";
  }

  // Compiling takes PyTorch minutes, so it is left to `make gpu-check REHEARSE=1`.
  Outcome python(const Words& settings, const Words& arguments) const {
    const Words start{"TORCHDYNAMO_DISABLE=1", "CUDA_VISIBLE_DEVICES=0", std::getenv("PYTHON")};
    return Process(settings + start + arguments, folder_.path()).wait();
  }

  Outcome gpu_check(const std::string& flags, const Words& settings = {}) const {
    Outcome outcome = python(settings, Words{DDP_TESTS_DIR "/gpu/check.py", build_} +
                                           words("--built --rehearse --report report.md " + flags));
    EXPECT_EQ(read_file(folder_ / "report.md"), outcome.out);
    return outcome;
  }

  fs::path build_ = fs::path(DDP_PROGRAM).parent_path();
};

TEST_F(Rehearsal, GpuCheckPassesOnOneGpuAndCountsNoSkipAsAPass) {
  // A few operations show that the check runs them. ctest runs them all.
  const Outcome outcome = gpu_check(
      "--only operations training main-job dense-kernel cublas-loading convolutions transformer "
      "bert mixed-precision ranks minimal stop check accuracy memcheck cifar-run speed-linear "
      "speed-cnn "
      "speed-deit-tiny speed-deit-job speed-bert-large-short speed-gpt2",
      {"GTEST_FILTER=Gpu.*"});
  EXPECT_EQ(outcome.status, 0) << outcome;
  EXPECT_THAT(outcome.out, testing::StartsWith("# A rehearsal in emulation, not a GPU run"));
  EXPECT_THAT(outcome.out, HasSubstr("2 ranks that share a GPU"));
  EXPECT_THAT(outcome.out,
              HasSubstr("- skipped: cublas-loading, memcheck, cifar-run, speed-linear, speed-cnn, "
                        "speed-deit-tiny, speed-deit-job, speed-bert-large-short, speed-gpt2\n"));
  EXPECT_THAT(outcome.out, HasSubstr("13 passed, 0 failed, 9 skipped, 0 not run (in emulation"));

  EXPECT_THAT(outcome.out, HasSubstr("% of that (at least 80%)"));
  EXPECT_THAT(outcome.out, HasSubstr("before the first step (at most 2 s)"));
  EXPECT_EQ(occurrences(outcome.out, ": ready after"), 6);
  EXPECT_EQ(occurrences(outcome.out, "- PyTorch, on the CPU in place of inductor-graph: "), 6);
  EXPECT_THAT(outcome.out, testing::Not(HasSubstr("CUDA graph")));
  const std::string table = outcome.out.substr(outcome.out.find("\n## Speed\n"));
  EXPECT_THAT(table, testing::ContainsRegex(R"(\| `linear`, batch 64, fp32 \|[^`]*\(JAX )"));
  for (const char* name : {"cnn", "deit_tiny", "deit_job", "bert_large_short", "gpt2"})
    EXPECT_THAT(table, HasSubstr(fmt::format("\n| `{}`, batch ", name)));
}

TEST_F(Rehearsal, ThePartsThatOnlyAGpuReachesWorkOnMadeUpOutput) {
  run_python({DDP_TESTS_DIR "/system/gpu_check_parts.py"}, folder_.path());
}

TEST_F(Rehearsal, GpuCheckFindsAWrongAllReduceAndGoesOn) {
  const Outcome outcome =
      gpu_check("--only ranks minimal stop check", {"DDP_EMULATOR_DEFECT=wrong-all-reduce"});
  EXPECT_EQ(outcome.status, 1) << outcome;
  EXPECT_THAT(outcome.out, HasSubstr("- passed: stop\n- failed: ranks, minimal, check\n"));
}

TEST_F(Rehearsal, GpuCheckFailsIfAKernelFallsBackToItsPlainForm) {
  const Outcome outcome =
      gpu_check("--only main-job stop", {"DDP_EMULATOR_DEFECT=wrong-tuned-kernels"});
  EXPECT_EQ(outcome.status, 1) << outcome;
  EXPECT_EQ(occurrences(outcome.out, "- FAILED: A kernel fell back to its plain form: "), 2);
  EXPECT_THAT(outcome.out, HasSubstr("- failed: main-job, stop\n"));
}

TEST_F(Rehearsal, GpuCheckLeavesAHangWhenTheBudgetIsSpent) {
  const Outcome outcome =
      gpu_check("--only ranks stop --budget 10", {"DDP_EMULATOR_DEFECT=endless-all-reduce"});
  EXPECT_EQ(outcome.status, 1) << outcome;
  EXPECT_THAT(outcome.out, HasSubstr("make gpu-check REHEARSE=1 ONLY=ranks,stop BUDGET=10`"));
  EXPECT_THAT(outcome.out, HasSubstr("0 passed, 0 failed, 0 skipped, 2 not run"));
}

TEST_F(Rehearsal, GpuCheckTakesPyTorchsLibrariesWhereTheToolkitHasNone) {
  const Outcome outcome =
      Process({DDP_TESTS_DIR "/make/with_pytorchs_libraries", build_}, folder_.path()).wait();
  if (outcome.status == 77) GTEST_SKIP() << "needs a toolkit that holds cuBLAS, cuDNN and NCCL";
  EXPECT_EQ(outcome.status, 0) << outcome;
  EXPECT_THAT(outcome.out, HasSubstr("- backends: cpu, cuda\n"));
  for (const char* file : {"cu13/lib/libcublas", "cudnn/lib/libcudnn", "nccl/lib/libnccl"}) {
    EXPECT_THAT(outcome.out, HasSubstr(fmt::format("/site/nvidia/{}.so.", file)));
  }
}

TEST_F(Rehearsal, WhatStandsInForThePeersWithGraphsLearnsInBf16) {
  const Outcome outcome = python(
      {}, Words{kBench + "run.py", "--program", build_ / "ddp_mnist_emulated"} +
              words("--rehearse --precision bf16 --rounds 1 --epochs 5 --workloads linear "
                    "--data_dir digits --output-dir out --contestants ours graph compiled-graph"));
  ASSERT_EQ(outcome.status, 0) << outcome;
  EXPECT_THAT(outcome.out, testing::StartsWith("REHEARSAL in emulation"));
  EXPECT_THAT(outcome.out, HasSubstr("| linear | PyTorch, on the CPU in place of graph |"));
  EXPECT_THAT(outcome.out, testing::Not(HasSubstr("CUDA graph")));
  const auto report = nlohmann::json::parse(read_file(folder_ / "out/bench.json"));
  EXPECT_EQ(report["targets"].at(0)["verdict"], "not judged");
  EXPECT_EQ(report["results"].size(), 3);
  for (const auto& row : report["results"]) EXPECT_GT(row["accuracy"], 0.9) << row;
}

using CostModel = ProgramTest;

TEST_F(CostModel, GivesWhatTheFormulaDoesByHand) {
  if (!python_has({})) GTEST_SKIP() << "PYTHON is not set";
  const auto predicted = [&](const std::string& flags) {
    return run_python(Words{kBench + "cost_model.py"} + words(flags), folder_.path());
  };
  // 2 (3 rounds of 0.1 ms + 7/8 of 940,584 bytes at 1 GB/s) = 2.246 ms, in a single bucket.
  EXPECT_THAT(
      predicted("--model mlp --step-ms 3 --latency-us 100 --bandwidth 1 --ranks 1 8"),
      HasSubstr("| 1 | 0 | 1.0 (100%) | 1.0 (100%) |\n| 8 | 2.25 | 4.6 (57%) | 4.6 (57%) |"));
  // Likewise 78.87 ms, or 87.87 in 16 buckets. Backward hides 20 of those in a step of 30, and all
  // but a 16th in a step of 300.
  const std::string resnet = "--model resnet18 --latency-us 100 --bandwidth 1 --ranks 8 --step-ms ";
  EXPECT_THAT(predicted(resnet + "30"), HasSubstr("| 8 | 78.9 | 2.2 (28%) | 2.5 (31%) |"));
  EXPECT_THAT(predicted(resnet + "300"), HasSubstr("| 8 | 78.9 | 6.3 (79%) | 7.9 (98%) |"));
}

using BenchOnSlurm = ClusterTest;

TEST_F(BenchOnSlurm, TheJobTimesBothTrainersAcrossTheNodes) {
  if (!python_has({"torchvision"})) GTEST_SKIP() << "needs a PYTHON with torchvision";
  const Outcome outcome = start(
                              "sbatch_and_wait --ntasks-per-node=1 --cpus-per-task=1 "
                              "jobs/bench.sbatch --device cpu --batch_size 5 --steps 1 --epochs 2 "
                              "--models resnet18 deit_tiny bert --output-dir out")
                              ->wait();
  ASSERT_EQ(outcome.status, 0) << outcome;
  EXPECT_THAT(outcome.out, HasSubstr("| bert | 2 | 5 |"));
  const auto rows = nlohmann::json::parse(read_file(root_of(0) / "out/scaling.json"))["results"];
  ASSERT_EQ(rows.size(), 6);
  const auto speed = [&](int row, const std::string& trainer) -> double {
    return rows[row][trainer + "_samples_per_second"];
  };
  for (const int row : {1, 3, 5}) {
    EXPECT_DOUBLE_EQ(rows[row]["ratio"], speed(row, "ddp_mnist") / speed(row, "pytorch"));
    for (const std::string trainer : {"ddp_mnist", "pytorch"}) {
      EXPECT_DOUBLE_EQ(rows[row][trainer + "_efficiency"],
                       speed(row, trainer) / (2 * speed(row - 1, trainer)));
    }
  }
  EXPECT_THAT(names_in(root_of(0) / "out"), testing::ElementsAre("scaling.json"));
}

}  // namespace
}  // namespace ddp
