// Keeps a saved model's training samples out of the test set.
#pragma once

#include "app/data/dataset.h"
#include "app/output/formats.h"

namespace ddp {

// Whether the model in `path` is surely of other data, so that its hold-out says nothing of this.
bool is_of_other_data(const SavedModel& saved, const std::string& path, const Splits& data);

// Refuses to hold out samples on which the model was trained. Warns where that cannot be told, and
// of such samples in a test set that the user has made.
void require_unseen_test_set(const ModelDescription& model, const std::string& path,
                             const Splits& data, const Settings& settings);

// `trained_on` has a line of digests for this run, and one for each model before it, up to three. A
// resume writes its line anew, since a file may have been repaired.
void remember_training_set(std::string& trained_on, const Splits& data, bool resumes);

}  // namespace ddp
