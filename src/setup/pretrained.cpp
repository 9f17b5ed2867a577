#include "setup/pretrained.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "config/table.h"
#include "data/hub.h"
#include "util/error.h"
#include "util/text.h"

namespace ddp {
namespace {

// Each value takes the way of its flag, and so gets that flag's checks.
ModelDescription describe_timm(const nlohmann::json& config, const Options& typed) {
  using nlohmann::json;
  if (!config.contains("architecture")) {
    throw bad_input(
        "it names no `architecture`, as timm's do. Take one of timm's models, such as "
        "hf-hub:timm/resnet50.a1_in1k");
  }
  const json& pretrained = config.contains("pretrained_cfg") ? config["pretrained_cfg"] : config;
  const Ints input = pretrained.at("input_size");
  if (input.size() != 3 || (input[0] != 1 && input[0] != 3))
    throw bad_input("its input_size is not of 1 or 3 channels, a height and a width");
  const auto list = [&](const char* key) {
    return fmt::format("{}", fmt::join(pretrained.at(key).get<Doubles>(), ","));
  };
  std::map<std::string, std::string> values{
      {"--model", config["architecture"]},
      {"--classes",
       (config.contains("num_classes") ? config : pretrained).at("num_classes").dump()},
      {"--image-size", fmt::format("{}x{}", input[1], input[2])},
      {"--mean", list("mean")},
      {"--std", list("std")},
      {"--crop-pct", fmt::format("{}", pretrained.value("crop_pct", 0.875))},
      {"--interpolation", pretrained.value("interpolation", "bicubic")}};
  const std::string crop_mode = pretrained.value("crop_mode", "center");
  if (crop_mode == "squash" && values["--crop-pct"] == "1") {
    values.erase("--crop-pct");
  } else if (crop_mode != "center" && !typed.given.contains("--crop-pct")) {
    throw bad_input(
        "its crop_mode is {}, which is not offered. Give a --crop-pct for a centre crop",
        crop_mode);
  }
  if (config.value("global_pool", "avg") != "avg" ||
      !config.value("model_args", json::object()).empty()) {
    throw bad_input("its global_pool or model_args change the model, which is not offered");
  }

  Options options;
  options.description.dataset = typed.description.dataset;
  options.description.input = input;
  for (const Setting& setting : flags_of(options)) {
    const bool yields = setting.flag() != "--classes" && typed.given.contains(setting.flag());
    if (values.contains(setting.flag()) && !yields) setting.set(values[setting.flag()]);
  }
  const json names = config.value("label_names", json());
  if (names.is_array() && std::ssize(names) == options.description.classes)
    names.get_to(options.description.class_names);
  return options.description;
}

ModelDescription read_description(const fs::path& path, const Options& options) {
  const OpenFile file = open_file(path);
  try {
    if (file.size > 20'000'000) throw bad_input("it is over the limit of 20 MB");
    return describe_timm(nlohmann::json::parse(file.text(0, file.size)), options);
  } catch (const nlohmann::json::exception& error) {
    const std::string_view cause = error.what();
    throw bad_input("cannot use {}: {}. Use the config.json that timm wrote, in UTF-8.",
                    printable(path.string()), printable(cause.substr(cause.find(' ') + 1, 200)));
  } catch (const Error& error) {
    throw bad_input("cannot use {}: {}.", printable(path.string()), printable(error.what()));
  }
}

}  // namespace

ModelSource find_model(const std::string& name, const Options& options) {
  std::error_code unreadable;
  if (!is_on_hub(name) && !fs::is_directory(name, unreadable)) return {name};
  const auto find = [&](const Texts& files) {
    if (is_on_hub(name)) return hub_file(name, files);
    for (const std::string& file : files) {
      if (fs::exists(fs::path(name) / file, unreadable)) return fs::path(name) / file;
    }
    throw bad_input(
        "the folder {} has no {}. Name a file of weights, or a folder with config.json and "
        "model.safetensors.",
        printable(name), files[0]);
  };
  // A model that cannot be used is refused before its weights come, and they may bring a newer
  // revision with them.
  read_description(find({"config.json"}), options);
  const fs::path weights = find({"model.safetensors", "pytorch_model.bin"});
  return {weights, read_description(find({"config.json"}), options)};
}

}  // namespace ddp
