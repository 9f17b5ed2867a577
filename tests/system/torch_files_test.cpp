// What the real torch.save and torchrun leave behind.
#include <csignal>
#include <thread>

#include "engine/core/stopwatch.h"
#include "support/program.h"
#include "system/python.h"

namespace ddp {
namespace {

using testing::HasSubstr;

class WithTorch : public ProgramTest {
 protected:
  void SetUp() override {
    if (!python_has({"torch", "safetensors"})) GTEST_SKIP() << "needs a PYTHON with torch";
  }

  // On loopback, and with no id, as most people start it.
  Words torchrun(const std::string& flags) const {
    return Words{std::getenv("PYTHON"), "-m", "torch.distributed.run", "--no-python"} +
           words(flags);
  }
};

TEST_F(WithTorch, EveryFileOfWeightsIsReadAsDataOrRefusedByItsCause) {
  const Words flags = words("--model cnn --max-steps 1 --overwrite");
  const Tensors weights = train("run", flags);
  const auto files =
      nlohmann::json::parse(run_python({DDP_TESTS_DIR "/system/torch_files.py"}, folder_.path()));
  ASSERT_EQ(files["same"].size(), 21);
  for (const std::string file : files["same"]) {
    EXPECT_TRUE(train("read", flags + Words{"--lr", "0", "--init", file}) == weights) << file;
  }
  EXPECT_FALSE(fs::exists(folder_ / "was-run"));
  const Words eval = words("eval --model cnn --checkpoint");
  EXPECT_THAT(run(eval + Words{"lightning.ckpt"}).err, HasSubstr("the model: criterion.weight"));
  EXPECT_THAT(run(eval + Words{"ema.pt"}).err, HasSubstr("\"model\" is taken"));
  EXPECT_EQ(run(eval + Words{"nested.pth"}, mpiexec(3)).out,
            run(eval + Words{"run/model.safetensors"}).out);
  for (const auto& [file, cause] : files["refused"].items()) {
    EXPECT_THAT(one_error({run(eval + Words{file})}, 2), HasSubstr(cause));
  }
}

TEST_F(WithTorch, ARestartResumesItsOwnRunAndNotTheOneBefore) {
  const std::string agent =
      fmt::format("--max-restarts 2 --master-addr 127.0.0.1 --master-port {}", free_port());
  const Words flags = words("--output-dir run --overwrite --epochs 2");
  ASSERT_EQ(run(flags, torchrun(agent)).status, 0);
  // The first attempt fails before it starts, and the second after one step.
  write_file(folder_ / "attempt", R"(
      case $TORCHELASTIC_RESTART_COUNT in 0) exit 1 ;; 1) exec "$@" --time-limit 1e-6 ;; esac
      exec "$@")");
  const Outcome outcome = run(flags + words("--seed 1"), torchrun(agent + " sh attempt"));
  EXPECT_EQ(outcome.status, 0) << outcome;
  EXPECT_EQ(occurrences(outcome.err, "resuming from run/checkpoint-1."), 1) << outcome;
  EXPECT_EQ(read_tensors(folder_ / "run/model.safetensors"),
            train("unbroken", flags + words("--seed 1")));
}

TEST_F(WithTorch, ANodeThatJoinsResumesTheRun) {
  // With a shared store, the agents themselves hang when a node joins.
  const Words command =
      Words{"TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1"} +
      torchrun(fmt::format(
          "--nnodes 1:2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:{} --local-addr 127.0.0.1 "
          "--rdzv-conf last_call_timeout=1 --monitor-interval 0.2",
          free_port())) +
      program_ + words("--output-dir run --overwrite --epochs 99999999");
  Process first(command, folder_.path());
  first.wait_for_output("Epoch 1,");
  Process second(command, folder_.path());
  // Either agent may get rank 0.
  const auto has_two = [&] {
    return read_file(folder_ / "run/metrics.jsonl").find("\"world_size\":2") != std::string::npos;
  };
  for (const Stopwatch waited; !has_two() && waited.seconds() < 200;)
    std::this_thread::sleep_for(Seconds(0.05));
  EXPECT_TRUE(has_two());
  EXPECT_THAT(read_file(folder_ / "run/metrics.jsonl"),
              testing::ContainsRegex("^[^\n]*\"world_size\":1"));
  for (const pid_t agent : {first.id(), second.id()}) kill(agent, SIGTERM);
  first.wait();
  second.wait();
}

}  // namespace
}  // namespace ddp
