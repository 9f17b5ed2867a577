#pragma once

#include "engine/core/safetensors.h"
#include "support/program.h"

namespace ddp {

// The data of golden/make_golden.py. In batches of 8, each epoch ends with one of 2.
inline void write_golden_dataset(const fs::path& folder) {
  const auto pixels = std::make_shared<std::vector<uint8_t>>();
  const auto labels = std::make_shared<std::vector<int32_t>>();
  for (int i = 0; i < 50 * 32; ++i) {
    pixels->push_back((i * i * 7 + i * 13) % 251);
    if (i % 32 == 0) labels->push_back(pixels->back() % 5);
  }
  const Dataset data{{pixels, pixels->data()}, {labels, labels->data()}, 50, 4, 8, 5};
  write_dataset(folder, {data, data});
}

// The keys of RECIPES in golden/make_golden.py.
inline const Words kGoldenRecipes{"sgd", "momentum", "adam", "adamw", "cosine", "clipped", "mse"};

// A run of PyTorch's that golden/make_golden.py saved in `folder`.
class GoldenRun {
 public:
  GoldenRun(const fs::path& folder, const std::string& model, const std::string& recipe)
      : end_(decode_safetensors(read_file(folder / (model + "-" + recipe + ".safetensors")))),
        start_(folder / (end_.metadata.contains("start") ? end_.metadata.at("start")
                                                         : model + ".safetensors")) {}

  // What makes ddp_mnist do the same.
  Words flags() const {
    return nlohmann::json::parse(end_.metadata.at("flags")).get<Words>() + Words{"--init", start_};
  }

  // Of the twentieth step.
  double last_loss() const { return std::stod(end_.metadata.at("last_loss")); }

  void expect_same(const Tensors& weights) const {
    constexpr double kTolerance = 1e-5;
    EXPECT_LE(largest_difference(weights, on_host(end_.tensors)), kTolerance);
    for (const auto& [name, first] : read_tensors(start_)) {
      EXPECT_GE(largest_difference(first.values, end_.tensors.at(name).values()), 100 * kTolerance)
          << name << " hardly moved";
    }
  }

 private:
  TensorFile end_;
  fs::path start_;
};

}  // namespace ddp
