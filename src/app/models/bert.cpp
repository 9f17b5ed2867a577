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
                      const RowOrigins& rows) const {
    const float std = norm_first ? kInitStd / std::sqrt(2.0F * model.num_layers) : kInitStd;
    x = x + dropout(dense(name + ".dense", branch, x.cols(), std), recipe.hidden_dropout, rows);
    return norm_first ? x : norm(name + ".LayerNorm", x);
  }

  // After the last attention, only the rows that reach a loss go on.
  Variable block(const std::string& name, Variable x, const TextInputs& text, bool is_last) const {
    const std::string self = name + ".attention.self.";
    Variable y = norm_first ? norm(name + ".attention.ln", x) : x;
    y = attention(dense_together({self + "query", self + "key", self + "value"}, y, x.cols()),
                  model.num_attention_heads, mask_of(text.packing), recipe.attention_dropout);
    RowOrigins rows = text.packing;
    if (is_last) {
      x = select_rows(x, text.scored);
      y = select_rows(y, text.scored);
      rows = text.scored;
    }
    x = add_output(name + ".attention.output", x, y, rows);

    y = norm_first ? norm(name + ".ln", x) : x;
    y = activation(dense(name + ".intermediate.dense", y, model.ffn_hidden_size), model.hidden_act);
    return add_output(name + ".output", x, y, rows);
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
    x = x + embedding(text.packing.positions, table("position", model.max_position_embeddings));
    x = x + embedding(text.segments, table("token_type", 2));
    x = dropout(norm_first ? x : norm("bert.embeddings.LayerNorm", x), recipe.hidden_dropout,
                text.packing);
    for (int i = 0; i < model.num_layers; ++i) {
      x = block(fmt::format("bert.encoder.layer.{}", i), x, text,
                /*is_last=*/i == model.num_layers - 1);
    }
    if (norm_first) x = norm("bert.encoder.ln", x);

    const Variable first =
        end_rows(/*are_last=*/false, x, tape.input({tape.micro_batch_size, width}));
    const Variable pooled = tanh(dense("bert.pooler.dense", first, width));
    Variable y = tape.like(text.masked.with_type(Tensor::f32), {text.masked.count(), 1, width});
    y = dense("cls.predictions.transform.dense", end_rows(/*are_last=*/true, x, y), width);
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
