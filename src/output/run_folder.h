#pragma once

#include "output/folder_lock.h"
#include "output/safetensors.h"
#include "util/files.h"

namespace ddp {

// The files of one run. Only rank 0 has one.
class RunFolder {
 public:
  // An empty path means a new folder under runs/. An earlier run's files stay until this run has
  // something to put in their place.
  RunFolder(fs::path path, const Claimant& claimant);

  const fs::path& path() const { return path_; }
  bool holds_earlier_run() const { return !earlier_run_.empty(); }

  // The earlier run is this one, which goes on from that checkpoint.
  void adopt_run(const fs::path& checkpoint);

  // Metrics and steps then go to an event file too.
  void use_tensorboard() { wants_events_ = true; }

  void save_metrics(const std::string& lines);
  void save_report(std::string_view page) { save("report.html", page); }
  std::string report() const;  // empty if there is none
  void save_model(const TensorFile& file) { save("model.safetensors", encode_safetensors(file)); }
  void save_best(const TensorFile& file) { save("best.safetensors", encode_safetensors(file)); }

  // The recipe alone does not replace an earlier run: it waits for the first other file.
  void save_recipe(std::string text);

  // Adds a line to steps.jsonl.
  void append_step(const std::string& line);

  // Drops its lines after that step, which a resumed run will write again.
  void rewind_steps(int64_t step);

  // Keeps the last good one too, and no other.
  void save_checkpoint(int64_t step, const TensorFile& file);

  // The one last saved or resumed from; empty if there is none.
  const fs::path& last_good_checkpoint() const { return last_good_; }

  // The newest first.
  std::vector<fs::path> checkpoints() const;

 private:
  void save(const std::string& name, std::string_view bytes);
  void add_events(const std::string& lines, const char* prefix);

  fs::path path_;
  FolderLock lock_;
  std::vector<fs::path> earlier_run_;
  std::string waiting_recipe_;
  fs::path last_good_;
  bool wants_events_ = false;
  fs::path events_;            // once it is made
  size_t metrics_logged_ = 0;  // bytes of metrics.jsonl that it has
};

}  // namespace ddp
