// The report, the trace, predict, and what the data costs.
#include <csignal>
#include <regex>

#include "app/data/image.h"
#include "support/program.h"

namespace ddp {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

using Results = ProgramTest;

std::string part_of(const std::string& page, const std::string& from, const std::string& to) {
  const size_t begin = std::min(page.find(from), page.size());
  return page.substr(begin, page.find(to, begin) - begin);
}

TEST_F(Results, TheReportAgreesWithTheMetricsOnAnyRanks) {
  const Words flags = words("--global-batch-size 8 --batch_size 3 --epochs 2");
  train("one", flags);
  train("three", flags, mpiexec(3));
  const std::string page = read_file(folder_ / "three/report.html");
  const std::string table = part_of(page, "<table id=\"confusion\"", "</table>");
  EXPECT_EQ(table,
            part_of(read_file(folder_ / "one/report.html"), "<table id=\"confusion\"", "</table>"));
  std::map<std::string, int> counts;  // by colour
  const std::regex cell(R"(background:#(\w{6})\w\w">(\d+))");
  for (std::sregex_iterator i(table.begin(), table.end(), cell), end; i != end; ++i)
    counts[(*i)[1]] += std::stoi((*i)[2]);
  EXPECT_EQ(counts["2878c8"] + counts["d86c00"], 41);
  EXPECT_EQ(counts["2878c8"] / 41.0, metrics("three").back()["test_accuracy"]);
  EXPECT_EQ(occurrences(page, "<img"), std::min(counts["d86c00"], 24));
  EXPECT_EQ(occurrences(part_of(page, "<table id=\"times\"", "</table>"), "class=\"bar\""), 3);
  EXPECT_THAT(page, HasSubstr("ddp_mnist --global-batch-size 8 --batch_size 3"));

  train("three", words("--resume auto"));
  EXPECT_EQ(read_file(folder_ / "three/report.html"), page);
  EXPECT_EQ(run(words("--resume auto --epochs 3 --time-limit 1e-6 --output-dir three")).status, 75);
  EXPECT_THAT(read_file(folder_ / "three/report.html"),
              AllOf(HasSubstr("Stopped after 27"), Not(HasSubstr("<img"))));
}

TEST_F(Results, TheTraceHasEveryRanksStepsAndChangesNothing) {
  const Words flags = words("--model mlp --batch_size 10 --epochs 2 --bucket-mb 0");
  EXPECT_EQ(train("traced", flags + words("--trace new/trace.json"), mpiexec(2)),
            train("plain", flags, mpiexec(2)));
  expect_trace("new/trace.json", /*ranks=*/2, /*steps=*/5, /*all_reduces=*/3);
  train("short", words("--max-steps 2 --batch_size 5 --trace trace.json"), mpiexec(2));
  expect_trace("trace.json", 2, 2, 1);
  EXPECT_THAT(one_error({run(words("--trace data"))}, 2), HasSubstr("no plain file"));
}

TEST_F(Results, PredictGivesWhatTestingWouldUnderTheClassesNames) {
  const Dataset set = toy_dataset(30, 4, 8, 3, 1);
  Words files;
  for (int i = 0; i < set.count; ++i) {
    const std::string own =
        fmt::format("photos/train/{}", Words{"ant", "bee", "cat"}[set.labels.get()[i]]);
    fs::create_directories(folder_ / own);
    files.push_back(fmt::format("{}/{}.png", own, i));
    write_file(folder_ / files.back(), png_of({1, 4, 8, {set.image(i), set.image(i + 1)}}));
  }
  fs::create_directory_symlink("train", folder_ / "photos/test");
  train("run", words("--data_dir photos --lr 0.1 --image-size 3x5"));
  const Words predict = words("predict --checkpoint run/model.safetensors");
  const auto answers = nlohmann::json::parse(run(predict + files + Words{"--json"}).out);
  double loss = 0;
  for (int i = 0; i < set.count; ++i)
    loss -= std::log(answers.at(i)["probabilities"][set.labels.get()[i]].get<double>());
  EXPECT_NEAR(loss / set.count, metrics("run").back()["test_loss"], 1e-5);
  EXPECT_THAT(run(predict + Words{files[0]}).out,
              testing::StartsWith(fmt::format("{}: {} ({:.4f}), ", files[0],
                                              answers[0]["name"].get<std::string>(),
                                              answers[0]["probability"].get<double>())));
  EXPECT_EQ(run(words("eval --checkpoint run/model.safetensors --data_dir photos")).status, 0);
  fs::copy(folder_ / "photos/train", folder_ / "unnamed", fs::copy_options::recursive);
  EXPECT_THAT(run(words("eval --checkpoint run/model.safetensors --data_dir unnamed")).err,
              HasSubstr("To score them all, add --score-all"));
  // A test set alone, with two of the classes.
  fs::create_directories(folder_ / "more/test");
  int count = 0;
  int right = 0;
  for (const std::string name : {"bee", "cat"}) {
    fs::copy(folder_ / "photos/train" / name, folder_ / "more/test" / name);
    for (const auto& answer : answers) {
      if (answer["file"].get<std::string>().find(name) == std::string::npos) continue;
      ++count;
      right += static_cast<int>(answer["name"] == name);
    }
  }
  EXPECT_THAT(run(words("eval --checkpoint run/model.safetensors --data_dir more")).out,
              HasSubstr(fmt::format("({} of {})", right, count)));
  EXPECT_THAT(one_error({run(predict + words("run/recipe.toml"))}, 2),
              HasSubstr("no JPEG, PNG, BMP"));
  EXPECT_THAT(one_error({run(predict)}, 2), HasSubstr("needs images"));
  EXPECT_THAT(one_error({run(predict + words("a.png --jsn"))}, 2),
              HasSubstr("Did you mean --json?"));
}

TEST_F(Results, HelpVersionAndSuggestions) {
  EXPECT_THAT(run({"--version"}).out,
              testing::ContainsRegex("\nbackends: cpu .*\nlibraries: .*MPI.*Highway [0-9]"));
  EXPECT_THAT(run({"--help"}).out, AllOf(HasSubstr("\nOptimizer:"), HasSubstr("Examples:")));
  for (const auto& [typed, meant] :
       std::map<std::string, std::string>{{"--epoch", "--epochs"},
                                          {"--batchsize=3", "--batch-size"},
                                          {"--optimiser", "--optimizer"},
                                          {"evaal", "eval"}}) {
    EXPECT_THAT(one_error({run({typed})}, 2), HasSubstr("Did you mean " + meant + "?"));
  }
  EXPECT_THAT(
      one_error({run(words("--fetch x --zzz -1 --keep=y"))}, 2),
      AllOf(HasSubstr("--fetch is no"), HasSubstr("--zzz is no"), HasSubstr("--keep=y is no"),
            Not(HasSubstr("x is no")), Not(HasSubstr("mean"))));
}

TEST_F(Results, ALaunchedRunSaysWhatItExchangesAndGivesACommandThatRepeatsIt) {
  const std::string flags =
      "launch --nproc-per-node 2 -- --log-every 1 --overwrite --output-dir run";
  EXPECT_THAT(run(words(flags + " --momentum 0.9")).err,
              HasSubstr("; gradients are all-reduced through"));
  EXPECT_THAT(run(words(flags)).err, HasSubstr("; weights are averaged through"));
  EXPECT_THAT(read_file(folder_ / "run/report.html"),
              AllOf(HasSubstr(">ddp_mnist " + flags + "<"), HasSubstr("train, step 10: ")));
}

TEST_F(Results, DataBeyondTheJobsMemoryIsRefused) {
  write_file(folder_ / "data/train-images-idx3-ubyte.gz",
             gzip(idx_file({1 << 20, 4, 8}, std::string(1 << 25, 0))));
  for (const char* limit : {"SLURM_MEM_PER_NODE=40", "SLURM_MEM_PER_CPU=10 SLURM_CPUS_ON_NODE=4"}) {
    EXPECT_THAT(one_error({run({}, words(limit))}, 2),
                HasSubstr("would take 34 MB, and data may have half of this job's 42 MB"));
  }
}

using OneNode = PlainSrunTest;

TEST_F(OneNode, ItsRanksMapOneCopyOfTheData) {
  write_dataset(folder_ / "data", {toy_dataset(9999, 32, 32, 5, 1), toy_dataset(1, 32, 32, 5, 2)});
  const Words flags = words("--epochs 999999");
  const auto ranks = start_ranks({flags, flags, flags});
  ranks[0]->wait_for_output("Epoch 0");
  std::set<std::string> files;
  for (const auto& rank : ranks) {
    const Words of_ten_megabytes{"awk",
                                 "/memfd/ { name = $6 } /^Size/ && $2 > 9999 && name { print name "
                                 "} /^VmFlags/ { name = \"\" }",
                                 fmt::format("/proc/{}/smaps", rank->id())};
    files.insert(Process(of_ten_megabytes, ".").wait().out);
  }
  EXPECT_THAT(files, testing::ElementsAre(testing::StartsWith("/memfd:")));
}

}  // namespace
}  // namespace ddp
