// timm's VisionTransformer, which is also its DeiT.
#include "app/models/models.h"

namespace ddp {
namespace {

Variable norm(const std::string& name, Variable x, const ModelDescription& model) {
  return layer_norm(name, x, static_cast<float>(given_or(model.layer_norm_eps, 1e-6)));
}

// Only the class token reaches the head, so after the last attention only that goes on.
Variable block(const std::string& name, Variable x, const ModelDescription& model, double drop,
               bool is_last) {
  const int width = x.cols();
  Variable y = norm(name + ".norm1", x, model);
  y = dense(name + ".attn.qkv", y, 3 * width, kInitStd, !model.no_qkv_bias);
  y = attention({y}, given_or(model.num_attention_heads, 12));
  if (is_last) {
    x = first_token(x);
    y = first_token(y);
  }
  x = x + drop_path(dense(name + ".attn.proj", y, width), drop);

  y = norm(name + ".norm2", x, model);
  y = dense(name + ".mlp.fc1", y, given_or(model.ffn_hidden_size, 4 * width));
  y = activation(y, model.hidden_act);
  return x + drop_path(dense(name + ".mlp.fc2", y, width), drop);
}

Variable vit(Variable x, const ModelDescription& model, const Recipe& recipe) {
  x = patch_embedding("patch_embed.proj", x, given_or(model.hidden_size, 768),
                      given_or(model.patch_size, 16));
  x = prepend_token("cls_token", x, {Init::normal, 1e-6F});
  x = add_positions(
      x, x.tape->parameter(
             {"pos_embed", {1, x.area(), x.cols()}, {Init::normal, kInitStd}, /*decays=*/false}));
  const int depth = given_or(model.num_layers, 12);
  for (int i = 0; i < depth; ++i) {
    x = block(fmt::format("blocks.{}", i), x, model, recipe.drop_path * i / std::max(depth - 1, 1),
              /*is_last=*/i == depth - 1);
  }
  return dense("head", norm("norm", x, model), model.classes);
}

}  // namespace

std::vector<Architecture> vit_models() {
  const Architecture::Defaults defaults{{"--decay-all", "false"}};
  std::vector<Architecture> all{
      {"vit",
       vit,
       {"--num-layers", "--hidden-size", "--num-attention-heads", "--patch-size",
        "--ffn-hidden-size", "--hidden-act", "--layer-norm-eps", "--no-qkv-bias", "--drop-path"},
       defaults}};
  for (const char* family : {"deit", "vit"}) {
    for (const auto& size : {std::pair("tiny", 3), {"small", 6}, {"base", 12}}) {
      const auto sized = [heads = size.second](Variable x, const ModelDescription& model,
                                               const Recipe& recipe) {
        return vit(
            x, {.hidden_size = 64 * heads, .num_attention_heads = heads, .classes = model.classes},
            recipe);
      };
      all.push_back(
          {fmt::format("{}_{}_patch16_224", family, size.first), sized, {"--drop-path"}, defaults});
    }
  }
  return all;
}

}  // namespace ddp
