#pragma once

#include "app/output/folder_lock.h"
#include "app/output/formats.h"
#include "engine/core/files.h"

namespace ddp {

// The newest first.
std::vector<fs::path> checkpoints_in(const fs::path& folder);

// Whether a run writes a file of that name.
bool is_runs_file(const std::string& name);

// The files of one run. Only rank 0 has one.
class RunFolder {
 public:
  // An empty path means a new folder under runs/. An earlier run's files stay until this run has
  // something to put in their place.
  RunFolder(fs::path path, const Claimant& claimant);

  fs::path path() const { return lock_.path(); }
  bool holds_earlier_run() const { return !earlier_run_.empty(); }

  // Those that no run wrote, and that this run would replace or hide.
  std::vector<std::string> foreign_files() const;

  // The earlier run is this one, which goes on from that checkpoint.
  void adopt_run(const fs::path& checkpoint);

  // Metrics and steps then go to an event file too.
  void use_tensorboard() { wants_events_ = true; }

  // The first call replaces metrics.jsonl, and later ones add the epochs that are new.
  void save_metrics(std::span<const EpochMetrics> metrics);
  void save_report(std::string_view page) { save("report.html", page); }
  void save_text(const std::string& name, std::string_view text) { save(name, text); }
  void save_model(const TensorFile& file) { save("model.safetensors", file); }
  void save_batch(int64_t step, const TensorFile& file) {
    save("batch-" + std::to_string(step) + ".safetensors", file);
  }

  // Returns the tensors as that file has them, also once it is replaced.
  StateDict save_best(const TensorFile& file);

  // Empty if there is none.
  std::string report() const { return read("report.html"); }
  std::string step_lines() const { return earlier_run_.empty() ? read("steps.jsonl") : ""; }

  // The recipe alone does not replace an earlier run: it waits for the first other file.
  // A resume leaves one that the user has edited.
  void save_recipe(std::string text);

  // Adds a line to steps.jsonl.
  void append_step(const std::string& line);

  // Drops its lines after that step, which a resumed run will write again.
  void rewind_steps(int64_t step);

  // Keeps the last good one too, and no other.
  void save_checkpoint(int64_t step, const TensorFile& file);

  // Called once a file of tensors is written, and before it gets its name. It may throw.
  std::function<void()> before_keeping = [] {};

  // The one last saved or resumed from; empty if there is none.
  fs::path last_good_checkpoint() const { return last_good_.empty() ? "" : path() / last_good_; }

 private:
  std::string read(const std::string& name) const;
  void save(const std::string& name, std::string_view bytes);
  void save(const std::string& name, const TensorFile& file);
  void replace_earlier_run(const std::string& saved);
  void append(const std::string& name, const std::string& bytes) const;
  void add_events(const std::string& lines, const char* prefix);

  // Files are kept by their names within the folder.
  FolderLock lock_;
  std::vector<std::string> earlier_run_;
  std::string waiting_recipe_;
  std::string last_good_;
  bool wants_events_ = false;
  std::string events_;  // once it is made
  size_t epochs_logged_ = 0;
};

}  // namespace ddp
