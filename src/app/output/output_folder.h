#pragma once

#include "engine/train/run_folder.h"

namespace ddp {

// The weights of a run on text that has been stopped, for transformers.
constexpr const char* kStoppedModel = "stopped.safetensors";

// Marks the config.json that a run on images writes.
constexpr const char* kWriterKey = "written_by_ddp_mnist";

// Whether a run writes a file of that name.
bool is_runs_file(const std::string& name);

// A run's folder, with this program's files too: recipe.toml, report.html and TensorBoard's events.
class OutputFolder final : public RunFolder {
 public:
  OutputFolder(fs::path path, const LockOwner& owner);

  // Those that no run wrote, and that this run would replace or hide.
  std::vector<std::string> foreign_files() const;

  // Whether it has a config.json that is no earlier run's, and so will stay.
  bool has_foreign_config() const;

  // Metrics and steps then go to an event file too.
  void use_tensorboard() { wants_events_ = true; }

  std::string report() const { return read("report.html"); }  // empty if there is none
  void save_report(std::string_view page) { save("report.html", page); }

  // The recipe alone does not replace an earlier run: it waits for the first other file.
  // A resume leaves one that the user has edited.
  void save_recipe(std::string text);

 private:
  void on_logging(const std::string& lines, Log log) override;
  void on_replacing_run(const std::vector<std::string>& names, const std::string& saved) override;
  bool has_config_of_run(const std::vector<std::string>& its_files) const;
  bool resumes() const { return !last_good_checkpoint().empty(); }

  std::string waiting_recipe_;
  bool wants_events_ = false;
  std::string events_;  // the event file's name, once it is made
};

}  // namespace ddp
