#include "app/output/output_folder.h"

#include <ctime>
#include <regex>

#include "app/output/report.h"
#include "app/output/tensorboard.h"
#include "app/settings/toml.h"
#include "engine/core/log.h"

namespace ddp {
namespace {

constexpr std::string_view kEventPrefix = "events.out.tfevents.";
constexpr const char* kEventNames = R"(events\.out\.tfevents\.\d+\.ddp_mnist)";
constexpr const char* kOwnNames = R"(recipe\.toml|report\.html)";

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

bool is_runs_file(const std::string& name) {
  return std::regex_match(name, std::regex(fmt::format("{}|{}", kResultNames, kOwnNames)));
}

OutputFolder::OutputFolder(fs::path path, const LockOwner& owner)
    : RunFolder(std::move(path), owner, "--output-dir") {
  remove_half_written(fmt::format("{}|{}", kOwnNames, kEventNames));
}

std::vector<std::string> OutputFolder::foreign_files() const {
  const std::string recipe = read("recipe.toml");
  const bool has_run = is_unedited_recipe(recipe) || !checkpoints_in(path()).empty();
  std::vector<std::string> names = files_named(path(), kResultNames);
  std::erase_if(names, [&](const std::string& name) {
    return has_run && (name.starts_with("batch") || !is_another_programs_model(path() / name));
  });
  if (!resumes() && is_users_recipe(recipe)) names.emplace_back("recipe.toml");
  if (const std::string page = report(); !page.empty() && !is_a_report(page))
    names.emplace_back("report.html");
  if (!resumes() && fs::exists(path() / "config.json"))
    std::ranges::copy(files_named(path(), kOtherWeights), std::back_inserter(names));
  return names;
}

bool OutputFolder::has_config_of_run(const std::vector<std::string>& its_files) const {
  const std::string config = read("config.json");
  const auto has = [&](const char* name) { return std::ranges::count(its_files, name) > 0; };
  return config.find(kWriterKey) != std::string::npos ||
         ((has("model.safetensors") || has(kStoppedModel)) &&
          config.find("BertForPreTraining") != std::string::npos);
}

bool OutputFolder::has_foreign_config() const {
  return fs::exists(path() / "config.json") &&
         !has_config_of_run(files_named(path(), kResultNames));
}

void OutputFolder::on_replacing_run(const std::vector<std::string>& names,
                                    const std::string& saved) {
  lock_.within([&](const fs::path& folder) {
    for (const std::string& name :
         files_named(folder, fmt::format(R"({}|report\.html)", kEventNames))) {
      if (name != saved) fs::remove(folder / name);
    }
    // It would pass this run's model off as the earlier one's.
    if (has_config_of_run(names)) fs::remove(folder / "config.json");
  });
  if (!waiting_recipe_.empty()) save_recipe(waiting_recipe_);
}

void OutputFolder::save_recipe(std::string text) {
  if (resumes() && is_users_recipe(read("recipe.toml"))) {
    note("{} may have been edited, and is left as it is", (path() / "recipe.toml").string());
  } else if (holds_earlier_run()) {
    waiting_recipe_ = std::move(text);
  } else {
    save("recipe.toml", text);
  }
}

// TensorBoard reads on from where it was, and reads files in the order of their names. So each
// start of a run makes a new one, which tells the run from its beginning. The earlier ones stay,
// since an open TensorBoard would stop at one that is gone.
void OutputFolder::on_logging(const std::string& lines, Log log) {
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
  append(events_, events_of(lines, log == Log::steps ? "step/" : ""));
}

}  // namespace ddp
