// A saved model decides how the data is read. All ranks make these calls together.
#pragma once

#include "data/dataset.h"
#include "dist/world.h"
#include "output/formats.h"

namespace ddp {

// Gives `options` the file's description, and the file the names of that model.
SavedModel open_model(World& world, Options& options, const std::string& path);

// Reads the images with the channels that the weights want, if there are any.
Splits load_data_for(World& world, Options options, const SavedModel& saved,
                     const std::string& path);

}  // namespace ddp
