#include "app/model_files/bert_files.h"

#include <nlohmann/json.hpp>
#include <regex>

#include "app/output/weights_file.h"

namespace ddp {
namespace {

bool has_module(const StateDict& weights, const std::string& prefix) {
  const auto first = weights.lower_bound(prefix);
  return first != weights.end() && first->first.starts_with(prefix);
}

}  // namespace

void rename_for_bert(StateDict& weights) {
  constexpr std::string_view kWords = "embeddings.word_embeddings.weight";
  Texts prefixes;  // such as bert., or what DDP and torch.compile put before that
  for (const auto& [name, tensor] : weights) {
    if (name.ends_with(kWords)) prefixes.push_back(name.substr(0, name.size() - kWords.size()));
  }
  if (prefixes.size() > 1) throw several_copies(prefixes);
  const std::string prefix = prefixes.empty() ? "" : prefixes[0];
  for (const char* part : {"embeddings.", "encoder.", "pooler."})
    put_under(fmt::format("bert.{}", part), take_under(prefix + part, weights), weights);

  const std::vector<std::pair<std::regex, const char*>> renamings{
      {std::regex(R"(^(\w+\.)*?cls\.)"), "cls."},
      {std::regex(R"(\.gamma$)"), ".weight"},
      {std::regex(R"(\.beta$)"), ".bias"},
      {std::regex(R"(\.decoder\.bias$)"), ".bias"},
      {std::regex(R"(^cls\.predictions\.decoder\.)"), "bert.embeddings.word_embeddings."}};
  StateDict renamed;
  for (const auto& [old_name, tensor] : weights) {
    std::string name = old_name;
    for (const auto& [pattern, replacement] : renamings) {
      if (name.size() < 200) name = std::regex_replace(name, pattern, replacement);
    }
    if (!name.ends_with(".position_ids")) renamed.emplace(name, tensor);
  }
  weights = std::move(renamed);
}

bool can_tell_order(const StateDict& weights) {
  return has_module(weights, "bert.pooler.") && has_module(weights, "cls.seq_relationship.");
}

bool add_missing_module(StateDict& weights, const std::string& prefix, StateDict fresh) {
  if (has_module(weights, prefix)) return false;
  put_under(prefix, take_under(prefix, fresh), weights);
  return true;
}

std::map<std::string, std::string> files_for_transformers(const ModelDescription& description,
                                                          const Recipe& recipe, int padding_id,
                                                          const std::string& weights) {
  using nlohmann::json;
  json config{{"architectures",
               {description.model == "bert" ? "BertForPreTraining" : "MegatronBertForPreTraining"}},
              {"model_type", description.model},
              {"vocab_size", description.vocab_size},
              {"num_hidden_layers", description.num_layers},
              {"hidden_size", description.hidden_size},
              {"num_attention_heads", description.num_attention_heads},
              {"intermediate_size", description.ffn_hidden_size},
              {"max_position_embeddings", description.max_position_embeddings},
              {"hidden_act", description.hidden_act},
              {"layer_norm_eps", description.layer_norm_eps},
              {"hidden_dropout_prob", recipe.hidden_dropout},
              {"attention_probs_dropout_prob", recipe.attention_dropout},
              {"pad_token_id", padding_id}};
  if (!weights.empty()) config["transformers_weights"] = weights;
  const json tokenizer{{"tokenizer_class", "BertTokenizer"},
                       {"model_max_length", description.max_position_embeddings},
                       {"do_lower_case", description.tokenizer_type != "BertWordPieceCase"}};
  return {{"config.json", config.dump(2) + '\n'},
          {"tokenizer_config.json", tokenizer.dump(2) + '\n'},
          {"vocab.txt", description.vocabulary}};
}

}  // namespace ddp
