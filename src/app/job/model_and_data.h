// A saved model decides how the data is read. All ranks make these calls together.
#pragma once

#include "app/data/dataset.h"
#include "app/output/formats.h"
#include "engine/dist/world.h"

namespace ddp {

// Gives `options` the file's description, and the file the names of that model.
SavedModel open_model(World& world, Options& options, const std::string& path);

// Reads the images with the channels that the weights want, if there are any, and holds none out
// that they were trained on. `path` is empty where there is no such model.
Splits load_data_for(World& world, Options& settings, const SavedModel& saved,
                     const std::string& path, bool resumes = false);

}  // namespace ddp
