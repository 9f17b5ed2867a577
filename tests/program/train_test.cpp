// One process: what it prints and writes, and how it fails.
#include <csignal>
#include <regex>

#include "engine/core/safetensors.h"
#include "support/program.h"

namespace ddp {
namespace {

using testing::AllOf;
using testing::ContainsRegex;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

using Train = ProgramTest;
using Eval = ProgramTest;

TEST_F(Train, PrintsAndWritesWhatTheInterfacePromises) {
  const Outcome outcome = run({"--epochs", "3", "--batch_size", "10", "--lr", "0.1"});
  ASSERT_EQ(outcome.status, 0) << outcome;
  EXPECT_THAT(
      outcome.out,
      testing::MatchesRegex("(Epoch [0-2], Loss: [0-9]\\.[0-9]{4}, Test accuracy: [01]\\.[0-9]{4}, "
                            "[0-9]+ samples/s\n){3}"));
  EXPECT_THAT(outcome.err, AllOf(ContainsRegex("rank 0 of 1: host .*, device cpu .*, 1 thread"),
                                 HasSubstr("global batch 10, 11 steps an epoch")));

  const std::string output = "runs/" + names_in(folder_ / "runs").at(0);
  EXPECT_THAT(
      names_in(folder_ / output),
      ElementsAre("best.safetensors", "checkpoint-22.safetensors", "checkpoint-33.safetensors",
                  "metrics.jsonl", "model.safetensors", "recipe.toml", "report.html"));
  const auto epochs = metrics(output);
  ASSERT_EQ(epochs.size(), 3);
  nlohmann::json last = epochs[2];
  EXPECT_THAT(outcome.out, HasSubstr(fmt::format("Epoch 2, Loss: {:.4f}, Test accuracy: {:.4f}",
                                                 last["train_loss"].get<double>(),
                                                 last["test_accuracy"].get<double>())));
  EXPECT_LT(last["train_loss"], epochs[0]["train_loss"]);
  EXPECT_LT(last["test_loss"], epochs[0]["test_loss"]);
  EXPECT_NEAR(last["samples_per_second"].get<double>() * last["train_seconds"].get<double>(), 103,
              1e-9);
  last.update({{"epoch", 2}, {"step", 33}, {"lr", 0.1}, {"world_size", 1}, {"device", "cpu"}});
  EXPECT_EQ(last, epochs[2]);
}

TEST_F(Train, TheLossIsTheMeanOverTheEpochsSamples) {
  const Dataset data = toy_dataset(103, 4, 8, 5, 1);
  write_dataset(folder_ / "data", {data, data});
  train("run", {"--epochs", "1", "--lr", "0", "--batch_size", "50"});
  const nlohmann::json epoch = metrics("run").at(0);
  EXPECT_NEAR(epoch["train_loss"], epoch["test_loss"], 1e-6);
}

TEST_F(Train, TheSeedDecidesEveryBit) {
  const Words flags{"--model", "mlp", "--threads", "2", "--optimizer", "adam"};
  const Tensors first = train("a", flags);
  EXPECT_EQ(train("b", flags + Words{"--checkpoint-every", "3"}), first);
  EXPECT_NE(train("c", flags + Words{"--seed", "1"}), first);
  EXPECT_NE(train("d", flags + Words{"--no-shuffle"}), first);
}

TEST_F(Train, MaxStepsEndsWithinAnEpochAndSaves) {
  train("run", {"--max-steps", "27", "--checkpoint-every", "5"});
  const auto epochs = metrics("run");
  ASSERT_EQ(epochs.size(), 14);  // more than the default 10
  EXPECT_EQ(epochs.back()["step"], 27);
  EXPECT_THAT(names_in(folder_ / "run"), testing::Contains("checkpoint-27.safetensors"));
}

TEST_F(Train, ManyShortEpochsKeepEveryLineAndTheBestModel) {
  const Words flags = words("--lr 0.002 --batch_size 103 --epochs");
  train("unbroken", flags + Words{"250"});
  train("run", flags + Words{"130"});
  train("run", words("--resume auto --epochs 250"));
  EXPECT_EQ(metrics("run").size(), 250);
  expect_same_run("run", "unbroken");
}

TEST_F(Train, BestIsTheEarliestOfTheMostAccurate) {
  const Words flags{"--lr", "0.3", "--batch_size", "4"};
  train("long", flags + Words{"--epochs", "40"});
  const auto epochs = metrics("long");
  const auto best = std::max_element(epochs.begin(), epochs.end(), [](auto& a, auto& b) {
    return a["test_accuracy"] < b["test_accuracy"];
  });
  ASSERT_LT(best + 1, epochs.end());
  EXPECT_EQ(read_tensors(folder_ / "long/best.safetensors"),
            train("short", flags + Words{"--max-steps", (*best)["step"].dump()}));
}

TEST_F(Train, TheValidationSetPicksTheBest) {
  // Unrelated test labels, so that the two sets favour different epochs.
  write_dataset(folder_ / "data", {toy_dataset(103, 4, 8, 5, 1), toy_dataset(41, 4, 8, 4, 2)});
  const Words flags{"--lr", "0.05", "--batch_size", "8", "--val-split", "0.3"};
  train("long", flags);
  const auto epochs = metrics("long");
  const auto best_step = [&](const std::string& set) {
    const auto score = [&](const nlohmann::json& epoch) {
      return std::pair<double, double>(epoch.at(set + "_accuracy"),
                                       -epoch.at(set + "_loss").get<double>());
    };
    return std::ranges::max_element(epochs, {}, score)->at("step").dump();
  };
  ASSERT_NE(best_step("val"), best_step("test"));
  EXPECT_EQ(read_tensors(folder_ / "long/best.safetensors"),
            train("short", flags + Words{"--max-steps", best_step("val")}));
}

TEST_F(Train, EachSampleIsEitherTrainedOnOrHeldOut) {
  const Dataset data = toy_dataset(103, 4, 8, 5, 1);
  write_dataset(folder_ / "data", {data, data});
  train("run", {"--epochs", "2", "--lr", "0", "--val-split", "0.3"}, mpiexec(2));
  for (const nlohmann::json& epoch : metrics("run")) {
    const double sum =
        72 * epoch["train_loss"].get<double>() + 31 * epoch["val_loss"].get<double>();
    EXPECT_NEAR(sum / 103, epoch["test_loss"], 1e-6);
  }
}

TEST_F(Train, DropoutIsForTrainingAlone) {
  const Words flags{"--model", "mlp", "--epochs", "1", "--lr", "0", "--dropout"};
  train("with", flags + Words{"0.5"});
  train("without", flags + Words{"0"});
  EXPECT_NE(metrics("with")[0]["train_loss"], metrics("without")[0]["train_loss"]);
  EXPECT_EQ(metrics("with")[0]["test_loss"], metrics("without")[0]["test_loss"]);
}

TEST_F(Train, ClippingLimitsAStepOfPlainSgd) {
  const Words flags{"--max-steps", "1", "--clip-grad", "0.01", "--lr"};
  const Tensors before = train("before", flags + Words{"0"});
  double squares = 0;
  for (const auto& [name, after] : train("after", flags + Words{"1"})) {
    for (size_t i = 0; i < after.values.size(); ++i)
      squares += std::pow(after.values[i] - before.at(name).values[i], 2);
  }
  EXPECT_NEAR(std::sqrt(squares), 0.01, 1e-6);
}

TEST_F(Train, ARecipeLearnsTheSameOnAnyNumberOfRanks) {
  const Words flags = kBusyRecipe + Words{"--global-batch-size", "17"};
  const Tensors plain = train("plain", flags + Words{"--reference"});
  for (const int ranks : {1, 2, 3}) {
    EXPECT_LE(largest_difference(train("run", flags + Words{"--overwrite"}, mpiexec(ranks)), plain),
              1e-6);
    EXPECT_EQ(metrics("run").back()["step"], 12);
    EXPECT_NEAR(metrics("run").back()["val_loss"], metrics("plain").back()["val_loss"], 1e-6);
  }
}

TEST_F(Train, ItsRecipeFileRepeatsARun) {
  const Tensors first = train("first", kBusyRecipe, mpiexec(2));
  const Words again{"--config", "first/recipe.toml"};
  EXPECT_EQ(train("second", again, mpiexec(2)), first);
  EXPECT_EQ(read_file(folder_ / "second/recipe.toml"), read_file(folder_ / "first/recipe.toml"));
  EXPECT_LE(largest_difference(train("alone", again), first), 1e-6);
}

TEST_F(Train, StepsAreLoggedWithoutChangingTheRun) {
  // Five steps an epoch: two of warm-up, and eight on the way from 0.5 to 0.1.
  const Words flags{"--epochs", "2",   "--batch_size", "20",     "--drop-last",     "--lr", "0.5",
                    "--min-lr", "0.1", "--sched",      "linear", "--warmup-epochs", "0.4"};
  EXPECT_EQ(train("run", flags + Words{"--log-every", "3", "--eval-every", "5"}),
            train("quiet", flags));
  const auto steps = metrics("run", "steps.jsonl");
  const std::vector<int> due{3, 5, 6, 9, 10};
  ASSERT_EQ(steps.size(), due.size());
  for (size_t i = 0; i < due.size(); ++i) {
    EXPECT_EQ(steps[i]["step"], due[i]);
    EXPECT_EQ(steps[i]["epoch"], (due[i] - 1) / 5);
    EXPECT_DOUBLE_EQ(steps[i]["lr"], 0.5 - 0.05 * (due[i] - 3));
    EXPECT_EQ(steps[i].contains("test_accuracy"), due[i] % 5 == 0);
  }
  for (const char* name : {"lr", "test_loss"})
    EXPECT_EQ(steps.back()[name], metrics("run").back()[name]);
}

TEST_F(Train, SyntheticDataNeedsNoFilesAndCanBeLearnt) {
  train("run", {"--dataset", "synthetic", "--data_dir", "absent", "--epochs", "1"});
  EXPECT_GT(metrics("run").back()["test_accuracy"], 0.8);
  EXPECT_EQ(metrics("run").back()["step"], 938);
  EXPECT_FALSE(fs::exists(folder_ / "absent"));
}

TEST_F(Train, NanStopsTheRunAndLeavesTheLastGoodCheckpoint) {
  // Weight decay multiplies the weights by -9 each step, until they overflow.
  const Outcome outcome = run({"--lr", "1", "--weight-decay", "10", "--epochs", "99",
                               "--checkpoint-every", "1", "--output-dir", "run"});
  const Words files = names_in(folder_ / "run");
  ASSERT_EQ(files.size(), 6) << outcome;  // best, two checkpoints, metrics, recipe, report
  EXPECT_THAT(
      one_error({outcome}, 1),
      AllOf(HasSubstr("NaN"), HasSubstr("checkpoint is run/" + files[2]), HasSubstr("--lr")));
  EXPECT_EQ(first_not_finite(lazily(read_tensors(folder_ / "run" / files[2]))), std::nullopt);
  EXPECT_THAT(read_file(folder_ / "run/metrics.jsonl"), Not(HasSubstr("null")));
}

TEST_F(Train, AFailedWriteKeepsTheEarlierFiles) {
  const Tensors earlier = train("run", {"--model", "mlp"});
  const Words files = names_in(folder_ / "run");
  const Outcome outcome =
      run({"--model", "mlp", "--seed", "1", "--output-dir", "run", "--overwrite"},
          {"prlimit", "--fsize=9000"});
  EXPECT_THAT(one_error({outcome}, 1), HasSubstr("cannot write run/checkpoint-2.safetensors"));
  EXPECT_EQ(names_in(folder_ / "run"), files);
  EXPECT_EQ(read_tensors(folder_ / "run/model.safetensors"), earlier);
}

TEST_F(Train, BadInputIsFoundBeforeTraining) {
  train("taken", {"--epochs", "1"});
  write_file(folder_ / "file", "text");
  write_file(folder_ / "pickle", "PK\3\4");
  for (const auto& [flags, cause] : std::map<Words, std::string>{
           {{"--output-dir", "taken"}, "already holds a run"},
           {{"--output-dir", "file/run"}, "cannot write into file/run"},
           {{"--init", "absent"}, "cannot read absent"},
           {{"--init", "file"}, "cannot load file: it is not a safetensors file"},
           {{"--init", "taken/model.safetensors", "--model", "mlp"}, "no tensor net.0.weight"},
           {{"--data_dir", "file"}, "file is not a folder, a table or an archive"},
           {{"--init", "pickle"}, "cannot load pickle: it is cut short"},
           {{"--config", "file"}, "file:1: "},
           {{"--val-split", "0.001"}, "holds out 0 of the 103"},
           {{"--val-split", "0.999"}, "holds out 103 of the 103"},
           {{"--drop-last", "--global-batch-size", "104"}, "from 1 to 103"},
           {{"--classes", "4"}, "labels go up to 4"}}) {
    const Outcome outcome = run(flags);
    EXPECT_THAT(one_error({outcome}, 2), HasSubstr(cause));
    EXPECT_EQ(outcome.out, "");
  }
  EXPECT_FALSE(fs::exists(folder_ / "runs"));
}

TEST_F(Train, ShowsABarOnATerminalAndPlainLinesInALog) {
  write_dataset(folder_ / "data", {toy_dataset(200000, 2, 2, 2, 1), toy_dataset(1, 2, 2, 2, 2)});
  // On its terminal the program has a session of its own, and would outlive the test.
  const std::string command = "exec setpriv --pdeathsig KILL " + shell_word(DDP_PROGRAM) +
                              " --model mlp --hidden 2048,2048 --batch_size 4 --reference";
  Process in_log({"sh", "-c", command}, folder_.path());
  Process({"script", "--quiet", "--flush", "--command", command, "/dev/null"}, folder_.path())
      .wait_for_output("\rEpoch 0 [");
  in_log.wait_for_output("%\n");
  kill(in_log.id(), SIGKILL);
  EXPECT_THAT(in_log.wait().err, AllOf(HasSubstr("\nEpoch 0: "), Not(HasSubstr("\r"))));
}

TEST_F(Train, InitTakesModelAndNormalisationFromItsFile) {
  const Tensors first = train("first", {"--model", "mlp", "--hidden", "9", "--mean", "0.1"});
  EXPECT_EQ(train("second", {"--init", "first/model.safetensors", "--lr", "0"}), first);
  EXPECT_EQ(metrics("second").back()["test_loss"], metrics("first").back()["test_loss"]);
}

TEST_F(Eval, GivesTheRunsOwnResultWithoutItsFlags) {
  train("run",
        {"--model", "mlp", "--hidden", "9", "--mean", "0.1", "--lr", "0.1", "--opt", "adam"});
  const nlohmann::json last = metrics("run").back();
  const std::string expected =
      fmt::format("Test loss: {:.4f}, Test accuracy: {:.4f}", last["test_loss"].get<double>(),
                  last["test_accuracy"].get<double>());
  for (const char* file : {"run/model.safetensors", "run/checkpoint-20.safetensors"}) {
    EXPECT_THAT(run({"eval", "--checkpoint", file}).out, testing::StartsWith(expected));
  }
  const Words eval{"eval", "--checkpoint", "run/model.safetensors"};
  EXPECT_EQ(run(eval, mpiexec(3)).out, run(eval).out);
  const auto fields = nlohmann::json::parse(run(eval + Words{"--json"}).out);
  EXPECT_EQ(fields["test_loss"], last["test_loss"]);
  EXPECT_EQ(fields["correct"].get<double>() / fields["count"].get<double>(), last["test_accuracy"]);
  EXPECT_THAT(one_error({run(eval + Words{"--model", "linear"})}, 2), HasSubstr("such as net.2.w"));
  EXPECT_EQ(run(eval, {"sh", "-c", R"("$0" "$@" >/dev/full)"}).status, 1);

  write_dataset(folder_ / "data", {toy_dataset(5, 8, 4, 5, 1), toy_dataset(5, 8, 4, 5, 1)});
  EXPECT_THAT(one_error({run(eval)}, 2), HasSubstr("images of 1x4x8 and the data has 1x8x4"));
}

TEST_F(Eval, ScoresByTheLossOfTheRecipe) {
  train("run", {"--loss", "mse", "--epochs", "1"});
  EXPECT_THAT(
      run({"eval", "--checkpoint", "run/model.safetensors", "--config", "run/recipe.toml"}).out,
      testing::StartsWith(
          fmt::format("Test loss: {:.4f}", metrics("run")[0]["test_loss"].get<double>())));
}

TEST_F(Eval, TakesFlagsForAFileWithoutADescription) {
  const Words eval{"eval", "--checkpoint", DDP_TESTS_DIR "/golden/mlp.safetensors"};
  EXPECT_THAT(one_error({run(eval)}, 2), HasSubstr("Give the --model"));
  EXPECT_THAT(run(eval + Words{"--model", "mlp", "--hidden", "19,12"}).out, HasSubstr(" of 41)"));
}

TEST_F(Train, TheLastLineAndTheReportSayWhereTheTimeWent) {
  const Stopwatch stopwatch;
  const Outcome outcome = run(words("--model mlp --epochs 60 --output-dir run"), mpiexec(2));
  const double whole = stopwatch.seconds();
  std::smatch found;
  ASSERT_TRUE(std::regex_search(
      outcome.err, found,
      std::regex(
          R"(\ntime: (\S+) seconds: start-up (\S+), training (\S+), waiting for data 0\.00, )"
          R"(evaluating (\S+), saving (\S+)\nbest: )")))
      << outcome;
  double parts = 0;
  for (int i = 2; i <= 5; ++i) parts += std::stod(found[i]);
  EXPECT_NEAR(parts, std::stod(found[1]), 0.03);
  EXPECT_LE(std::stod(found[1]), whole + 0.005);
  double training = 0;
  for (const nlohmann::json& epoch : metrics("run"))
    training += epoch["train_seconds"].get<double>();
  EXPECT_GE(std::stod(found[3]), training - 0.015);
  EXPECT_THAT(read_file(folder_ / "run/report.html"),
              testing::HasSubstr("<td>waiting for data</td><td>0.00</td>"));
}

}  // namespace
}  // namespace ddp
