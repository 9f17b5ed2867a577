// GPT-2, trained by the engine alone. It reads and writes the folders of Hugging Face's
// transformers.
//   make examples && ./ddp_gpt2 --tokens tokens.bin --init gpt2 --max-steps 100 --output-dir run
// Any launcher starts it. After a signal or a crash, repeat the command with --resume auto.
#include <CLI/CLI.hpp>

#include "engine/core/json.h"
#include "engine/engine.h"

using namespace ddp;
using nlohmann::json;

// GPT-2 small, under the keys of config.json.
struct Gpt2 {
  int vocab_size = 50257;
  int n_positions = 1024;
  int n_embd = 768;
  int n_layer = 12;
  int n_head = 12;
  int n_inner = 0;  // the MLP's width, if it is not four times n_embd
  float layer_norm_epsilon = 1e-5F;
  std::string activation_function = "gelu_new";
  double dropout = 0;

  // transformers' Conv1D is a linear layer that keeps its weight transposed.
  static Variable conv1d(const std::string& name, Variable x, int out, float std = kInitStd) {
    const Tensor weight = x.tape->parameter({.name = name + ".weight",
                                             .shape = {x.cols(), out},
                                             .init = {Init::normal, std},
                                             .is_transposed = true});
    return linear(x, weight, x.tape->parameter({name + ".bias", {out}}));
  }

  Variable block(const std::string& name, Variable x) const {
    const float branch_std = kInitStd / std::sqrt(2.0F * static_cast<float>(n_layer));
    Variable y = layer_norm(name + ".ln_1", x, layer_norm_epsilon);
    y = conv1d(name + ".attn.c_attn", y, 3 * n_embd);
    y = attention({y}, n_head, {.is_causal = true}, dropout);
    x = x + ddp::dropout(conv1d(name + ".attn.c_proj", y, n_embd, branch_std), dropout);

    y = layer_norm(name + ".ln_2", x, layer_norm_epsilon);
    y = conv1d(name + ".mlp.c_fc", y, n_inner != 0 ? n_inner : 4 * n_embd);
    y = gelu(y, {.by_tanh = activation_function != "gelu"});
    return x + ddp::dropout(conv1d(name + ".mlp.c_proj", y, n_embd, branch_std), dropout);
  }

  Variable operator()(Variable ids) const {
    Tape& tape = *ids.tape;
    const Init init{Init::normal, kInitStd};
    const Tensor words = tape.parameter({"transformer.wte.weight", {vocab_size, n_embd}, init});
    const Tensor places = tape.parameter({"transformer.wpe.weight", {n_positions, n_embd}, init});
    Variable x = ddp::dropout(add_positions(embedding(ids, words), places), dropout);
    for (int i = 0; i < n_layer; ++i) x = block(fmt::format("transformer.h.{}", i), x);
    return linear(layer_norm("transformer.ln_f", x, layer_norm_epsilon), words, /*bias=*/Tensor());
  }
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Gpt2, vocab_size, n_positions, n_embd, n_layer, n_head, n_inner,
                                   layer_norm_epsilon, activation_function)

// Returns the model that `config` describes, and refuses the variants that this one is not.
Gpt2 model_of(json config) {
  const json supported{{"model_type", "gpt2"},
                       {"scale_attn_weights", true},
                       {"tie_word_embeddings", true},
                       {"scale_attn_by_inverse_layer_idx", false},
                       {"add_cross_attention", false}};
  for (const auto& [key, value] : supported.items()) {
    if (config.value(key, value) != value) throw bad_input("its {} must be {}", key, value.dump());
  }
  if (config["n_inner"].is_null()) config["n_inner"] = 0;
  for (const auto& [alias, key] : {std::pair{"hidden_size", "n_embd"},
                                   {"max_position_embeddings", "n_positions"},
                                   {"num_attention_heads", "n_head"},
                                   {"num_hidden_layers", "n_layer"}}) {
    if (config.contains(alias)) config[key] = config[alias];
  }
  json settings = Gpt2();
  for (const auto& [key, value] : settings.items()) {
    const json given = config.value(key, value);
    const int least = key == "n_inner" || value.is_number_float() ? 0 : 1;
    if (value.is_number() && !(given.is_number() && given >= least && given <= 1 << 20))
      throw bad_input("its {} must be a number from {} to 2^20", key, least);
    if (value.is_number_integer() && given.is_number_float())
      throw bad_input("its {} must be a whole number", key);
    value = given;
  }
  const json activation = settings["activation_function"];
  if (activation != "gelu" && activation != "gelu_new" && activation != "gelu_pytorch_tanh")
    throw bad_input("its activation_function must be gelu_new or gelu");
  return settings.get<Gpt2>();
}

// Older files lack the prefix, and keep the causal mask and the tied head as tensors.
StateDict under_our_names(const StateDict& saved) {
  StateDict weights;
  for (const auto& [name, tensor] : saved) {
    if (name.ends_with(".attn.bias") || name.ends_with(".masked_bias") || name == "lm_head.weight")
      continue;
    weights[name.starts_with("transformer.") ? name : "transformer." + name] = tensor;
  }
  if (saved.contains("lm_head.weight") && weights.contains("transformer.wte.weight") &&
      saved.at("lm_head.weight").values() != weights.at("transformer.wte.weight").values())
    throw bad_input("its lm_head.weight is not tied to wte.weight");
  return weights;
}

