#include "app/model_files/model_configs.h"

#include <cmath>

namespace ddp {
namespace {

// transformers has several names for each form of GELU.
KeyValue activation_in(const Json& config) {
  KeyValue activation = word_of(config, "hidden_act", "gelu");
  if (activation.text == "gelu_python") activation.text = "gelu";
  if (std::set<Text>{"gelu_fast", "gelu_accurate", "gelu_python_tanh"}.contains(activation.text))
    activation.text = "gelu_new";
  return activation;
}

// With the defaults of its class for what the file leaves out.
Json whole_preprocessor(const Json& file) {
  Json config = without_nulls(file);
  const auto type = value_of(config, "image_processor_type",
                             value_of<Text>(config, "feature_extractor_type", ""));
  if (type.starts_with("DeiT")) {
    const Json defaults{
        {"size", 256}, {"do_center_crop", true}, {"crop_size", 224}, {"resample", 3}};
    config.insert(defaults.begin(), defaults.end());
  }
  if ((type.starts_with("CLIP") || type.starts_with("Bit")) &&
      config.value("size", Json()).is_number())
    config["size"] = {{"shortest_edge", config["size"]}};

  const std::set<std::string> known{"do_resize",    "do_center_crop", "do_rescale",
                                    "do_normalize", "do_convert_rgb", "do_reduce_labels"};
  for (const auto& [key, value] : config.items()) {
    if (key == "crop_pct" || (key.starts_with("do_") && value == true && !known.contains(key)))
      throw bad_input("its {} is not offered. To do without, remove it from the file", key);
  }
  return config;
}

// The part of the short side that is kept. Dividing by it and rounding down gives that side again.
KeyValue crop_pct_of(int kept, int short_side) {
  const double part = static_cast<double>(kept) / short_side;
  return {"crop_size",
          fmt::format("{}", kept / part < short_side ? std::nextafter(part, 0.0) : part)};
}

// Here an image is either squashed, or resized by its short side and cropped.
FlagValues resize_and_crop(const Json& config, const Ints& own_size, const Settings& typed) {
  const bool resizes = value_of(config, "do_resize", true) && config.contains("size");
  const Json size =
      resizes && config["size"].is_object() ? object_at(config, "size") : Json::object();
  const bool keeps_shape = without_nulls(size).contains("shortest_edge");
  const Ints resized = keeps_shape ? sides_of(size, "shortest_edge")
                       : resizes   ? sides_of(config, "size")
                                   : own_size;
  const bool crops = value_of(config, "do_center_crop", false);
  const Ints kept = crops && config.contains("crop_size") ? sides_of(config, "crop_size") : resized;
  if (kept != own_size && own_size[0] != own_size[1] && !typed.is_given(Flag::image_size))
    throw bad_input("its size is not the model's, which is not square. Give an --image-size");

  FlagValues values{{Flag::image_size, image_size_of(crops ? "crop_size" : "size", kept)}};
  if (!keeps_shape && (!crops || (resizes && kept == resized))) return values;
  if (keeps_shape && kept[0] == kept[1] && !without_nulls(size).contains("longest_edge")) {
    values[Flag::crop_pct] = crop_pct_of(kept[0], resized[0]);
  } else if (!typed.is_given(Flag::crop_pct)) {
    throw bad_input(
        "its size and do_center_crop are not offered, since they do not take a square from an "
        "image that was resized by its short side. Give a --crop-pct for timm's centre crop");
  }
  return values;
}

}  // namespace

bool is_of_transformers(const Json& config) {
  return config.contains("model_type") || config.contains("hidden_size");
}

bool is_of_bert(const Json& config) {
  const auto type =
      value_of<Text>(config, "model_type", config.contains("vocab_size") ? "bert" : "");
  return type == "bert" || type == "megatron-bert";
}

// A key that is left out has the default of ViTConfig and BertConfig.
FlagValues sizes_of_transformer(const Json& config) {
  const auto type = value_of<Text>(config, "model_type", is_of_bert(config) ? "bert" : "vit");
  if (type != "vit" && !is_of_bert(config)) {
    throw bad_input(
        "its model_type is {}. Of Hugging Face's models, take a vit, bert or megatron-bert; or one "
        "of timm's",
        type);
  }
  for (const char* key : {"quantization_config", "pruned_heads"}) {
    if (!object_at(config, key).empty())
      throw bad_input("its {} is not offered. Take the model from before that change", key);
  }
  FlagValues sizes{{Flag::model, {"model_type", type}},
                   {Flag::num_layers, numbers_of(config, "num_hidden_layers", 12)},
                   {Flag::hidden_size, numbers_of(config, "hidden_size", 768)},
                   {Flag::num_attention_heads, numbers_of(config, "num_attention_heads", 12)},
                   {Flag::ffn_hidden_size, numbers_of(config, "intermediate_size", 3072)},
                   {Flag::layer_norm_eps, numbers_of(config, "layer_norm_eps", 1e-12)},
                   {Flag::hidden_act, activation_in(config)}};
  if (type == "vit") {
    sizes.insert(
        {{Flag::patch_size, patch_size_of(config, 16)},
         {Flag::image_size, numbers_of(config, "image_size", 224)},
         {Flag::no_qkv_bias, {"qkv_bias", value_of(config, "qkv_bias", true) ? "false" : "true"}}});
    return sizes;
  }
  const Json only{{"position_embedding_type", "absolute"},
                  {"tie_word_embeddings", true},
                  {"is_decoder", false},
                  {"type_vocab_size", 2}};
  for (const auto& [key, value] : only.items()) {
    if (config.value(key, value) != value)
      throw bad_input("its {} is not {}, which alone is offered", key, value.dump());
  }
  sizes.insert(
      {{Flag::vocab_size, numbers_of(config, "vocab_size", 30522)},
       {Flag::max_position_embeddings, numbers_of(config, "max_position_embeddings", 512)}});
  return sizes;
}

FlagValues dropouts_of_bert(const Json& config) {
  return {{Flag::hidden_dropout, real_of(config, "hidden_dropout_prob", 0.1)},
          {Flag::attention_dropout, real_of(config, "attention_probs_dropout_prob", 0.1)}};
}

const char* dropout_in(const Json& config) {
  for (const char* key : {"hidden_dropout_prob", "attention_probs_dropout_prob"}) {
    if (value_of(config, key, 0.0) != 0) return key;
  }
  return nullptr;
}

ImageConfig describe_vit(const Json& config, const Settings& typed) {
  ImageConfig vit{sizes_of_transformer(config), value_of(config, "num_channels", 3)};
  if (vit.channels != 1 && vit.channels != 3) throw bad_input("its num_channels is not 1 or 3");
  if (const size_t classes = object_at(config, "id2label").size(); classes > 0) {
    vit.values[Flag::classes] = {"id2label", std::to_string(classes)};
    vit.class_names = class_names_of(config, "id2label", classes);
  } else {
    // With 0 the weights have no head, so any count will do.
    vit.values[Flag::classes] = value_of(config, "num_labels", 2) == 0
                                    ? KeyValue{"num_labels", "1"}
                                    : numbers_of(config, "num_labels", 2);
  }
  if (const char* key = dropout_in(config); key != nullptr && typed.trains())
    vit.warnings.push_back(
        fmt::format("its {} is not applied. For a ViT there is --drop-path", key));
  const Json problem = config.value("problem_type", Json());
  if (!problem.is_null() && problem != "single_label_classification" && !typed.trains())
    vit.warnings.emplace_back("its problem_type is not followed: each image gets one class");
  return vit;
}

FlagValues describe_preprocessor(const Json& file, const Ints& input, const Settings& typed) {
  const Json config = whole_preprocessor(file);
  FlagValues values = resize_and_crop(config, {input[1], input[2]}, typed);
  const int filter = value_of(config, "resample", 2);
  if (filter != 2 && filter != 3 && !typed.is_given(Flag::interpolation))
    throw bad_input("its resample is neither bilinear nor bicubic. Give an --interpolation");
  values[Flag::interpolation] = {"resample", filter == 3 ? "bicubic" : "bilinear"};

  const double scale = value_of(config, "do_rescale", true)
                           ? 255 * value_of(config, "rescale_factor", 1 / 255.0)
                           : 255;
  const auto add_rescaled = [&](Flag flag, const char* key, double unnormalised) {
    if (typed.is_given(flag)) return;
    Doubles numbers{unnormalised};
    if (value_of(config, "do_normalize", true))
      numbers = config.contains(key) ? reals_of(config, key) : Doubles{0.5};
    for (double& number : numbers) number /= scale;
    values[flag] = per_channel(key, numbers, input[0]);
  };
  add_rescaled(Flag::mean, "image_mean", 0);
  add_rescaled(Flag::std, "image_std", 1);
  return values;
}

}  // namespace ddp
