#include "engine/train/run_folder.h"

#include <fcntl.h>

#include <array>
#include <ctime>
#include <fstream>
#include <regex>
#include <utility>

#include "engine/core/error.h"
#include "engine/core/log.h"

namespace ddp {
namespace {

// Creating a new folder claims its name, so runs that start in the same second get one each.
fs::path prepared(fs::path path, std::string_view setting) {
  prepare_folder(path.empty() ? "runs" : path, setting);
  if (!path.empty()) return path;
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  std::array<char, 32> name{};
  std::strftime(name.data(), name.size(), "runs/%Y%m%d-%H%M%S", localtime_r(&now, &local));
  path = name.data();
  for (int n = 2; !fs::create_directory(path); ++n) path = fmt::format("{}-{}", name.data(), n);
  return path;
}

constexpr const char* kCheckpointNames = R"(checkpoint-\d+\.safetensors)";

}  // namespace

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

std::vector<fs::path> checkpoints_in(const fs::path& folder) {
  std::vector<fs::path> paths;
  for (const std::string& name : files_named(folder, kCheckpointNames))
    paths.push_back(folder / name);
  return paths;
}

void open_newest_checkpoint(const fs::path& folder,
                            const std::function<void(const fs::path&)>& open) {
  for (const fs::path& path : checkpoints_in(folder)) {
    try {
      return open(path);
    } catch (const NewerCheckpoint&) {
      throw;
    } catch (const Error& error) {
      note("warning: {}", error.what());
    }
  }
  throw bad_input("no checkpoint in {} is valid.", folder.string()).with(advice::kNameValidCopy);
}

RunFolder::RunFolder(fs::path path, const LockOwner& owner, std::string_view setting)
    : lock_(prepared(std::move(path), setting), owner) {
  lock_.within([&](const fs::path& folder) { earlier_run_ = files_named(folder, kResultNames); });
  remove_half_written(fmt::format("{}|probe", kResultNames));
}

void RunFolder::remove_half_written(const std::string& pattern) const {
  lock_.within([&](const fs::path& folder) {
    for (const std::string& name :
         files_named(folder, fmt::format(R"(\.({})\.\w{{8}}\.tmp)", pattern)))
      fs::remove(folder / name);
  });
}

bool RunFolder::holds_trained_model() const {
  return !checkpoints_in(path()).empty() || fs::exists(path() / "model.safetensors") ||
         fs::exists(path() / "best.safetensors");
}

void RunFolder::adopt_run(const fs::path& checkpoint) {
  earlier_run_.clear();
  if (are_one_file(path() / checkpoint.filename(), checkpoint)) last_good_ = checkpoint.filename();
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

void RunFolder::save(const std::string& name, const TensorFile& file, const TensorWriting& how) {
  const auto fill = [&](const WriteAt& write) {
    write_safetensors(file, write, how.staging);
    how.before_keeping();
  };
  int64_t least_size = 0;
  for (const auto& entry : file.tensors) least_size += entry.second.size() * sizeof(float);
  lock_.within(
      [&](const fs::path& folder) { write_file_in_pieces(folder / name, fill, least_size); });
  replace_earlier_run(name);
}

void RunFolder::replace_earlier_run(const std::string& saved) {
  if (earlier_run_.empty()) return;
  const std::vector<std::string> names = std::exchange(earlier_run_, {});
  lock_.within([&](const fs::path& folder) {
    for (const std::string& name : names) {
      if (name != saved) fs::remove(folder / name);
    }
  });
  on_replacing_run(names, saved);
}

// Not synced, since that could take far longer than the steps between two lines.
void RunFolder::append(const std::string& name, const std::string& bytes) const {
  lock_.within([&](const fs::path& folder) {
    const fs::path file = folder / name;
    std::ofstream stream(file, std::ios::app);
    require_written((stream << bytes).flush().good(), file);
  });
}

SavedTensors RunFolder::open_saved(const std::string& name) const {
  SavedTensors saved;
  lock_.within([&](const fs::path& folder) { saved = SavedTensors(open_file(folder / name)); });
  return saved;
}

SavedTensors RunFolder::save_best(const TensorFile& file, const TensorWriting& how) {
  save("best.safetensors", file, how);
  return open_saved("best.safetensors");
}

void RunFolder::save_metrics(std::span<const EpochMetrics> metrics) {
  const std::string lines = metrics_lines(metrics.subspan(epochs_logged_));
  if (epochs_logged_ == 0) {
    save("metrics.jsonl", lines);
  } else {
    append("metrics.jsonl", lines);
  }
  epochs_logged_ = metrics.size();
  on_logging(lines, Log::epochs);
}

void RunFolder::append_step(const std::string& line) {
  if (!earlier_run_.empty()) save("steps.jsonl", "");
  on_logging(line, Log::steps);
  append("steps.jsonl", line);
}

void RunFolder::rewind_steps(int64_t step) {
  const std::string lines = step_lines();
  if (lines.empty()) return;
  lock_.within([&](const fs::path& folder) {
    fs::resize_file(folder / "steps.jsonl", step_lines_until(lines, step).size());
  });
}

SavedTensors RunFolder::save_checkpoint(int64_t step, const TensorFile& file,
                                        const TensorWriting& how) {
  // A resume will not write the lines so far again.
  lock_.within([](const fs::path& folder) {
    const Descriptor steps(open((folder / "steps.jsonl").c_str(), O_WRONLY | O_CLOEXEC));
    if (steps) fsync(steps.get());
  });

  const std::string name = fmt::format("checkpoint-{}.safetensors", step);
  save(name, file, how);
  std::unique_lock lock(last_good_mutex_);
  const std::string previous = std::exchange(last_good_, name);
  lock.unlock();
  lock_.within([&](const fs::path& folder) {
    for (const std::string& other : files_named(folder, kCheckpointNames)) {
      if (name != previous && other != name && other != previous) fs::remove(folder / other);
    }
  });
  return open_saved(name);
}

fs::path RunFolder::last_good_checkpoint() const {
  const std::lock_guard lock(last_good_mutex_);
  return last_good_.empty() ? "" : path() / last_good_;
}

}  // namespace ddp