// Bare little-endian ids of 16 bits, as nanoGPT's prepare.py writes them.
std::vector<uint16_t> read_tokens(const std::string& path, int vocabulary, int length) {
  const OpenFile file = open_file(path);
  std::vector<uint16_t> ids(file.size / 2);
  file.read(0, {reinterpret_cast<char*>(ids.data()), 2 * ids.size()});
  if (std::ssize(ids) <= length)
    throw bad_input("{} has {} ids, and a sample takes {}. Check --tokens and --seq-length.", path,
                    ids.size(), length + 1);
  if (ids[0] + (ids[1] << 16U) == 20240520)
    throw bad_input("{} starts with llm.c's header. Cut that off with tail -c +1025.", path);
  const std::string_view bytes(reinterpret_cast<char*>(ids.data()), 2 * ids.size());
  const bool is_text = std::ranges::all_of(bytes, [](uint8_t byte) { return byte >= '\t'; });
  bool is_wider = true;  // ids of 32 or 64 bits read as if every second id were 0
  for (size_t i = 1; i < ids.size(); i += 2) is_wider &= ids[i] == 0;
  if (is_text || is_wider || bytes.starts_with("\x93NUMPY") || file.size % 2 != 0 ||
      std::ranges::max(ids) >= vocabulary)
    throw bad_input("{} is not a bare list of 16-bit ids below {}.", path, vocabulary);
  return ids;
}

int main(int argc, char** argv) {
  std::string tokens, init, config_file, optimizer = "adamw";
  int length = 0;
  double dropout = 0;
  ProgramConfig config;
  config.step.micro_batch_size = 4;
  config.schedule.lr = 1e-4;
  config.log_every = 10;
  config.step.size_settings = "--seq-length or the model's size";
  config.wording = {{advice::kResume, "To go on, repeat it with --resume auto --output-dir {}"},
                    {advice::kKeepEarlierRun, "Add --resume auto, or give another --output-dir."}};

  CLI::App app("Trains GPT-2 to predict each next token");
  app.option_defaults()->always_capture_default()->take_last();
  app.add_option("--tokens", tokens, "A file of bare uint16 ids")->required();
  app.add_option("--init", init, "A folder with config.json and model.safetensors");
  app.add_option("--config", config_file, "A config.json for random weights. Default: GPT-2 small")
      ->excludes("--init");
  app.add_option("--seq-length", length, "A sample's tokens; with 0, all that the model takes");
  app.add_option("--max-steps", config.max_steps, "With 0, one pass over the tokens");
  app.add_option("--batch_size,--batch-size", config.step.micro_batch_size, "Samples at once");
  app.add_option("--global-batch-size", config.step.global_batch_size,
                 "A step's samples; with 0, --batch_size for each rank");
  app.add_option("--optimizer", optimizer, "With no decay")
      ->check(CLI::IsMember({"sgd", "adam", "adamw"}));
  app.add_option("--lr", config.schedule.lr, "The learning rate");
  app.add_option("--dropout", dropout, "In place of config.json's three rates");
  app.add_flag("!--no-shuffle", config.shuffles, "Takes the samples in the file's order");
  app.add_option("--log-every", config.log_every, "Steps between two lines about the loss");
  app.add_option("--device", config.step.device, "auto, cpu or cuda");
  app.add_option("--precision", config.step.precision, "fp32, or on a GPU tf32 or bf16");
  app.add_option("--output-dir", config.output_dir, "By default, a new folder under runs/");
  app.add_option("--resume", config.resume, "A checkpoint, or auto for that folder's newest");
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  if (!init.empty()) config_file = init + "/config.json";
  config.epochs = config.max_steps == 0 ? 1 : 0;
  config.step.update.kind = optimizer == "sgd" ? UpdateRule::sgd : UpdateRule::adamw;

  return train_main(config, [&] {
    const std::string text = config_file.empty() ? "{}" : read_file(config_file);
    json description;
    Gpt2 model;
    try {
      description = parse_json(text);
      if (!description.is_object()) throw bad_input("it is not a JSON object");
      model = model_of(description);
    } catch (const std::exception& error) {
      throw bad_input("cannot use {}: {}.", config_file, error.what());
    }
    if (!(dropout >= 0 && dropout <= 0.9)) throw bad_input("--dropout must be from 0 to 0.9.");
    model.dropout = dropout;
    if (length == 0) length = model.n_positions;
    if (length < 0 || length > model.n_positions)
      throw bad_input("the model takes {} tokens at most. Check --seq-length.", model.n_positions);
    description.update({{"model_type", "gpt2"}, {"architectures", {"GPT2LMHeadModel"}}});
    for (const char* key : {"dtype", "torch_dtype"}) description.erase(key);  // the output is fp32

    const auto ids = std::make_shared<const std::vector<uint16_t>>(
        read_tokens(tokens, model.vocab_size, length));
    return TrainingSetup{.task = std::make_shared<NextTokenTask>(length, model),
                         .make_loaders = token_loaders(ids, length),
                         .first_weights = init.empty() ? "" : init + "/model.safetensors",
                         .adapt_weights = under_our_names,
                         .files = {{"config.json", description.dump(2)}},
                         .identity = {{"model", json(model).dump()},
                                      {"--seq-length", std::to_string(length)},
                                      {"--dropout", fmt::to_string(dropout)},
                                      {"--optimizer", optimizer}}};
  });
}
