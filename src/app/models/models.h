// Each other file here is a family of models. The build collects NAME_models() from each NAME.cpp.
#pragma once

#include <set>

#include "app/settings/settings.h"
#include "engine/nn/transformer.h"

namespace ddp {

struct TextInputs {
  Variable ids, segments;  // packed
  Packing packing;
  int padding_id;
  RowSelection scored;  // the rows that reach a loss: each sample's first, and then the masked ones
  Tensor masked;        // any tensor with a row for each of the latter
};

struct TextLogits {
  Variable tokens;  // (masked rows, 1, vocabulary)
  Variable order;   // (count, 2): whether the halves are in their order, or swapped
};

// By its name in a Hugging Face config.json. An empty one is the exact GELU.
inline Variable activation(Variable x, const std::string& name) {
  return name == "relu" ? relu(x) : gelu(x, {.by_tanh = name.starts_with("gelu_")});
}

struct Architecture {
  using Defaults = std::map<std::string, std::string>;

  std::string name;  // for --model
  // From images to logits, under the names that the PyTorch twin gives its tensors.
  std::function<Variable(Variable x, const ModelDescription& model, const Recipe& recipe)> forward;
  std::set<std::string> flags{};  // those that it takes, of the ones that not all models do
  Defaults defaults{};  // of the recipe, by their flags, where they differ from settings.inc
  std::string type{};   // for --model-type, where it is a variant of another with that name
  std::function<std::string(const ModelDescription&, const Recipe&)> remark{};  // when a run starts
  // A model of text has this in place of `forward`.
  std::function<TextLogits(const TextInputs&, const ModelDescription&, const Recipe&)>
      forward_text{};
};

std::vector<Architecture> architectures();

inline Architecture architecture_of(const ModelDescription& description) {
  for (const Architecture& each : architectures()) {
    if (each.name == description.model && each.type == description.model_type) return each;
  }
  throw bad_input(
      "--model {} has no --model-type {}. Give --model vit with its sizes, or a folder with a "
      "ViT's config.json.",
      description.model, description.model_type);
}

// For a setting whose default depends on the model.
template <class Number>
Number given_or(Number setting, Number otherwise) {
  return setting != 0 ? setting : otherwise;
}

// Those of BERT-base, where none are given. The vocabulary's size has to come from its file.
inline ModelDescription with_berts_sizes(ModelDescription model) {
  model.num_layers = given_or(model.num_layers, 12);
  model.hidden_size = given_or(model.hidden_size, 768);
  model.num_attention_heads = given_or(model.num_attention_heads, 12);
  model.ffn_hidden_size = given_or(model.ffn_hidden_size, 4 * model.hidden_size);
  model.max_position_embeddings =
      given_or(model.max_position_embeddings, std::max(model.seq_length, 512));
  model.seq_length = given_or(model.seq_length, model.max_position_embeddings);
  model.vocab_size = given_or(model.vocab_size, 1);
  model.layer_norm_eps = given_or(model.layer_norm_eps, model.model == "bert" ? 1e-12 : 1e-5);
  if (model.hidden_act.empty()) model.hidden_act = "gelu";
  return model;
}

}  // namespace ddp
