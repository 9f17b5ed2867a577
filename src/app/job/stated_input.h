// Preprocessing belongs to a model. What its file does not state is asked for, and never assumed.
#pragma once

#include "app/output/formats.h"

namespace ddp {

// Those of --image-size, --mean and --std that neither the file nor the flags of `settings` give.
std::vector<Flag> unstated_input(const SavedModel& saved, const Settings& settings);

// For a model that is used as it is. linear, mlp, cnn and the models of a --dataset are trained
// with this program's defaults so often that they may take those, which rank 0 says.
void require_stated_input(const SavedModel& saved, const Settings& settings,
                          const ModelDescription& model, const std::string& path, bool is_root);

// For --init, on rank 0.
void tell_input_taken(const std::vector<Flag>& unstated, const ModelDescription& model,
                      const std::string& path);

}  // namespace ddp
