#include "app/model_files/model_folder.h"

#include <algorithm>

#include "app/output/weights_file.h"
#include "app/util/strings.h"

namespace ddp {

ModelFolder::ModelFolder(std::string name) : name_(std::move(name)) {
  if (is_on_hub(name_)) hub_.emplace(name_);
}

std::optional<fs::path> ModelFolder::find(const Texts& files) {
  if (hub_) return hub_->find(files);
  for (const std::string& file : files) {
    // A link to nothing counts, so that reading it says what is wrong.
    std::error_code unreadable;
    fs::path path = fs::path(name_) / file;
    if (fs::exists(fs::symlink_status(path, unreadable))) return path;
  }
  return std::nullopt;
}

fs::path ModelFolder::config() {
  if (const auto path = find({"config.json"})) return *path;
  throw missing("config.json",
                find({"adapter_config.json"})
                    ? "It is an adapter of PEFT's, so save the model after merge_and_unload()"
                    : "Name a file of weights, or a folder with config.json and model.safetensors");
}

fs::path ModelFolder::weights(const std::string& named) {
  const Texts usual{"model.safetensors", "model.safetensors.index.json",
                    "pytorch_model.bin", "pytorch_model.bin.index.json",
                    "pytorch_model.pth", "model.pth"};
  const Texts files = named.empty() ? usual : Texts{named};
  std::optional<fs::path> path = find(files);
  if (!path && named.empty() && !hub_) path = only_file_of_weights();
  if (!path) {
    throw missing(files[0],
                  "Take a model with weights for PyTorch; those for TensorFlow, Flax or ONNX are "
                  "not read");
  }
  for (const std::string& shard : shards_of(*path)) {
    if (!find({shard})) throw missing(shard, "Its index names that shard, so get the whole model");
  }
  return *path;
}

Error ModelFolder::missing(const std::string& file, const std::string& fix) const {
  if (const auto failure = hub_ ? hub_->failure_to_get(file) : std::nullopt) return *failure;
  return bad_input("{}{} has no {}. {}.{}", hub_ ? "" : "the folder ", printable(name_),
                   printable(file), fix,
                   hub_ ? " For a newer revision, remove the model from the cache." : "");
}

// timm takes a file of any name.
std::optional<fs::path> ModelFolder::only_file_of_weights() const {
  Texts files;
  for (const fs::directory_entry& entry : fs::directory_iterator(name_)) {
    const std::string file = entry.path().filename();
    const auto is_suffix = [&](const std::string& suffix) { return file.ends_with(suffix); };
    // The Trainer of transformers leaves its own state beside a model.
    if (file.starts_with('.') || file == "training_args.bin" || file.starts_with("rng_state"))
      continue;
    if (std::ranges::any_of(Texts{".safetensors", ".pth", ".pth.tar", ".bin"}, is_suffix))
      files.push_back(file);
  }
  if (files.empty()) return std::nullopt;
  if (files.size() == 1) return fs::path(name_) / files[0];
  std::ranges::sort(files);
  throw missing("model.safetensors",
                fmt::format("Give that name to the one that you want of {}; shards need their "
                            ".index.json",
                            files));
}

}  // namespace ddp
