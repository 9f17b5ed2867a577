#include "output/run_folder.h"

#include <fcntl.h>

#include <array>
#include <ctime>
#include <fstream>
#include <regex>
#include <utility>

#include "output/formats.h"
#include "output/tensorboard.h"
#include "util/error.h"

namespace ddp {
namespace {

// Creating the folder claims its name, so runs that start in the same second get one each.
fs::path claim_new_folder() {
  prepare_folder("runs", "--output-dir");
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  std::array<char, 32> name{};
  std::strftime(name.data(), name.size(), "runs/%Y%m%d-%H%M%S", localtime_r(&now, &local));
  fs::path path = name.data();
  for (int n = 2; !fs::create_directory(path); ++n) path = fmt::format("{}-{}", name.data(), n);
  return path;
}

fs::path prepared(fs::path path) {
  if (path.empty()) return claim_new_folder();
  prepare_folder(path, "--output-dir");
  return path;
}

std::vector<fs::path> files_named(const fs::path& folder, const std::string& pattern) {
  const std::regex names(pattern);
  std::vector<fs::path> files;
  for (const fs::path& file : fs::directory_iterator(folder)) {
    if (std::regex_match(file.filename().string(), names)) files.push_back(file);
  }
  return files;
}

// Not synced, since that could take far longer than the steps between two lines.
void append_to(const fs::path& path, const std::string& bytes) {
  if (!(std::ofstream(path, std::ios::app) << bytes).flush()) {
    throw failure("cannot write {}: {}. Check the disk's space, quota and permissions.",
                  path.string(), errno_text());
  }
}

constexpr const char* kEventNames = R"(events\.out\.tfevents\.\d+\.ddp_mnist)";
constexpr const char* kCheckpointNames = R"(checkpoint-\d+\.safetensors)";
constexpr const char* kResultNames =
    R"((metrics|steps)\.jsonl|(model|best|checkpoint-\d+)\.safetensors)";

}  // namespace

RunFolder::RunFolder(fs::path path, const Claimant& claimant)
    : path_(prepared(std::move(path))),
      lock_(path_, claimant),
      earlier_run_(files_named(path_, kResultNames)) {
  // What a killed run was writing.
  for (const fs::path& file :
       files_named(path_, fmt::format(R"(\.({}|{}|probe|recipe\.toml|report\.html)\.\w{{8}}\.tmp)",
                                      kResultNames, kEventNames))) {
    fs::remove(file);
  }
}

void RunFolder::adopt_run(const fs::path& checkpoint) {
  earlier_run_.clear();
  std::error_code absent;
  const fs::path own = path_ / checkpoint.filename();
  if (fs::equivalent(own, checkpoint, absent)) last_good_ = own;
}

void RunFolder::save(const std::string& name, std::string_view bytes) {
  write_file(path_ / name, bytes);
  if (!earlier_run_.empty()) {
    std::ranges::copy(files_named(path_, fmt::format(R"({}|report\.html)", kEventNames)),
                      std::back_inserter(earlier_run_));
  }
  for (const fs::path& file : std::exchange(earlier_run_, {})) {
    if (file.filename() != name) fs::remove(file);
  }
  if (!waiting_recipe_.empty()) save_recipe(std::exchange(waiting_recipe_, {}));
}

void RunFolder::save_recipe(std::string text) {
  if (earlier_run_.empty()) return write_file(path_ / "recipe.toml", text);
  waiting_recipe_ = std::move(text);
}

void RunFolder::save_metrics(const std::string& lines) {
  save("metrics.jsonl", lines);
  add_events(lines.substr(std::exchange(metrics_logged_, lines.size())), "");
}

std::string RunFolder::report() const {
  return fs::is_regular_file(path_ / "report.html") ? read_file(path_ / "report.html") : "";
}

void RunFolder::append_step(const std::string& line) {
  if (!earlier_run_.empty()) save("steps.jsonl", "");
  add_events(line, "step/");
  append_to(path_ / "steps.jsonl", line);
}

// TensorBoard reads on from where it was, and files in the order of their names. So each start of a
// run makes a new one, which tells the run from its beginning.
void RunFolder::add_events(const std::string& lines, const char* prefix) {
  if (!wants_events_) return;
  if (events_.empty()) {
    for (const fs::path& file : files_named(path_, kEventNames)) fs::remove(file);
    const fs::path steps = path_ / "steps.jsonl";
    events_ = path_ / fmt::format("events.out.tfevents.{}.ddp_mnist", std::time(nullptr));
    write_file(events_,
               events_header() + events_of(fs::exists(steps) ? read_file(steps) : "", "step/"));
  }
  append_to(events_, events_of(lines, prefix));
}

void RunFolder::rewind_steps(int64_t step) {
  const fs::path path = path_ / "steps.jsonl";
  if (!earlier_run_.empty() || !fs::exists(path)) return;
  fs::resize_file(path, step_lines_until(read_file(path), step).size());
}

void RunFolder::save_checkpoint(int64_t step, const TensorFile& file) {
  // A resume will not write the lines so far again.
  const Descriptor steps(open((path_ / "steps.jsonl").c_str(), O_WRONLY | O_CLOEXEC));
  if (steps) fsync(steps.get());

  const fs::path path = path_ / fmt::format("checkpoint-{}.safetensors", step);
  save(path.filename(), encode_safetensors(file));
  if (path == last_good_) return;
  for (const fs::path& other : checkpoints()) {
    if (other != path && other != last_good_) fs::remove(other);
  }
  last_good_ = path;
}

std::vector<fs::path> RunFolder::checkpoints() const {
  std::vector<fs::path> paths = files_named(path_, kCheckpointNames);
  // Of two numbers, the longer is the larger.
  std::ranges::sort(paths, std::greater(),
                    [](const fs::path& path) { return std::pair(path.native().size(), path); });
  return paths;
}

}  // namespace ddp
