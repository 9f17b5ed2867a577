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

  void save_metrics(std::string_view lines) { save("metrics.jsonl", lines); }
  void save_model(const TensorFile& file) { save("model.safetensors", encode_safetensors(file)); }
  void save_best(const TensorFile& file) { save("best.safetensors", encode_safetensors(file)); }

  // The recipe alone does not replace an earlier run: it waits for the first other file.
  void save_recipe(std::string text);

  // Adds a line to steps.jsonl.
  void append_step(std::string_view line);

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

  fs::path path_;
  FolderLock lock_;
  std::vector<fs::path> earlier_run_;
  std::string waiting_recipe_;
  fs::path last_good_;
};

}  // namespace ddp
