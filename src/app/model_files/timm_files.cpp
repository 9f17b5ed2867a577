#include "app/model_files/timm_files.h"

#include <nlohmann/json.hpp>

#include "app/models/models.h"
#include "app/output/output_folder.h"

namespace ddp {
namespace {

// What makes a ViT of these sizes of timm's vit_base_patch16_224.
nlohmann::json args_for_sizes(const ModelDescription& model) {
  const int width = given_or(model.hidden_size, 768);
  const int ffn = given_or(model.ffn_hidden_size, 4 * width);
  // timm rounds the product down.
  const double ratio = (ffn % width == 0 ? ffn : ffn + 0.5) / width;
  const std::string& activation = model.hidden_act;
  return {{"embed_dim", width},
          {"depth", given_or(model.num_layers, 12)},
          {"num_heads", given_or(model.num_attention_heads, 12)},
          {"patch_size", given_or(model.patch_size, 16)},
          {"mlp_ratio", ratio},
          {"qkv_bias", !model.no_qkv_bias},
          {"act_layer", activation == "relu"              ? "relu"
                        : activation.starts_with("gelu_") ? "gelu_tanh"
                                                          : "gelu"}};
}

}  // namespace

std::string config_for_timm(const ModelDescription& model) {
  const bool is_resnet = model.model.starts_with("resnet") && !model.small_stem;
  const bool is_sized = model.model == "vit" && model.model_type.empty() &&
                        given_or(model.layer_norm_eps, 1e-6) == 1e-6;
  const bool is_vit = is_sized || model.model.ends_with("_patch16_224");
  if ((!is_resnet && !is_vit) || (model.input[0] != 1 && model.input[0] != 3)) return "";

  const int channels = model.input[0];
  nlohmann::json args = is_sized ? args_for_sizes(model) : nlohmann::json::object();
  args["in_chans"] = channels;
  if (is_vit) args["img_size"] = {model.input[1], model.input[2]};
  const auto for_each_channel = [&](const Doubles& values) {
    return values.size() == 1 ? Doubles(channels, values[0]) : values;
  };
  Texts names(model.classes);
  for (int label = 0; label < model.classes; ++label) names[label] = model.name_of(label);
  const nlohmann::json config{{"architecture", is_sized ? "vit_base_patch16_224" : model.model},
                              {"model_args", args},
                              {"num_classes", model.classes},
                              {"label_names", names},
                              {"pretrained_cfg",
                               {{"num_classes", model.classes},
                                {"input_size", model.input},
                                {"fixed_input_size", is_vit},
                                {"interpolation", model.interpolation},
                                {"crop_pct", given_or(model.crop_pct, 1.0)},
                                {"crop_mode", model.crop_pct != 0 ? "center" : "squash"},
                                {"mean", for_each_channel(model.mean)},
                                {"std", for_each_channel(model.std)},
                                {"first_conv", is_vit ? "patch_embed.proj" : "conv1"},
                                {"classifier", is_vit ? "head" : "fc"}}},
                              {kWriterKey, true}};
  return config.dump(2, ' ', false, nlohmann::json::error_handler_t::replace) + '\n';
}

}  // namespace ddp
