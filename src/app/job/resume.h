// Where a run writes, and from which checkpoint it goes on.
#pragma once

#include "app/job/job_identity.h"
#include "app/output/formats.h"
#include "app/output/output_folder.h"
#include "engine/train/trainer.h"

namespace ddp {

// As a run records it: a path is made absolute.
std::string absolute_model_name(const std::string& name);

// All ranks make one, and call it together.
class RunStart {
 public:
  // Rank 0 looks for a checkpoint, if the flags or a restart ask for one, and sends its record
  // to the others. `options` then takes from it what no flag gave.
  RunStart(World& world, Options& options);

  bool resumes() const { return checkpoint_.has_value(); }

  // Whether the run had taken so many steps already.
  bool has_done(int64_t steps) const {
    return checkpoint_ && checkpoint_->progress.state.step >= steps;
  }

  // The checkpoint's, or a new one. `data` is a fingerprint. Refuses other data than the
  // checkpoint's, unless it may be the same files, which an earlier release read otherwise.
  RunRecord record(const Options& options, const std::string& data, const std::string& listing = "",
                   bool was_read_otherwise = false) const;

  // Of the checkpoint.
  const std::string& data_fingerprint() const { return checkpoint_->record.data; }

  // Puts the trainer where the checkpoint stands.
  void restore(Trainer& trainer, const RunRecord& record);

  // On rank 0 alone. A new run makes it only now, so that bad input leaves nothing behind. A
  // trial makes none, and then gets null. Refuses a folder with files that are in the run's way.
  OutputFolder* folder(const Options& options);

 private:
  // Each leaves the checkpoint, if there is one, and returns its metadata.
  Metadata find(const Options& options);
  Metadata open_named(const std::string& name);
  Metadata open(const fs::path& path);
  Metadata open_newest(const fs::path& folder);  // that is valid

  void bring_into_folder(bool may_overwrite);
  bool is_this_jobs(const fs::path& folder) const;
  bool folder_has_the_run_of(const SavedRun& named) const;

  World& world_;
  JobIdentity identity_;
  std::optional<OutputFolder> folder_;
  fs::path path_;  // of the checkpoint, on rank 0
  std::optional<SavedRun> checkpoint_;
};

}  // namespace ddp
