#include "output/run_folder.h"

#include <array>
#include <ctime>
#include <fstream>
#include <regex>
#include <utility>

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

}  // namespace

RunFolder::RunFolder(fs::path path, bool overwrite)
    : path_(path.empty() ? claim_new_folder() : std::move(path)) {
  prepare_folder(path_, "--output-dir");
  const std::regex of_a_run(R"((metrics|steps)\.jsonl|(model|best|checkpoint-\d+)\.safetensors)");
  for (const fs::path& file : fs::directory_iterator(path_)) {
    if (std::regex_match(file.filename().string(), of_a_run)) earlier_run_.push_back(file);
  }
  if (!earlier_run_.empty() && !overwrite) {
    throw bad_input("{} already holds a run. Choose another --output-dir, or add --overwrite.",
                    path_.string());
  }
}

void RunFolder::save(const std::string& name, std::string_view bytes) {
  write_file(path_ / name, bytes);
  for (const fs::path& file : std::exchange(earlier_run_, {})) {
    if (file.filename() != name) fs::remove(file);
  }
  if (!waiting_recipe_.empty()) save_recipe(std::exchange(waiting_recipe_, {}));
}

void RunFolder::save_recipe(std::string text) {
  if (earlier_run_.empty()) return write_file(path_ / "recipe.toml", text);
  waiting_recipe_ = std::move(text);
}

// Not synced, since that could take far longer than the steps between two lines.
void RunFolder::append_step(std::string_view line) {
  if (!earlier_run_.empty()) return save("steps.jsonl", line);
  const fs::path path = path_ / "steps.jsonl";
  if (!(std::ofstream(path, std::ios::app) << line).flush()) {
    throw failure("cannot write {}: {}. Check the disk's space, quota and permissions.",
                  path.string(), errno_text());
  }
}

void RunFolder::save_checkpoint(int64_t step, const TensorFile& file) {
  const std::string name = fmt::format("checkpoint-{}.safetensors", step);
  save(name, encode_safetensors(file));
  checkpoints_.push_back(path_ / name);
  if (checkpoints_.size() > 2) {
    fs::remove(checkpoints_.front());
    checkpoints_.pop_front();
  }
}

std::optional<fs::path> RunFolder::newest_checkpoint() const {
  if (checkpoints_.empty()) return std::nullopt;
  return checkpoints_.back();
}

}  // namespace ddp
