// Keeps a saved model's training samples out of the test set, and applies --val-split.
#pragma once

#include "data/dataset.h"
#include "data/sampler.h"
#include "output/formats.h"

namespace ddp {

// Whether the model in `path` is surely of other data, so that its hold-out says nothing of this.
bool is_of_other_data(const ModelDescription& model, const std::string& path, const Splits& data);

// For data whose test set is held out. Refuses one that has samples on which the model trained, and
// warns where that cannot be told.
void require_unseen_test_set(const ModelDescription& model, const std::string& path,
                             const Splits& data, const Options& options);

// Of the training set. Refuses a --val-split that would leave a part empty.
Partition split_for_validation(const Splits& data, const Recipe& recipe);

}  // namespace ddp
