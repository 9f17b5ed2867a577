#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "nn/architectures.h"

namespace ddp {

// Stands for the name of a data set where the files were the user's own.
constexpr const char* kOwnData = "own";

// What a model is and what it expects. Model files carry it, so that they need no flags.
struct ModelDescription {
  std::string model = "linear";
  std::vector<int> hidden{256, 128};  // of the mlp
  int classes = 0;                    // 0: as the labels have it
  std::vector<int> input;             // channels, height, width; from the data
  std::string dataset = "mnist";
  // For all channels, or for each. The input is (pixel / 255 - mean) / deviation.
  std::vector<double> mean{0.5};
  std::vector<double> deviation{0.5};
  bool small_stem = false;                 // of resnet18
  std::vector<int> image_size{};           // height and width, if the data was resized
  std::vector<std::string> class_names{};  // empty where the labels are numbers
  double figure_size = 0;                  // see data/figure.h
  int full_scale = 0;                      // see Splits
  std::string class_order = "natural";     // how the class folders were numbered

  std::string name_of(int label) const {
    return label < std::ssize(class_names) ? class_names[label] : std::to_string(label);
  }
};

// All else that decides what a run learns. Checkpoints carry it, and one that lacks a field means
// its default: so a default must never change.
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

  bool nesterov = false;
  std::array<double, 2> betas{0.9, 0.999};
  double eps = 1e-8;
  double clip_grad = 0;  // 0: off

  std::string schedule = "constant";
  int64_t warmup_steps = 0;
  double warmup_epochs = 0;  // at most one of the two is not 0
  double min_lr = 0;

  std::string loss = "cross-entropy";
  double label_smoothing = 0;
  double dropout = 0;
  bool drop_last = false;
  double val_split = 0;
  std::string augment = "none";  // or crop, flip, or "crop,flip"

  bool operator==(const Recipe&) const = default;
};

// A recipe in a backend's terms.
UpdateRule update_rule_of(const Recipe& recipe);
ModelSpec model_spec_of(const ModelDescription& description, const Recipe& recipe);

// Gives the global batch its default for a training set of `count` samples, and refuses a recipe
// that would leave nothing to train or to validate on.
void settle_global_batch(Recipe& recipe, int ranks, int count);

// What a recipe, with its global batch settled, makes of that set.
struct RunPlan {
  RunPlan(const Recipe& recipe, int count);

  // Those that its epochs and max_steps allow.
  int64_t steps_of(const Recipe& recipe) const;

  int held_out;       // for validation
  int epoch_samples;  // without those held out or dropped
  int epoch_steps;
  Schedule schedule;
};

}  // namespace ddp
