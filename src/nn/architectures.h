// The models, under the names that their PyTorch twins give their tensors.
#pragma once

#include <vector>

#include "nn/backend.h"

namespace ddp {

struct ModelSpec {
  int features = 0;
  std::vector<int> hidden;  // of the mlp
  int classes = 0;
  Criterion criterion{};
  Dropout dropout{};  // after each hidden layer

  std::string name = "mlp";  // as --model has it; with no hidden layer, an mlp is `linear`
  ImageShape image{};        // a dense model of grey images needs none, unless it augments
  bool small_stem = false;
  Augment augment{};

  bool is_dense() const { return name == "linear" || name == "mlp"; }

  // Of one sample's forward pass, roughly.
  double multiply_adds() const;
};

std::vector<std::string> model_names();

// Adds the layers that work on images, if the model has any.
class Trunk;
void define_trunk(Trunk& trunk, const ModelSpec& spec);

// What follows those, with a ReLU after all but the last.
struct DenseLayer {
  std::string name;
  int width;
};
std::vector<DenseLayer> dense_layers(const ModelSpec& spec);

}  // namespace ddp
