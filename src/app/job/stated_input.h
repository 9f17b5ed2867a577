// Preprocessing belongs to a model. What its file does not state is asked for, and never assumed.
#pragma once

#include "app/output/formats.h"

namespace ddp {

// Those of --image-size, --mean and --std that neither the file nor the flags of `options` give.
Texts unstated_input(const SavedModel& saved, const Options& options);

// For a model that is used as it is. linear, mlp, cnn and the models of a --dataset are trained
// with this program's defaults so often that they may take those, which rank 0 says.
void require_stated_input(const SavedModel& saved, const Options& options,
                          const ModelDescription& model, const std::string& path, bool is_root);

// For --init, on rank 0.
void tell_input_taken(const Texts& unstated, const ModelDescription& model,
                      const std::string& path);

}  // namespace ddp
