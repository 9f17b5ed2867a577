#include "app/output/run_folder.h"

#include <fcntl.h>

#include <array>
#include <ctime>
#include <fstream>
#include <regex>
#include <utility>

#include "app/output/report.h"
#include "app/output/tensorboard.h"
#include "app/settings/toml.h"
#include "engine/core/error.h"
#include "engine/core/log.h"

namespace ddp {
namespace {

// Creating a new folder claims its name, so runs that start in the same second get one each.
fs::path prepared(fs::path path) {
  prepare_folder(path.empty() ? "runs" : path, "--output-dir");
  if (!path.empty()) return path;
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  std::array<char, 32> name{};
  std::strftime(name.data(), name.size(), "runs/%Y%m%d-%H%M%S", localtime_r(&now, &local));
  path = name.data();
  for (int n = 2; !fs::create_directory(path); ++n) path = fmt::format("{}-{}", name.data(), n);
  return path;
}

// The highest number first, where they differ in one.
std::vector<std::string> files_named(const fs::path& folder, const std::string& pattern) {
  const std::regex wanted(pattern);
  std::vector<std::string> names;
  for (const fs::path& file : fs::directory_iterator(folder)) {
    if (std::regex_match(file.filename().string(), wanted)) names.push_back(file.filename());
  }
  std::ranges::sort(names, std::greater(),
                    [](const std::string& name) { return std::pair(name.size(), name); });
  return names;
}

constexpr std::string_view kEventPrefix = "events.out.tfevents.";
constexpr const char* kEventNames = R"(events\.out\.tfevents\.\d+\.ddp_mnist)";
constexpr const char* kCheckpointNames = R"(checkpoint-\d+\.safetensors)";
constexpr const char* kResultNames =
    R"((metrics|steps)\.jsonl|(model|best|(checkpoint|batch)-\d+)\.safetensors)";

// Beside a config.json, loaders take model.safetensors before any of these.
constexpr const char* kOtherWeights =
    R"((pytorch_|tf_|flax_)?model\.(bin|pth|h5|msgpack|(bin|safetensors)\.index\.json))";

bool is_users_recipe(const std::string& text) { return !text.empty() && !is_unedited_recipe(text); }

// A damaged file may well be a run's.
bool is_another_programs_model(const fs::path& path) try {
  const OpenFile file = open_file(path);
  return !peek_metadata(file).contains("description") &&
         !read_safetensors(file).metadata.contains("description");
} catch (const Error&) {
  return false;
}

}  // namespace

std::vector<fs::path> checkpoints_in(const fs::path& folder) {
  std::vector<fs::path> paths;
  for (const std::string& name : files_named(folder, kCheckpointNames))
    paths.push_back(folder / name);
  return paths;
}

bool is_runs_file(const std::string& name) {
  return std::regex_match(name,
                          std::regex(fmt::format(R"({}|recipe\.toml|report\.html)", kResultNames)));
}

RunFolder::RunFolder(fs::path path, const Claimant& claimant)
    : lock_(prepared(std::move(path)), claimant) {
  lock_.within([&](const fs::path& folder) {
    earlier_run_ = files_named(folder, kResultNames);
    const std::string half_written = fmt::format(
        R"(\.({}|{}|probe|recipe\.toml|report\.html)\.\w{{8}}\.tmp)", kResultNames, kEventNames);
    for (const std::string& name : files_named(folder, half_written)) fs::remove(folder / name);
  });
}

std::vector<std::string> RunFolder::foreign_files() const {
  const bool goes_on = !last_good_.empty();
  const std::string recipe = read("recipe.toml");
  const bool has_run = is_unedited_recipe(recipe) || !checkpoints_in(path()).empty();
  std::vector<std::string> names = files_named(path(), kResultNames);
  std::erase_if(names, [&](const std::string& name) {
    return has_run && (name.starts_with("batch") || !is_another_programs_model(path() / name));
  });
  if (!goes_on && is_users_recipe(recipe)) names.emplace_back("recipe.toml");
  if (const std::string page = report(); !page.empty() && !is_a_report(page))
    names.emplace_back("report.html");
  if (!goes_on && fs::exists(path() / "config.json"))
    std::ranges::copy(files_named(path(), kOtherWeights), std::back_inserter(names));
  return names;
}

void RunFolder::adopt_run(const fs::path& checkpoint) {
  earlier_run_.clear();
  std::error_code absent;
  if (fs::equivalent(path() / checkpoint.filename(), checkpoint, absent))
    last_good_ = checkpoint.filename();
}

std::string RunFolder::read(const std::string& name) const {
  std::string text;
  lock_.within([&](const fs::path& folder) {
    if (fs::is_regular_file(folder / name)) text = read_file(folder / name);
  });
  return text;
}

void RunFolder::save(const std::string& name, std::string_view bytes) {
  lock_.within([&](const fs::path& folder) { write_file(folder / name, bytes); });
  replace_earlier_run(name);
}

void RunFolder::save(const std::string& name, const TensorFile& file) {
  lock_.within([&](const fs::path& folder) {
    write_file_in_pieces(folder / name, [&](const WriteAt& write) {
      write_safetensors(file, write);
      before_keeping();
    });
  });
  replace_earlier_run(name);
}

void RunFolder::replace_earlier_run(const std::string& saved) {
  if (earlier_run_.empty()) return;
  lock_.within([&](const fs::path& folder) {
    std::ranges::copy(files_named(folder, fmt::format(R"({}|report\.html)", kEventNames)),
                      std::back_inserter(earlier_run_));
    // It would pass this run's model off as the earlier one's BERT.
    if (std::ranges::count(earlier_run_, "model.safetensors") > 0 &&
        fs::exists(folder / "config.json") &&
        read_file(folder / "config.json").find("BertForPreTraining") != std::string::npos)
      earlier_run_.emplace_back("config.json");
    for (const std::string& name : std::exchange(earlier_run_, {})) {
      if (name != saved) fs::remove(folder / name);
    }
  });
  if (!waiting_recipe_.empty()) save_recipe(std::exchange(waiting_recipe_, {}));
}

// Not synced, since that could take far longer than the steps between two lines.
void RunFolder::append(const std::string& name, const std::string& bytes) const {
  lock_.within([&](const fs::path& folder) {
    const fs::path file = folder / name;
    std::ofstream stream(file, std::ios::app);
    require_written((stream << bytes).flush().good(), file);
  });
}

void RunFolder::save_recipe(std::string text) {
  if (!last_good_.empty() && is_users_recipe(read("recipe.toml"))) {
    note("{} may have been edited, and is left as it is", (path() / "recipe.toml").string());
  } else if (earlier_run_.empty()) {
    lock_.within([&](const fs::path& folder) { write_file(folder / "recipe.toml", text); });
  } else {
    waiting_recipe_ = std::move(text);
  }
}

StateDict RunFolder::save_best(const TensorFile& file) {
  save("best.safetensors", file);
  StateDict saved;
  lock_.within([&](const fs::path& folder) {
    saved = read_safetensors(open_file(folder / "best.safetensors")).tensors;
  });
  return saved;
}

void RunFolder::save_metrics(std::span<const EpochMetrics> metrics) {
  const std::string lines = metrics_lines(metrics.subspan(epochs_logged_));
  epochs_logged_ == 0 ? save("metrics.jsonl", lines) : append("metrics.jsonl", lines);
  epochs_logged_ = metrics.size();
  add_events(lines, "");
}

void RunFolder::append_step(const std::string& line) {
  if (!earlier_run_.empty()) save("steps.jsonl", "");
  add_events(line, "step/");
  append("steps.jsonl", line);
}

// TensorBoard reads on from where it was, and files in the order of their names. So each start of a
// run makes a new one, which tells the run from its beginning. An open TensorBoard would stop at an
// earlier one that is gone.
void RunFolder::add_events(const std::string& lines, const char* prefix) {
  if (!wants_events_) return;
  if (events_.empty()) {
    int64_t time = std::time(nullptr);
    lock_.within([&](const fs::path& folder) {
      for (const std::string& name : files_named(folder, kEventNames)) {
        time = std::max<int64_t>(time, std::strtoull(&name[kEventPrefix.size()], nullptr, 10) + 1);
      }
    });
    events_ = fmt::format("{}{}.ddp_mnist", kEventPrefix, time);
    save(events_, events_header() + events_of(step_lines(), "step/"));
  }
  append(events_, events_of(lines, prefix));
}

void RunFolder::rewind_steps(int64_t step) {
  const std::string lines = step_lines();
  if (lines.empty()) return;
  lock_.within([&](const fs::path& folder) {
    fs::resize_file(folder / "steps.jsonl", step_lines_until(lines, step).size());
  });
}

void RunFolder::save_checkpoint(int64_t step, const TensorFile& file) {
  // A resume will not write the lines so far again.
  lock_.within([](const fs::path& folder) {
    const Descriptor steps(open((folder / "steps.jsonl").c_str(), O_WRONLY | O_CLOEXEC));
    if (steps) fsync(steps.get());
  });

  const std::string name = fmt::format("checkpoint-{}.safetensors", step);
  save(name, file);
  if (name == last_good_) return;
  lock_.within([&](const fs::path& folder) {
    for (const std::string& other : files_named(folder, kCheckpointNames)) {
      if (other != name && other != last_good_) fs::remove(folder / other);
    }
  });
  last_good_ = name;
}

}  // namespace ddp
