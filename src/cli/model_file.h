// From a file of weights to a model that fits the data.
#pragma once

#include "data/dataset.h"
#include "dist/world.h"
#include "nn/model.h"
#include "output/formats.h"

namespace ddp {

// Rank 0 reads the file, and sends it to the others.
SavedModel load_model_file(World& world, const std::string& path);

// Copies the file's weights into the model, which must have their shapes.
void load_weights(Model& model, Tensors weights, const std::string& path);

// A file from PyTorch says nothing of its input, so it is taken to be the data set's.
void complete_description(ModelDescription& description, const Tensors& weights);

// Numbers the test set's classes as the model does, where their names tell how.
void renumber_classes(Splits& data, const ModelDescription& description);

// Takes from the data what the flags left open, and checks the rest against it.
ModelSpec fit_to_data(ModelDescription& description, const Recipe& recipe, const Splits& data);

}  // namespace ddp
