// The student of BinaryViT (Le and Li, 2023) with one-bit weights and inputs, under its names.
#include "app/models/binary_layers.h"
#include "app/models/models.h"

namespace ddp {
namespace {

constexpr double kEps = 1e-5;

struct Block {
  const ModelDescription& model;
  std::string name;

  Variable norm(const std::string& part, Variable x) const {
    return layer_norm(name + part, x, static_cast<float>(given_or(model.layer_norm_eps, kEps)));
  }

  // A binary linear layer, with a shortcut in full precision around it.
  Variable dense(const std::string& part, Variable x, int out, const std::string& linear = "dense",
                 const std::string& suffix = "") const {
    const bool has_bias = suffix.empty() || !model.no_qkv_bias;
    const Variable y =
        binary_linear(name + part + linear, sign(name + part + "move" + suffix, x), out, has_bias);
    const Variable normalised = norm(part + "norm" + suffix, y);
    return rprelu(name + part + "rprelu" + suffix, normalised + regroup(x, out));
  }

  Variable self_attention(const std::string& part, Variable x) const {
    std::vector<Variable> qkv;
    std::vector<Variable> signs;
    for (const std::string linear : {"query", "key", "value"}) {
      qkv.push_back(dense(part, x, x.cols(), linear, {linear[0]}));
      signs.push_back(sign(fmt::format("{}{}move{}2", name, part, linear[0]), qkv.back()));
    }
    x = binary_attention(name + part + "att_prob_clip", signs,
                         given_or(model.num_attention_heads, 12));
    return rprelu(name + part + "rprelu_context",
                  norm(part + "norm_context", x) + qkv[0] + qkv[1] + qkv[2]);
  }

  Variable operator()(Variable x, double drop) const {
    const int width = x.cols();
    Variable y = self_attention("attention.attention.", norm("layernorm_before", x));
    y = dense("attention.output.", y, width);
    x = x + drop_path(layer_scale(name + "attention.output.layerscale", y), drop);

    y = dense("intermediate.", norm("layernorm_after", x),
              given_or(model.ffn_hidden_size, 4 * width));
    y = dense("output.", y, width);
    return x + drop_path(layer_scale(name + "output.layerscale", y), drop);
  }
};

Variable binary_vit(Variable x, const ModelDescription& model, const Recipe& recipe) {
  const int width = given_or(model.hidden_size, 768);
  if (model.ffn_hidden_size % width != 0) {
    throw bad_input(
        "--model-type extra-res repeats a token to the MLP's width. Give --ffn-hidden-size {}, a "
        "multiple of {}.",
        4 * width, width);
  }
  offer_binary_chains(*x.tape);
  x = patch_embedding("vit.embeddings.patch_embeddings.projection", x, width,
                      given_or(model.patch_size, 16));
  x = add_positions(x, x.tape->parameter({"vit.embeddings.position_embeddings",
                                          {1, x.area(), width},
                                          {Init::normal, kInitStd},
                                          /*decays=*/false}));
  const int depth = given_or(model.num_layers, 12);
  for (int i = 0; i < depth; ++i) {
    x = Block{model, fmt::format("vit.encoder.layer.{}.", i)}(
        x, recipe.drop_path * i / std::max(depth - 1, 1));
  }
  return linear("classifier", global_average_pool(Block{model, "vit."}.norm("layernorm", x)),
                model.classes);
}

std::string differences(const ModelDescription& model, const Recipe& recipe) {
  return fmt::format(
      "BinaryViT multiplies --lr by the global batch / 512, and steps its schedule once an epoch. "
      "This run does neither: its own rate would be {:.4g}, and docs/from-pytorch.md has the flags "
      "that match it{}",
      recipe.lr * recipe.global_batch_size / 512,
      given_or(model.layer_norm_eps, kEps) == kEps
          ? ""
          : ". It would also take a --layer-norm-eps of 1e-5");
}

}  // namespace

std::vector<Architecture> binary_vit_models() {
  return {{.name = "vit",
           .forward = binary_vit,
           .flags = {"--model-type"},
           .defaults = {{"--decay-all", "false"}},
           .type = "extra-res",
           .remark = differences}};
}

}  // namespace ddp
