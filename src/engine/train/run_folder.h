#pragma once

#include <mutex>

#include "engine/train/checkpoint.h"
#include "engine/train/folder_lock.h"

namespace ddp {

// The names of the files that a run writes, as a regular expression.
constexpr const char* kResultNames =
    R"((metrics|steps)\.jsonl|(model|best|stopped|(checkpoint|batch)-\d+)\.safetensors)";

// The names that match a regular expression. Of those that differ in a number, the highest is
// first.
std::vector<std::string> files_named(const fs::path& folder, const std::string& pattern);

// The newest first.
std::vector<fs::path> checkpoints_in(const fs::path& folder);

// A checkpoint that a later version wrote. To pass over it as damaged would lose its work.
struct NewerCheckpoint : Error {
  explicit NewerCheckpoint(const Error& error) : Error(error) {}
};

// Calls `open` on the folder's checkpoints until it takes one, and warns of those that it refuses.
void open_newest_checkpoint(const fs::path& folder,
                            const std::function<void(const fs::path&)>& open);

// How a file of tensors is written.
struct TensorWriting {
  std::shared_ptr<void> staging{};  // optional: see StagedWriter

  // Called once the file is written, and before it gets its name. It may throw.
  std::function<void()> before_keeping = [] {};
};

// The files of one run. Only rank 0 has one. A program with files of its own derives from it.
// Unless it holds an earlier run, a second thread may save tensors while the first adds to the
// logs.
class RunFolder {
 public:
  // An empty path means a new folder under runs/. An earlier run's files stay until this run has
  // something to put in their place. `setting` is what chose the path, for an error.
  RunFolder(fs::path path, const LockOwner& owner,
            std::string_view setting = "this program's flags");
  virtual ~RunFolder() = default;

  fs::path path() const { return lock_.path(); }
  bool holds_earlier_run() const { return !earlier_run_.empty(); }

  // False for what a start left before its first checkpoint, which is worth nothing.
  bool holds_trained_model() const;

  // The earlier run is this one, which goes on from that checkpoint.
  void adopt_run(const fs::path& checkpoint);

  // Each writes the file whole or not at all.
  void save(const std::string& name, std::string_view bytes);
  void save(const std::string& name, const TensorFile& file, const TensorWriting& how = {});

  SavedTensors save_best(const TensorFile& file, const TensorWriting& how = {});

  // Keeps the last good one too, and no other.
  SavedTensors save_checkpoint(int64_t step, const TensorFile& file, const TensorWriting& how = {});

  // The one last saved or resumed from; empty if there is none.
  fs::path last_good_checkpoint() const;

  // The first call replaces metrics.jsonl, and later ones add the epochs that are new.
  void save_metrics(std::span<const EpochMetrics> metrics);

  // Adds a line to steps.jsonl.
  void append_step(const std::string& line);

  // Drops its lines after that step, which a resumed run will write again.
  void rewind_steps(int64_t step);

  // This run's lines in it.
  std::string step_lines() const { return earlier_run_.empty() ? read("steps.jsonl") : ""; }

 protected:
  enum class Log { epochs, steps };

  // Called once metrics.jsonl has got those lines, or before steps.jsonl gets them.
  virtual void on_logging(const std::string& /*lines*/, Log /*log*/) {}

  // Called once the files of those names have made way for this run's first file, `saved`.
  virtual void on_replacing_run(const std::vector<std::string>& /*names*/,
                                const std::string& /*saved*/) {}

  std::string read(const std::string& name) const;  // empty if there is none
  void append(const std::string& name, const std::string& bytes) const;

  // Removes what a crash left of writing files whose names match that regular expression.
  void remove_half_written(const std::string& pattern) const;

  FolderLock lock_;

 private:
  SavedTensors open_saved(const std::string& name) const;
  void replace_earlier_run(const std::string& saved);

  // Files are kept by their names within the folder.
  std::vector<std::string> earlier_run_;
  std::string last_good_;
  mutable std::mutex last_good_mutex_;
  size_t epochs_logged_ = 0;
};

}  // namespace ddp
