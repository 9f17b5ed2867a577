// What goes in and comes out, against the programs that people make and read it with.
#include "app/data/formats/format.h"
#include "app/data/image.h"
#include "app/data/source.h"
#include "support/program.h"
#include "system/python.h"

namespace ddp {
namespace {

using testing::HasSubstr;

class Outside : public ProgramTest {
 protected:
  std::string python(const Words& arguments) const { return run_python(arguments, folder_.path()); }
};

TEST_F(Outside, ImagesAreDecodedTurnedAndResizedAsByPillow) {
  if (!python_has({"PIL"})) GTEST_SKIP() << "PYTHON lacks Pillow";
  python({DDP_TESTS_DIR "/system/image_files.py", "twins"});
  const Dataset pillows = read_idx(File(folder_ / "images"), File(folder_ / "labels"));
  const Dataset own =
      DataSource(folder_ / "folders", "mnist", catalogue().at("mnist"), {{9, 11}}).load().train;
  const auto values = [](const Dataset& data) {
    return std::vector<float>(data.image(0), data.image(data.count));
  };
  EXPECT_LE(largest_difference(values(own), values(pillows)), 1);
}

TEST_F(Outside, AnMnistModelRecognisesDarkDigitsOnPaper) {
  const char* mnist = std::getenv("MNIST_DIR");
  if (mnist == nullptr || *mnist == 0) GTEST_SKIP() << "MNIST_DIR is not set";
  if (!python_has({"PIL"})) GTEST_SKIP() << "PYTHON lacks Pillow";
  python({DDP_TESTS_DIR "/system/image_files.py", "drawings"});
  train("run", words("--model mlp --opt adamw --epochs 2") + Words{"--data_dir", mnist});
  Words files = names_in(folder_.path());
  std::erase_if(files, [](const std::string& name) { return name[1] != '-'; });
  const auto answers = nlohmann::json::parse(
      run(words("predict --json --checkpoint run/model.safetensors") + files).out);
  ASSERT_EQ(answers.size(), 30);
  for (size_t i = 0; i < files.size(); ++i)
    EXPECT_EQ(answers[i]["name"], files[i].substr(0, 1)) << files[i];
}

TEST_F(Outside, TensorBoardReadsEachScalarOnceAcrossAResume) {
  if (!python_has({"tensorboard"})) GTEST_SKIP() << "PYTHON lacks tensorboard";
  const Words flags = words("--batch_size 1 --log-every 50 --tensorboard --resume auto");
  train("run", flags + words("--max-steps 150"));
  const Words before = names_in(folder_ / "run");
  train("run", flags + words("--epochs 3"));
  const auto is_events = [](const std::string& name) { return name.starts_with("events."); };
  EXPECT_TRUE(
      fs::exists(folder_ / "run" /
                 *std::ranges::find_if(before, is_events)));  // an open TensorBoard is reading it
  const auto scalars = nlohmann::json::parse(python({"-c", R"(
import json
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
run = EventAccumulator("run").Reload()
print(json.dumps({tag: [[e.step, e.value] for e in run.Scalars(tag)]
                  for tag in run.Tags()["scalars"]})))"}));
  for (const auto& [tag, file, name] :
       {std::tuple("test_accuracy", "metrics.jsonl", "test_accuracy"),
        std::tuple("step/train_loss", "steps.jsonl", "train_loss")}) {
    nlohmann::json expected;
    for (const auto& line : metrics("run", file))
      expected.push_back({line["step"], line[name].get<float>()});
    EXPECT_EQ(scalars.at(tag), expected);
  }
}

TEST_F(Outside, ABrowserShowsTheReportAndItsNamesStayText) {
  if (geteuid() != 0 || Process(words("chromium --version"), ".").wait().status != 0) {
    GTEST_SKIP() << "needs chromium, and root to keep it off the network";
  }
  const std::string hostile = "\"><img src=x onerror=\"document.title='run'\">&amp;'<!--";
  const Dataset set = toy_dataset(60, 4, 8, 2, 1);
  for (int i = 0; i < set.count; ++i) {
    const fs::path own =
        folder_ / hostile / (i < 20 ? "test" : "train") / (i % 2 == 0 ? hostile : "caf\u00e9");
    fs::create_directories(own);
    write_file(own / fmt::format("{}.png", i), png_of({1, 4, 8, {set.image(i), set.image(i + 1)}}));
  }
  train("run", {"--data_dir", hostile, "--val-split", "0.2"}, mpiexec(2));

  // The page's own policy would stop the probe, and hide a fault in the escaping.
  std::string page = read_file(folder_ / "run/report.html");
  page.erase(page.find("Content-Security-Policy"), 7);
  write_file(folder_ / "probed.html", page + R"js(<script>onload = () => {
      const all = selector => [...document.querySelectorAll(selector)];
      document.documentElement.textContent = JSON.stringify({
        title: document.title, command: command.textContent,
        classes: all("#confusion tr:first-child th").map(e => e.textContent),
        widths: [...new Set(all("img").map(e => e.naturalWidth))],
        curves: all("polyline").filter(e => e.getBoundingClientRect().width > 100).length,
        bars: all("#times .bar").length, loaded: performance.getEntriesByType("resource").length
      }).replace(/[<>&]/g, c => "\\u00" + c.charCodeAt(0).toString(16))
    }</script>)js");
  const Outcome outcome = Process(words("unshare --net chromium --headless --no-sandbox "
                                        "--user-data-dir=profile --dump-dom probed.html"),
                                  folder_.path())
                              .wait();
  const size_t begin = outcome.out.find('{');
  ASSERT_NE(begin, std::string::npos) << outcome;
  const auto seen =
      nlohmann::json::parse(outcome.out.substr(begin, outcome.out.rfind('}') + 1 - begin));
  EXPECT_EQ(seen["title"], "ddp_mnist: linear");
  EXPECT_THAT(seen["command"].get<std::string>(), HasSubstr(shell_word(hostile)));
  EXPECT_EQ(seen["classes"], nlohmann::json({hostile, "caf\u00e9"}));
  EXPECT_EQ(seen["widths"], nlohmann::json({8}));
  EXPECT_EQ(seen["curves"], 5);
  EXPECT_EQ(seen["bars"], 2);
  EXPECT_EQ(seen["loaded"], 0);
}

}  // namespace
}  // namespace ddp
