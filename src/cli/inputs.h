// From flags and files to what a command works on. All ranks call these, and fail together.
#pragma once

#include "cli/options.h"
#include "data/source.h"
#include "dist/world.h"
#include "nn/model.h"
#include "output/formats.h"

namespace ddp {

DataSource data_source(const Options& options);

// Downloads the data set if need be, once for each folder that lacks it, and reads it.
Splits load_data(World& world, const Options& options);

// Tells data sets apart.
std::string fingerprint(const Splits& data);

// Rank 0 reads the file, and sends it to the others.
SavedModel load_model_file(World& world, const std::string& path);

// Copies the file's weights into the model, which must have their shapes.
void load_weights(Model& model, Tensors weights, const std::string& path);

// Numbers the test set's classes as the model does, where their names tell how.
void renumber_classes(Splits& data, const ModelDescription& description);

// Takes from the data what the flags left open, and checks the rest against it.
ModelSpec fit_to_data(ModelDescription& description, const Recipe& recipe, const Splits& data);

// Ranks that differed would sum gradients of different models, or wait for each other for ever.
void require_same_on_all_ranks(World& world, const std::string& lines);

}  // namespace ddp
