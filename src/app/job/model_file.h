// From a file of weights to a model that fits the data.
#pragma once

#include "app/data/dataset.h"
#include "app/output/formats.h"
#include "engine/dist/world.h"
#include "engine/nn/model.h"

namespace ddp {

// Gives the settings the file's description, and the file's tensors the names of that model. All
// ranks call it together, but only rank 0 can read the tensors' values.
SavedModel open_model(World& world, Settings& settings, const std::string& path);

// Takes off the prefix that DDP, torch.compile or a user's own module put before the model's names.
// An error's message continues "cannot load FILE: ".
void unwrap_names(StateDict& weights, const ModelDescription& description);

// Whether they are the backbone of this model for images, without its last layer.
bool lacks_head(const StateDict& weights, const ModelDescription& description);

// The channels, 1 or 3, that the weights want of images with so many pixels; 0 if they do not tell.
int channels_of(const StateDict& weights, const ModelDescription& description, int area);

// A file from PyTorch says nothing of its input, so it is taken to be the data set's.
void complete_description(ModelDescription& description, const StateDict& weights);

// Copies the file's weights into the model, which must have their shapes, but for its positions.
void load_weights(Model& model, SavedModel saved, const ModelDescription& description,
                  const std::string& path, const char* model_flag = "--model");

// Takes from the data what the flags left open, and checks the rest against it.
void fit_to_data(ModelDescription& description, const Splits& data);

// Preprocessing belongs to a model, so what its file does not state is asked for. But linear, mlp,
// cnn and the models of a --dataset are trained with this program's defaults so often that they may
// take those, which rank 0 says.
void require_stated_input(const SavedModel& saved, const Settings& settings,
                          const ModelDescription& model, const std::string& path, bool is_root);

// For --init, on rank 0: says what is taken where the file and the flags leave the input open.
void tell_input_taken(const SavedModel& saved, const Settings& settings,
                      const ModelDescription& model, const std::string& path);

}  // namespace ddp
