// Hugging Face's BertForPreTraining, which normalises after each residual sum, and its
// MegatronBertForPreTraining, which normalises before each branch.
#include "app/models/models.h"

namespace ddp {
namespace {

struct Bert {
  const ModelDescription& model;
  const Recipe& recipe;
  bool norm_first = model.model == "megatron-bert";

  Variable norm(const std::string& name, Variable x) const {
    return layer_norm(name, x, static_cast<float>(model.layer_norm_eps));
  }

  // The end of a branch. Megatron starts it smaller, the more branches there are.
  Variable add_output(const std::string& name, Variable x, Variable branch,
                      const TokenSelection* selection) const {
    const float std = norm_first ? kInitStd / std::sqrt(2.0F * model.num_layers) : kInitStd;
    const Variable y = dense(name + ".dense", branch, x.cols(), std);
    x = x + (selection != nullptr ? dropout(y, recipe.hidden_dropout, *selection)
                                  : dropout(y, recipe.hidden_dropout));
    return norm_first ? x : norm(name + ".LayerNorm", x);
  }

  // With a selection, only its tokens go on after attention.
  Variable block(const std::string& name, Variable x, Tensor lengths,
                 const TokenSelection* selection) const {
    const std::string self = name + ".attention.self.";
    Variable y = norm_first ? norm(name + ".attention.ln", x) : x;
    y = attention(dense_together({self + "query", self + "key", self + "value"}, y, x.cols()),
                  model.num_attention_heads, lengths, recipe.attention_dropout);
    if (selection != nullptr) {
      x = select_tokens(x, *selection);
      y = select_tokens(y, *selection);
    }
    x = add_output(name + ".attention.output", x, y, selection);

    y = norm_first ? norm(name + ".ln", x) : x;
    y = activation(dense(name + ".intermediate.dense", y, model.ffn_hidden_size), model.hidden_act);
    return add_output(name + ".output", x, y, selection);
  }

  TextLogits forward(const TextInputs& text) const {
    Tape& tape = *text.ids.tape;
    const int width = model.hidden_size;
    const auto table = [&](const char* name, int rows) {
      return tape.parameter({fmt::format("bert.embeddings.{}_embeddings.weight", name),
                             {rows, width},
                             {Init::normal, kInitStd}});
    };
    const Tensor words = table("word", model.vocab_size);
    Variable x = embedding(text.ids, words, text.padding_id);
    x = add_positions(x, table("position", model.max_position_embeddings));
    x = x + embedding(text.segments, table("token_type", 2));
    x = dropout(norm_first ? x : norm("bert.embeddings.LayerNorm", x), recipe.hidden_dropout);
    for (int i = 0; i < model.num_layers; ++i) {
      x = block(fmt::format("bert.encoder.layer.{}", i), x, text.lengths,
                i == model.num_layers - 1 ? &text.scored : nullptr);
    }
    if (norm_first) x = norm("bert.encoder.ln", x);

    const Variable pooled = tanh(dense("bert.pooler.dense", first_token(x), width));
    Variable y = dense("cls.predictions.transform.dense", without_first_token(x), width);
    y = norm("cls.predictions.transform.LayerNorm", activation(y, model.hidden_act));
    return {linear(y, words, tape.parameter({"cls.predictions.bias", {model.vocab_size}})),
            dense("cls.seq_relationship", pooled, 2)};
  }
};

}  // namespace

std::vector<Architecture> bert_models() {
  Architecture bert{
      "bert",
      {},
      {"--num-layers", "--hidden-size", "--num-attention-heads", "--ffn-hidden-size",
       "--hidden-act", "--layer-norm-eps", "--seq-length", "--max-position-embeddings",
       "--vocab-size", "--vocab-file", "--tokenizer-type", "--split", "--mask-prob",
       "--short-seq-prob", "--hidden-dropout", "--attention-dropout", "--eval-iters"},
      {{"--optimizer", "adamw"},
       {"--lr", "1e-4"},
       {"--weight-decay", "0.01"},
       {"--decay-all", "false"},
       {"--clip-grad", "1"},
       {"--schedule", "linear"},
       {"--hidden-dropout", "0.1"},
       {"--attention-dropout", "0.1"},
       {"--split", "969,30,1"},
       {"--mask-prob", "0.15"},
       {"--short-seq-prob", "0.1"}}};
  bert.forward_text = [](const TextInputs& text, const ModelDescription& model,
                         const Recipe& recipe) {
    return Bert{model, recipe}.forward(text);
  };
  Architecture megatron = bert;
  megatron.name = "megatron-bert";
  return {bert, megatron};
}

}  // namespace ddp
