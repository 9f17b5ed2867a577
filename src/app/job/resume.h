// Where a run writes, and from which checkpoint it goes on.
#pragma once

#include "app/data/dataset.h"
#include "app/job/job_identity.h"
#include "app/output/formats.h"
#include "app/output/output_folder.h"
#include "engine/train/trainer.h"

namespace ddp {

// As a run records it: a path is made absolute.
std::string absolute_model_name(const std::string& name);

// Gives the settings a checkpoint's, and refuses flags that would change what is learnt.
void inherit_settings(Settings& settings, const RunRecord& saved);

// All ranks make one, and call it together.
class RunStart {
 public:
  // Rank 0 looks for a checkpoint, if the flags or a restart ask for one, and sends its record
  // to the others.
  RunStart(World& world, const Settings& settings);

  bool resumes() const { return checkpoint_.has_value(); }

  // Whether the run had taken so many steps already.
  bool has_done(int64_t steps) const {
    return checkpoint_ && checkpoint_->progress.state.step >= steps;
  }

  const RunRecord& saved_record() const { return checkpoint_->record; }

  // Refuses data with another fingerprint than the checkpoint's, unless it may be the same images,
  // read in another way.
  void require_same_data(const std::string& fingerprint, const fs::path& data_dir,
                         const Splits& images = {}) const;

  // The checkpoint's record or a new one, with these settings. The caller adds the data.
  RunRecord record(const Settings& settings) const;

  // Puts the trainer where the checkpoint stands.
  void restore(Trainer& trainer, const RunRecord& record);

  // On rank 0 alone. A new run makes it only now, so that bad input leaves nothing behind. A
  // trial makes none, and then gets null. Refuses a folder with files that are in the run's way.
  OutputFolder* folder(const Settings& settings);

 private:
  // These set checkpoint_, its path and its metadata, if they find one.
  void find(const Settings& settings);
  void open(const fs::path& path);
  void open_newest(const fs::path& folder);  // that is valid

  bool is_this_jobs(const fs::path& folder) const;
  bool folder_has_the_run_of(const SavedRun& named) const;

  World& world_;
  JobIdentity identity_;
  std::optional<OutputFolder> folder_;
  fs::path path_;  // of the checkpoint, on rank 0
  Metadata metadata_;
  std::optional<SavedRun> checkpoint_;
};

}  // namespace ddp
