// Going on from a checkpoint.
#include <csignal>
#include <thread>

#include "engine/core/random.h"
#include "engine/core/safetensors.h"
#include "engine/core/stopwatch.h"
#include "support/program.h"

namespace ddp {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

const Words kGoOn = words("--resume auto --output-dir run");

class Resume : public ProgramTest {
 protected:
  void damage(const std::string& name, const std::function<void(std::string&)>& edit) const {
    std::string bytes = read_file(folder_ / "run" / name);
    edit(bytes);
    write_file(folder_ / "run" / name, bytes);
  }

  std::string refused(const std::string& flags) const { return one_error({run(words(flags))}, 2); }
};

TEST_F(Resume, AfterEveryStepGivesTheUnbrokenRun) {
  for (const auto& [ranks, more] :
       std::vector<std::pair<int, std::string>>{{1, "--sched constant --clip-grad 0"},
                                                {1, "--sched linear --momentum 0.9 --nesterov"},
                                                {1, "--opt adam --max-steps 10"},
                                                {2, "--opt adamw --weight-decay 0.1"}}) {
    SCOPED_TRACE(more);
    const Words flags =
        kBusyRecipe + words(more + " --global-batch-size 17 --log-every 2 --eval-every 3");
    train("unbroken", flags + Words{"--overwrite"}, mpiexec(ranks));
    fs::remove_all(folder_ / "run");
    EXPECT_GE(train_stepwise("run", flags, mpiexec(ranks)), 9);
    expect_same_run("run", "unbroken");
  }
}

TEST_F(Resume, KeepsTheGlobalBatchOnOtherRanks) {
  const Words flags = words("--model mlp --lr 0.03 --momentum 0.9 --epochs 2 --batch_size 9");
  const Tensors unbroken = train("unbroken", flags, mpiexec(2));
  for (const auto& [ranks, more] :
       std::vector<std::pair<int, Words>>{{1, {}}, {3, {"--batch_size", "4"}}}) {
    train("run", flags + words("--max-steps 8 --overwrite"), mpiexec(2));
    const Outcome outcome = run(kGoOn + more + words("--epochs 2"), mpiexec(ranks));
    EXPECT_THAT(outcome.err, HasSubstr("the checkpoint's global batch of 18 is kept"));
    EXPECT_LE(largest_difference(read_tensors(folder_ / "run/model.safetensors"), unbroken), 1e-6);
    ASSERT_EQ(metrics("run").size(), 2);
    EXPECT_NEAR(metrics("run")[1]["train_loss"], metrics("unbroken")[1]["train_loss"], 1e-6);
  }
}

TEST_F(Resume, AFinishedRunEndsAtOnceAndCanBeExtended) {
  const Words flags = words("--lr 0.3 --batch_size 4 --log-every 7");
  train("unbroken", flags + words("--epochs 40"));
  // The best comes before the break, which is within an epoch.
  train("run", flags + words("--max-steps 1000"));
  ASSERT_EQ(read_file(folder_ / "run/best.safetensors"),
            read_file(folder_ / "unbroken/best.safetensors"));
  EXPECT_THAT(run(kGoOn), testing::FieldsAre(0, "", HasSubstr("has done its 1000"), testing::_));

  for (const char* file : {"best.safetensors", "metrics.jsonl"}) fs::remove(folder_ / "run" / file);
  EXPECT_THAT(run(kGoOn + words("--epochs 40 --log-every 7")).err, Not(HasSubstr("warning")));
  expect_same_run("run", "unbroken");
}

TEST_F(Resume, AnEpochThatWasCutShortIsTakenBack) {
  train("run", words("--batch_size 10 --lr 0.1 --max-steps 3"));
  train("run", words("--resume auto --epochs 1"));
  train("unbroken", words("--batch_size 10 --lr 0.1 --epochs 1"));
  expect_same_run("run", "unbroken");
}

TEST_F(Resume, RefusesAChangeByNameAndWarnsOfAMovedSchedule) {
  train("run", words("--model mlp --epochs 1 --sched cosine"));
  const Words files = names_in(folder_ / "run");
  for (const std::string change : {"--lr 0.5",
                                   "--model linear",
                                   "--hidden 3",
                                   "--classes 9",
                                   "--seed 1",
                                   "--no-shuffle",
                                   "--mean 0",
                                   "--std 1",
                                   "--optimizer adam",
                                   "--global-batch-size 5",
                                   "--drop-last",
                                   "--val-split 0.1",
                                   "--dropout 0.1",
                                   "--loss mse",
                                   "--schedule linear",
                                   "--warmup-steps 1",
                                   "--dataset synthetic",
                                   "--betas 0.5,0.5",
                                   "--precision tf32",
                                   "--clip-grad 1"}) {
    EXPECT_THAT(refused("--resume auto --output-dir run " + change),
                HasSubstr("cannot change " + words(change)[0] + " from"));
  }
  write_dataset(folder_ / "other", {toy_dataset(103, 4, 8, 5, 3), toy_dataset(41, 4, 8, 5, 2)});
  EXPECT_THAT(refused("--resume auto --output-dir run --data_dir other"), HasSubstr("the data"));
  EXPECT_EQ(names_in(folder_ / "run"), files);

  fs::rename(folder_ / "data", folder_ / "moved");
  const Outcome outcome = run(kGoOn + words("--config run/recipe.toml --epochs 2 --threads 2 "
                                            "--device cpu --data_dir moved --init absent"));
  EXPECT_EQ(outcome.status, 0) << outcome;
  EXPECT_THAT(outcome.err, HasSubstr("warning: the cosine schedule now ends at step 4, not 2"));
}

TEST_F(Resume, ARestartImpliesIt) {
  train("run", words("--epochs 1"));
  for (const std::string name : {"SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT"}) {
    const Words flags = words("--epochs 2 --output-dir run");
    EXPECT_THAT(one_error({run(flags, {name + "=0"})}, 2), HasSubstr("already holds a run"));
    EXPECT_THAT(run(flags + Words{"--overwrite"}, {name + "=1"}).err, HasSubstr("resuming from"));
  }
  EXPECT_EQ(metrics("run").size(), 2);
}

TEST_F(Resume, ARestartDoesNotTakeAnotherJobsRunForItsOwn) {
  train("run", words("--epochs 1"), {"SLURM_JOB_ID=6"});
  const Words restart = words("SLURM_JOB_ID=7 SLURM_RESTART_COUNT=1");
  const Words flags = words("--model mlp --epochs 2 --output-dir run");
  EXPECT_THAT(one_error({run(flags, restart)}, 2), HasSubstr("no checkpoint of this job"));
  EXPECT_THAT(run(flags + Words{"--overwrite"}, restart).out, HasSubstr("Epoch 0"));
  EXPECT_THAT(run(flags + Words{"--overwrite"}, restart).err, HasSubstr("resuming from"));
}

// system/torch_files_test.cpp has the real torchrun.
TEST_F(Resume, UnderTorchrunARunBelongsToItsAgents) {
  const auto resumes = [&](const std::string& agent, const std::string& more) {
    const Words variables =
        words("PET_NNODES=1:2 PET_NODE_RANK=0 TORCHELASTIC_RUN_ID=same TORCHELASTIC_ERROR_FILE=/" +
              agent + "/attempt_0/0/error.json " + more);
    const Outcome outcome = run(words("--epochs 1 --output-dir run --overwrite"),
                                rank_variables(free_port(), 0, 1) + variables);
    EXPECT_EQ(outcome.status, 0) << outcome;
    return occurrences(outcome.err, "resuming from") == 1;
  };
  EXPECT_FALSE(resumes("a", "SLURM_JOB_ID=7"));
  EXPECT_FALSE(resumes("a", "SLURM_JOB_ID=7"));  // a script's next run
  EXPECT_TRUE(resumes("a", "SLURM_JOB_ID=7 TORCHELASTIC_RESTART_COUNT=1"));
  EXPECT_FALSE(resumes("b", "SLURM_JOB_ID=7 TORCHELASTIC_RESTART_COUNT=1"));
  EXPECT_TRUE(resumes("c", "SLURM_JOB_ID=7 SLURM_RESTART_COUNT=1"));
}

TEST_F(Resume, FlagsAreJudgedTogetherWithTheCheckpoints) {
  const std::string part = "--resume auto --output-dir run --nesterov --min-lr 0.01";
  EXPECT_THAT(refused(part), HasSubstr("--nesterov is for"));
  train("run", words(part + " --momentum 0.9 --lr 0.1"));
  const std::string recipe = read_file(folder_ / "run/recipe.toml");
  train("run", words(part + " --epochs 1"));
  EXPECT_EQ(read_file(folder_ / "run/recipe.toml"), recipe);
}

TEST_F(Resume, AutoTakesTheJobsFolder) {
  EXPECT_THAT(refused("--resume auto"), HasSubstr("--output-dir"));
  const Words flags = words("--resume auto --epochs 1");
  EXPECT_THAT(run(flags, {"SLURM_JOB_ID=7"}).err, HasSubstr("no checkpoint in runs/job-7 yet"));
  EXPECT_THAT(run(flags, {"SLURM_JOB_ID=7"}).err, HasSubstr("from runs/job-7/checkpoint-2."));
}

TEST_F(Resume, FromAFileIntoAnyFolderButAnotherRuns) {
  train("unbroken", words("--opt adam --epochs 4"));
  train("run", words("--opt adam --epochs 3"));
  train("another", words("--seed 1"));
  const std::string from = "--resume run/checkpoint-4.safetensors --epochs 4";
  EXPECT_THAT(refused(from + " --output-dir another"), HasSubstr("holds another run"));
  for (const std::string output : {"new", "another", "run"}) {
    train(output, words(from + (output == "another" ? " --overwrite" : "")));
    expect_same_run(output, "unbroken");
    EXPECT_EQ(names_in(folder_ / output), names_in(folder_ / "unbroken"));
  }
  train("short", words("--sched cosine --epochs 2"));
  train("long", words("--sched cosine --epochs 5"));
  EXPECT_THAT(refused("--resume short/checkpoint-2.safetensors --output-dir long"),
              HasSubstr("holds another run"));
  EXPECT_THAT(refused("--resume run"), HasSubstr("--resume auto --output-dir run"));
  EXPECT_THAT(refused("--resume run/model.safetensors"), HasSubstr("--init"));
  EXPECT_THAT(refused("--resume absent"), HasSubstr("cannot read absent"));
}

TEST_F(Resume, PassesOverADamagedCheckpointButNeverStartsAgain) {
  const Words flags = words("--opt adam --log-every 1");
  train("unbroken", flags + words("--epochs 4"));
  for (const auto& edit : std::vector<std::function<void(std::string&)>>{
           [](std::string& bytes) { bytes.resize(bytes.size() / 2); },
           [](std::string& bytes) { bytes.clear(); }, [](std::string& bytes) { bytes.back() ^= 1; },
           [](std::string& bytes) { bytes[bytes.find("position") + 11] ^= 1; }}) {
    train("run", flags + words("--epochs 3 --overwrite"));
    damage("checkpoint-6.safetensors", edit);
    EXPECT_THAT(run(kGoOn + flags + words("--epochs 4")).err,
                AllOf(HasSubstr("warning: cannot resume from run/checkpoint-6.safetensors"),
                      HasSubstr("resuming from run/checkpoint-4.safetensors")));
    expect_same_run("run", "unbroken");

    for (const char* name : {"checkpoint-6.safetensors", "checkpoint-8.safetensors"})
      damage(name, edit);
    EXPECT_THAT(refused("--resume auto --output-dir run --overwrite"), HasSubstr("is valid"));
  }
  for (const char* name : {"checkpoint-6.safetensors", "checkpoint-8.safetensors"})
    ASSERT_TRUE(fs::remove(folder_ / "run" / name));
  EXPECT_THAT(refused("--resume auto --output-dir run"), HasSubstr("holds a trained model"));
}

TEST_F(Resume, ANewerFormatIsRefusedAndNotPassedOver) {
  train("run", words("--epochs 2"));
  damage("checkpoint-4.safetensors", [](std::string& bytes) {
    TensorFile file = decode_safetensors(bytes);
    file.metadata["format_version"] = "2";
    bytes = encode_safetensors(file);
  });
  EXPECT_THAT(refused("--resume auto --output-dir run"), HasSubstr("Use a newer ddp_mnist"));
}

// Releases that only rounded the products wrote no version.
TEST_F(Resume, ACheckpointOfTheOldBf16GetsANotice) {
  train("run", words("--epochs 2"));
  const auto resumed = [&](bool is_old) {
    damage("checkpoint-4.safetensors", [&](std::string& bytes) {
      TensorFile file = decode_safetensors(bytes);
      auto recipe = nlohmann::json::parse(file.metadata["recipe"]);
      recipe["precision"] = "bf16";
      file.metadata["recipe"] = recipe.dump();
      if (is_old) file.metadata.erase("version");
      bytes = encode_safetensors(file);
    });
    const Outcome outcome = run(words("--resume run/checkpoint-4.safetensors --epochs 3"));
    EXPECT_EQ(outcome.status, 0) << outcome;
    EXPECT_THAT(outcome.out, HasSubstr("Epoch 2"));
    return outcome.err;
  };
  EXPECT_THAT(resumed(false), testing::Not(HasSubstr("mixed precision")));
  EXPECT_THAT(resumed(true), HasSubstr("it is now mixed precision"));
}

// Each folder of tests/version-1 was written by the release that it is named for, and never
// changes. Its checkpoint stands in epoch 2 of 4, and its model is that release's end of the
// same run.
TEST_F(Resume, CheckpointsOfVersionOneStayUsable) {
  for (const std::string part : {"train", "t10k"}) {
    std::string pixels;
    std::string labels;
    for (int i = 0; i < 40; ++i) pixels += static_cast<char>(i * i * 37 % 251);
    for (int i = 0; i < 10; ++i) labels += static_cast<char>(i % 3);
    fs::create_directory(folder_ / "tiny");
    write_file(folder_ / "tiny" / (part + "-images-idx3-ubyte"), idx_file({10, 2, 2}, pixels));
    write_file(folder_ / "tiny" / (part + "-labels-idx1-ubyte"), idx_file({10}, labels));
  }
  for (const std::string release : {"0.1.0", "0.2.0", "0.3.0", "0.4.0", "0.5.0"}) {
    const fs::path stored = DDP_TESTS_DIR "/version-1/" + release;
    fs::copy(stored, folder_ / release);
    fs::remove(folder_ / release / "model.safetensors");
    const Tensors resumed = train(release, words("--resume auto --data_dir tiny"));
    EXPECT_LE(largest_difference(resumed, read_tensors(stored / "model.safetensors")), 1e-6);
    EXPECT_EQ(metrics(release).size(), 4);
    EXPECT_EQ(read_tensors(folder_ / release / "best.safetensors"),
              read_tensors(stored / "best.safetensors"));
  }
  EXPECT_LE(largest_difference(
                train("again", Words{"--config", DDP_TESTS_DIR "/version-1/0.3.0/recipe.toml",
                                     "--data_dir", "tiny"}),
                read_tensors(folder_ / "0.3.0/model.safetensors")),
            1e-6);
}

// Version 0.3.0 ran this recipe, with its first weights, order, split, dropout and crops.
TEST_F(Resume, AConvolutionalRunOfVersionOneResumesAndRepeats) {
  std::string pixels;
  for (int i = 0; i < 10 * 7 * 7; ++i) pixels += static_cast<char>(i * i * 37 % 251);
  for (const std::string part : {"train", "t10k"}) {
    write_file(folder_ / "data" / (part + "-images-idx3-ubyte"), idx_file({10, 7, 7}, pixels));
    write_file(folder_ / "data" / (part + "-labels-idx1-ubyte"),
               idx_file({10}, "\2\1\2\3\1\1\3\2\3\1"));
  }
  const fs::path stored = DDP_TESTS_DIR "/version-1/0.3.0/cnn";
  const Tensors expected = read_tensors(stored / "model.safetensors");
  for (const Words& flags : {Words{"--resume", stored / "checkpoint-4.safetensors"},
                             {"--config", stored / "recipe.toml"}}) {
    EXPECT_LE(
        largest_difference(train(flags[0].substr(2), flags + words("--data_dir data")), expected),
        1e-6);
  }
}

// Version 0.3.0 took this table's pixels for nearly black.
TEST_F(Resume, DataThatIsNowReadRightlyDrawsAWarningOnce) {
  std::string table;
  for (int i = 0; i < 10; ++i)
    table += fmt::format("{0},{0},{1},{2},1\n", i % 2, 1 - i % 2, i / 2 % 2);
  write_file(folder_ / "train.csv", table);
  const Words flags = words("--data_dir train.csv --output-dir run --resume");
  EXPECT_THAT(
      run(flags + Words{DDP_TESTS_DIR "/version-1/0.3.0/of-a-table.safetensors", "--epochs", "2"}),
      testing::FieldsAre(0, HasSubstr("Epoch 1"), HasSubstr("warning: the checkpoint's data"),
                         testing::_));
  EXPECT_THAT(run(flags + words("auto --epochs 3")),
              testing::FieldsAre(0, HasSubstr("Epoch 2"), Not(HasSubstr("warning")), testing::_));
  write_file(folder_ / "train.csv", table + table);
  EXPECT_THAT(one_error({run({"--data_dir", "train.csv", "--resume",
                              DDP_TESTS_DIR "/version-1/0.3.0/of-a-table.safetensors"})},
                        2),
              HasSubstr("cannot change the data"));
  EXPECT_THAT(one_error({run(flags + Words{"auto"})}, 2), HasSubstr("cannot change the data"));
}

TEST_F(Resume, AFolderTakesOneRunAtATime) {
  Process first(program_ + words("--output-dir run --epochs 999999"), folder_.path());
  first.wait_for_output("Epoch 1");
  for (const std::string flags : {"--overwrite", "--resume auto"}) {
    EXPECT_THAT(refused("--output-dir run " + flags),
                HasSubstr(fmt::format("in use by another run: process {} on", first.id())));
  }
  kill(first.id(), SIGKILL);
  first.wait();
  ASSERT_TRUE(fs::exists(folder_ / "run/.lock"));
  EXPECT_EQ(run(kGoOn + words("--epochs 1")).status, 0);
}

TEST_F(Resume, KillsAtRandomMomentsEndInTheUnbrokenRun) { expect_to_survive_kills({}); }

}  // namespace
}  // namespace ddp
