#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace ddp {

// What a model is and what it expects. Model files carry it, so that they need no flags.
struct ModelDescription {
  std::string model = "linear";
  std::vector<int> hidden{256, 128};  // of the mlp
  int classes = 0;                    // 0: as the labels have it
  std::vector<int> input;             // channels, height, width; from the data
  std::string dataset = "mnist";
  std::vector<double> mean{0.5};  // for each channel; the input is (pixel / 255 - mean) / deviation
  std::vector<double> deviation{0.5};
};

// All else that decides what a run learns. Checkpoints carry it.
struct Recipe {
  std::string optimizer = "sgd";
  double lr = 0.001;
  double momentum = 0;
  double weight_decay = 0;
  int batch_size = 64;
  int global_batch_size = 0;  // 0: ranks x batch_size
  int64_t epochs = 10;        // 0: no limit
  int64_t max_steps = 0;      // 0: no limit
  uint64_t seed = 0;
  bool shuffle = true;
  std::string precision = "fp32";
};

}  // namespace ddp
