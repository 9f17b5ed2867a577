#pragma once

#include <deque>
#include <optional>

#include "output/safetensors.h"
#include "util/files.h"

namespace ddp {

// The files of one run. Only rank 0 has one.
class RunFolder {
 public:
  // An empty path means a new folder under runs/. With `overwrite`, an earlier run's files stay
  // until this run has something to put in their place.
  RunFolder(fs::path path, bool overwrite);

  const fs::path& path() const { return path_; }

  void save_metrics(std::string_view lines) { save("metrics.jsonl", lines); }
  void save_model(const TensorFile& file) { save("model.safetensors", encode_safetensors(file)); }
  void save_best(const TensorFile& file) { save("best.safetensors", encode_safetensors(file)); }

  // The recipe alone does not replace an earlier run: it waits for the first other file.
  void save_recipe(std::string text);

  // Adds a line to steps.jsonl.
  void append_step(std::string_view line);

  // Keeps the newest two.
  void save_checkpoint(int64_t step, const TensorFile& file);
  std::optional<fs::path> newest_checkpoint() const;

 private:
  void save(const std::string& name, std::string_view bytes);

  fs::path path_;
  std::vector<fs::path> earlier_run_;
  std::string waiting_recipe_;
  std::deque<fs::path> checkpoints_;
};

}  // namespace ddp
