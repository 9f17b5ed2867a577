// From a trained model to an answer: uneven classes, the best epoch, and folders of images.
#include <csignal>

#include "engine/train/run_folder.h"
#include "support/photos.h"
#include "support/program.h"

namespace ddp {
namespace {

using nlohmann::json;
using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

// 30 cats and 6 dogs to train on, and 9 and 3 to test. All look the same.
class UnevenClasses : public ProgramTest {
 protected:
  UnevenClasses() {
    const std::map<std::string, int> counts{
        {"train/cat", 30}, {"train/dog", 6}, {"test/cat", 9}, {"test/dog", 3}};
    for (const auto& [name, count] : counts) {
      for (int i = 0; i < count; ++i)
        write_members(folder_ / "pets",
                      {{fmt::format("{}/{}.pgm", name, i), "P2 2 1 255 0 200\n"}});
    }
  }

  const Words flags_ = words("--data_dir pets --lr 0.5 --global-batch-size 36 --epochs 30");
};

TEST_F(UnevenClasses, AreVisibleFromStartUpToEval) {
  const Outcome outcome = run(flags_ + words("--output-dir run"), mpiexec(2));
  EXPECT_THAT(outcome.err, HasSubstr("the smallest, dog, has 6 training images, and the largest, "
                                     "cat, has 30. With --class-weights balanced"));
  EXPECT_THAT(outcome.out, testing::EndsWith(", Balanced accuracy: 0.5000\n"));
  EXPECT_EQ(metrics("run").back()["test_accuracy"], 0.75);
  EXPECT_EQ(metrics("run").back()["test_balanced_accuracy"], 0.5);
  EXPECT_THAT(read_file(folder_ / "run/report.html"), HasSubstr("pets/test/dog/2.pgm"));

  const Words eval = words("eval --checkpoint run --data_dir pets");
  EXPECT_THAT(run(eval).err, HasSubstr("class cat: 1.0000 (9 of 9)\nclass dog: 0.0000 (0 of 3)"));
  const json scores = json::parse(run(eval + words("--json"), mpiexec(3)).out);
  EXPECT_EQ(scores["test_balanced_accuracy"], 0.5);
  EXPECT_EQ(scores["per_class"], json::parse(R"([{"name": "cat", "count": 9, "correct": 9},
                                                 {"name": "dog", "count": 3, "correct": 0}])"));
}

// Where the images tell nothing, the best answer is each class's share of the loss.
TEST_F(UnevenClasses, WeighTheSameWithBalancedWeightsOnAnyRanks) {
  const auto probability_of_cat = [&](const std::string& model) {
    const Outcome outcome = run(words("predict --json pets/test/cat/0.pgm --checkpoint " + model));
    return json::parse(outcome.out)[0]["probabilities"][0].get<double>();
  };
  train("plain", flags_);
  EXPECT_NEAR(probability_of_cat("plain"), 30.0 / 36, 0.01);
  const Words balanced = flags_ + words("--class-weights balanced --overwrite");
  const Tensors alone = train("alone", balanced);
  EXPECT_NEAR(probability_of_cat("alone"), 0.5, 0.001);
  EXPECT_NEAR(metrics("alone").back()["train_loss"], std::log(2), 1e-4);
  for (const char* more : {"--batch_size 5", "--reference", "--stream", "--verify-every 7"})
    EXPECT_LE(largest_difference(train("many", balanced + words(more), mpiexec(3)), alone), 1e-6)
        << more;

  const Words mixed = balanced + words("--mixup 1 --epochs 2");
  EXPECT_LE(largest_difference(train("many", mixed, mpiexec(3)), train("alone", mixed)), 1e-6);
}

using BestEpoch = UnevenClasses;

TEST_F(BestEpoch, GoesToTheLowerLossInATieAndIsNamedLast) {
  const Outcome outcome = run(flags_ + words("--lr 0.05 --epochs 40 --output-dir run"));
  const std::vector<json> epochs = metrics("run");
  const json best = *std::ranges::max_element(epochs, {}, [](const json& epoch) {
    return std::pair(epoch["test_accuracy"].get<double>(), -epoch["test_loss"].get<double>());
  });
  ASSERT_THAT(best["epoch"].get<int>(), AllOf(testing::Gt(1), testing::Lt(39)));
  EXPECT_THAT(
      outcome.err,
      testing::EndsWith(fmt::format(
          "\nbest: epoch {}, with an accuracy of 0.7500 on the test set, in run/best.safetensors\n",
          best["epoch"].get<int>())));
  const Outcome eval = run(words("eval --json --data_dir pets --checkpoint run/best.safetensors"));
  EXPECT_NEAR(json::parse(eval.out)["test_loss"], best["test_loss"], 1e-7);
}

TEST_F(BestEpoch, PatienceEndsTheRunAlsoAcrossResumes) {
  const Words flags = flags_ + words("--lr 0 --patience 3 --resume auto");
  train("unbroken", flags, mpiexec(2));
  EXPECT_EQ(metrics("unbroken").size(), 4);
  EXPECT_THAT(read_file(folder_ / "unbroken/report.html"), HasSubstr("Confusion matrix"));

  train("run", flags + words("--epochs 2"));
  const Words resume = words("--data_dir pets --resume auto --epochs 30 --output-dir run");
  for (int start = 0; start < 2; ++start) {
    const Outcome outcome = run(resume);
    EXPECT_EQ(outcome.status, 0);
    EXPECT_THAT(outcome.err, HasSubstr("ends early, after 3 epochs without a new best"));
    EXPECT_EQ(metrics("run").size(), 4);
  }
  run(resume + words("--patience 5"));
  EXPECT_EQ(metrics("run").size(), 6);
}

TEST_F(BestEpoch, ARunThatDivergesLateShowsItsLastEpochs) {
  const Outcome outcome = run(words(
      "--loss mse --batch_size 103 --lr 9 --warmup-epochs 6000 --epochs 6000 --output-dir run"));
  ASSERT_EQ(outcome.status, 1) << outcome;
  const auto epochs = std::ssize(metrics("run"));
  EXPECT_GT(epochs, 102);
  EXPECT_THAT(outcome.err, HasSubstr(fmt::format("in epoch {}.", epochs)));
}

class Answers : public ProgramTest {
 protected:
  Answers() {
    write_members(folder_ / "photos", toy_photos("", 150));
    fs::rename(folder_ / "photos/0", folder_ / "photos/=1+1");
    train("run", words("--data_dir photos --image-size 6 --lr 0.1 --epochs 3"));
  }
};

TEST_F(Answers, PredictTakesFoldersAndAnswersAllButTheBadFiles) {
  const Words predict = words("predict --checkpoint run --json");
  const json sound = json::parse(run(predict + words("photos")).out);
  ASSERT_EQ(sound.size(), 150);
  EXPECT_EQ(sound[1]["file"], "photos/1/51.png");
  EXPECT_EQ(json::parse(run(predict + words("photos/1/51.png")).out)[0]["class"],
            sound[1]["class"]);
  for (const json& answer : sound)
    EXPECT_THAT(answer["file"].get<std::string>(),
                HasSubstr("/" + answer["name"].get<std::string>() + "/"));

  for (int i = 0; i < 25; ++i)
    write_file(folder_ / fmt::format("photos/1/bad{}.png", i), "no image");
  write_file(folder_ / "photos/notes.txt", "");
  fs::create_directory_symlink("..", folder_ / "photos/2/up");
  const Outcome outcome = run(predict + words("photos"));
  EXPECT_EQ(outcome.status, 2);
  EXPECT_EQ(json::parse(outcome.out).size(), 150);
  EXPECT_THAT(outcome.err,
              AllOf(HasSubstr("26 files cannot be used"), HasSubstr("photos/notes.txt"),
                    HasSubstr("photos/2/up is a link")));
  for (int i = 0; i < 25; ++i) EXPECT_EQ(occurrences(outcome.err, fmt::format("/bad{}.png", i)), 1);

  fs::create_directory(folder_ / "empty");
  EXPECT_THAT(one_error({run(predict + words("empty"))}, 2), HasSubstr("no image to classify"));
}

TEST_F(Answers, NamesStayTextInCsv) {
  const std::string name = "=cmd,\"a\".png";
  fs::copy(folder_ / "photos/=1+1/0.png", folder_ / name);
  EXPECT_THAT(run(words("predict --checkpoint run --csv") + Words{name}).out,
              testing::MatchesRegex("file,class,name,probability\n"
                                    R"("\./=cmd,""a""\.png",[0-9],"'=1\+1",[01]\.[0-9]{6})"
                                    "\n"));
  EXPECT_EQ(run(words("predict --checkpoint run --csv --json photos")).status, 2);
}

TEST_F(Answers, PredictsMemoryDoesNotGrowWithTheImages) {
  train("large", words("--data_dir photos --image-size 200 --max-steps 1"));
  const Words predict = words("predict --checkpoint large --csv");
  const int64_t few = run(predict + words("photos")).peak_bytes;
  const Outcome many = run(predict + Words(10, "photos"));
  EXPECT_EQ(occurrences(many.out, "\n"), 1501);
  EXPECT_LT(many.peak_bytes, few + 40'000'000) << "all the images would take 180 MB";
}

TEST_F(Answers, EvalScoresAllOfALabelledFolderIfAsked) {
  const Words eval = words("eval --checkpoint run --data_dir photos");
  EXPECT_THAT(run(eval).err, HasSubstr("To score them all, add --score-all"));
  const Outcome outcome = run(eval + words("--score-all"));
  EXPECT_THAT(outcome.out, HasSubstr(" of 150)"));
  EXPECT_THAT(outcome.err, HasSubstr("the score is too high"));
}

TEST_F(Answers, AnUnfinishedRunHasAReportAndItsFolderIsAModel) {
  Process process(
      program_ + words("--data_dir photos --resume auto --output-dir run --epochs 999999"),
      folder_.path());
  process.wait_for_output("Epoch 3,");
  EXPECT_THAT(read_file(folder_ / "run/report.html"), HasSubstr("It was still going after"));
  kill(process.id(), SIGTERM);
  EXPECT_EQ(process.wait().status, 75);
  const Outcome outcome = run(words("eval --checkpoint run --data_dir photos"));
  EXPECT_EQ(outcome.status, 0);
  EXPECT_THAT(outcome.err, HasSubstr("weights: run/checkpoint-"));

  // Neither the files' times, nor a config of something else, nor a damaged checkpoint misleads it.
  train("run", words("--data_dir photos --image-size 6 --epochs 1 --overwrite"));
  write_file(folder_ / "run/config.json", R"({"note": "mine"})");
  const Words predict = words("predict --checkpoint run photos/1/50.png");
  EXPECT_THAT(run(predict).err, HasSubstr("weights: run/model.safetensors"));
  const std::string first_end = read_file(folder_ / "run/model.safetensors");
  train("run", words("--data_dir photos --resume auto --epochs 3"));
  write_file(folder_ / "run/model.safetensors", first_end);
  const std::vector<fs::path> checkpoints = checkpoints_in(folder_ / "run");
  fs::resize_file(checkpoints[0], 100);
  EXPECT_THAT(run(predict).err, HasSubstr("weights: run/" + checkpoints[1].filename().string()));
}

TEST_F(Answers, AConfigOfTheUsersStaysAndAnEarlierRunsGoes) {
  const Words vit = words(
      "--data_dir photos --image-size 4 --model vit --num-layers 1 --hidden-size 8 "
      "--num-attention-heads 2 --patch-size 2 --max-steps 1 --overwrite");
  train("run", vit);
  EXPECT_EQ(json::parse(read_file(folder_ / "run/config.json"))["label_names"].size(), 3);
  train("run", words("--max-steps 1 --overwrite"));
  EXPECT_FALSE(fs::exists(folder_ / "run/config.json"));
  write_file(folder_ / "run/config.json", "mine");
  EXPECT_THAT(run(vit + words("--output-dir run")).err, HasSubstr("is left as it is"));
  EXPECT_EQ(read_file(folder_ / "run/config.json"), "mine");
}

using Help = ProgramTest;

TEST_F(Help, ShowsACommandsOwnFlags) {
  const std::map<std::string, std::string> own{
      {"train", "--lr "},           {"eval", "--score-all"},         {"predict", "--csv"},
      {"check", "--min-bandwidth"}, {"tokenize", "--output-prefix"}, {"launch", "--nnodes"}};
  for (const auto& [command, flag] : own) {
    const std::string help = run({command, "--help"}).out;
    for (const auto& [other, its_flag] : own) {
      EXPECT_EQ(help.find("\n  " + its_flag) != std::string::npos, other == command)
          << command << its_flag;
    }
    EXPECT_THAT(run({command, "--help-all"}).out, AllOf(HasSubstr("--nnodes"), HasSubstr("--csv")));
  }
  EXPECT_THAT(run(words("download --help")).out,
              AllOf(HasSubstr("--mirror"), Not(HasSubstr("--hidden"))));
}

}  // namespace
}  // namespace ddp
