// predict and eval, for a model of text.
#include <nlohmann/json.hpp>

#include "app/commands/commands.h"
#include "app/job/engine_config.h"
#include "app/job/inputs.h"
#include "app/job/loaders.h"
#include "app/job/model_file.h"
#include "app/job/text_data.h"
#include "app/model_files/bert_files.h"
#include "app/settings/table.h"
#include "app/tasks/classification.h"
#include "app/tasks/masked_language.h"
#include "app/tasks/text_loader.h"
#include "engine/core/log.h"
#include "engine/core/text.h"
#include "engine/train/broadcast.h"
#include "engine/train/evaluation.h"

namespace ddp {
namespace {

constexpr std::string_view kMask = "[MASK]";

// One [MASK] of one of the user's texts.
struct Blank {
  std::string text;
  int number;  // within that text
  TextSample sample;
};

std::vector<Blank> blanks_in(const std::string& text, const WordPiece& tokenizer, int positions) {
  const std::string shown = printable(text.substr(0, 60));
  if (!is_utf8(text)) throw bad_input("\"{}\" is not UTF-8. Give the text as that.", shown);
  std::vector<int32_t> ids{tokenizer.cls};
  std::vector<size_t> places;
  for (std::string_view rest = text;; rest.remove_prefix(rest.find(kMask) + kMask.size())) {
    tokenizer.encode(rest.substr(0, rest.find(kMask)), ids);
    if (rest.find(kMask) == std::string::npos) break;
    places.push_back(ids.size());
    ids.push_back(tokenizer.mask);
  }
  ids.push_back(tokenizer.sep);
  if (places.empty())
    throw bad_input("\"{}\" has no [MASK]. Give each text in quotes, as \"Paris is in [MASK].\"",
                    shown);
  if (std::ssize(ids) > positions)
    throw bad_input("\"{}\" has {} tokens, and the model takes {}. Shorten it.", shown, ids.size(),
                    positions);
  std::vector<Blank> blanks;
  for (const size_t place : places) {
    TextSample sample{ids, std::vector(ids.size(), TextSample::kNoLabel),
                      static_cast<int>(ids.size())};
    sample.labels[place] = tokenizer.mask;
    blanks.push_back({text, static_cast<int>(blanks.size()), sample});
  }
  return blanks;
}

nlohmann::json likeliest_tokens(std::span<const float> logits, const WordPiece& tokenizer) {
  const std::vector<float> probabilities = softmax(logits);
  const std::vector<int> ids = ranking_of(std::span(probabilities).first(tokenizer.size()));
  nlohmann::json tokens;
  for (const int id : std::span(ids).first(5))
    tokens.push_back(
        {{"id", id}, {"token", tokenizer.token(id)}, {"probability", probabilities[id]}});
  return tokens;
}

// BertForMaskedLM lacks these.
constexpr std::array kModulesOfOrder{"bert.pooler.", "cls.seq_relationship."};

bool can_tell_order(const StateDict& weights) {
  return std::ranges::all_of(kModulesOfOrder,
                             [&](const char* module) { return has_module(weights, module); });
}

// Where those modules are missing they get any weights, and what they give is not used.
void load_text_model(const Replica& replica, SavedModel saved, const Options& options) {
  replica.world.on_root([&] {
    for (const char* module : kModulesOfOrder)
      add_missing_module(saved.weights, module, replica.model.random_state_dict(0));
    load_weights(replica.model, std::move(saved), options.description, options.checkpoint);
  });
  broadcast(replica.world, replica.backend, replica.model);
}

void warn_of_other_casing(const SavedModel& saved, const WordPiece& tokenizer) {
  if (!saved.description ||
      (saved.description->tokenizer_type == "BertWordPieceCase") == tokenizer.is_cased())
    return;
  note("warning: this --tokenizer-type is not the one that the model's files give");
}

}  // namespace

std::string fill_masks(Options options, SavedModel saved) {
  World alone({}, {}, nullptr);
  const WordPiece tokenizer = settle_tokenizer(alone, options);
  warn_of_other_casing(saved, tokenizer);
  ModelDescription& description = options.description;
  settle_text_model(alone, description, tokenizer, saved.weights);
  std::vector<Blank> blanks;
  description.seq_length = 0;
  for (const std::string& text : options.operands) {
    std::ranges::copy(blanks_in(text, tokenizer, description.max_position_embeddings),
                      std::back_inserter(blanks));
    description.seq_length =
        std::max(description.seq_length, static_cast<int>(blanks.back().sample.ids.size()));
  }

  const MaskedLanguage task(description, {}, tokenizer.pad);
  const auto count = static_cast<int>(blanks.size());
  Device device = open_device(alone, options, task, count);
  const Replica replica = device.replica();
  load_text_model(replica, std::move(saved), options);

  nlohmann::json results = nlohmann::json::array();
  Texts lines;
  const auto report = [&](int i, std::span<const float> logits) {
    const nlohmann::json tokens = likeliest_tokens(logits, tokenizer);
    results.push_back({{"text", blanks[i].text}, {"mask", blanks[i].number}, {"tokens", tokens}});
    Texts likeliest;
    for (int k = 0; k < 3; ++k)
      likeliest.push_back(fmt::format("{} ({:.4f})", printable(tokens[k]["token"].get<Text>()),
                                      tokens[k]["probability"].get<double>()));
    lines.push_back(fmt::format("{}: {}", printable(blanks[i].text), fmt::join(likeliest, ", ")));
  };
  TextLoader loader(
      alone, replica.backend, [blanks](int64_t i) { return blanks[i].sample; }, count,
      description.seq_length, tokenizer.pad, stream_plan(replica, options));
  evaluate(replica, task, loader, {.observe = report});
  return options.json ? results.dump() : fmt::format("{}", fmt::join(lines, "\n"));
}

std::string evaluate_on_text(World& world, Options options, SavedModel saved) {
  world.together([&] { take_defaults_of_model(options); });
  take_split_of_model(world, options);
  const WordPiece tokenizer = settle_tokenizer(world, options);
  if (world.is_root()) warn_of_other_casing(saved, tokenizer);
  settle_text_model(world, options.description, tokenizer, saved.weights);
  const TextData data(world, options, tokenizer);
  world.together([&] { data.require(TextData::validation); });
  require_same_on_all_ranks(
      world, data.fingerprint() + "\n" + settings_text(options.description, options.recipe));

  const Recipe& recipe = options.recipe;
  if (world.is_root() && !options.given.contains("--split")) {
    if (options.description.trained_on.empty()) {
      note(
          "warning: this is the validation part of --split {}. If the model was trained on this "
          "corpus with another, give that",
          recipe.split);
    } else {
      note("this is the validation part of the model's own --split {}", recipe.split);
    }
  }
  const int64_t batch = recipe.global_batch_size != 0 ? recipe.global_batch_size
                                                      : int64_t{recipe.batch_size} * world.size();
  const bool takes_all = !options.given.contains("--eval-iters") || options.eval_iters == 0;
  const int64_t count = takes_all ? data.count(TextData::validation) : options.eval_iters * batch;
  const MaskedLanguage task(options.description, recipe, tokenizer.pad,
                            can_tell_order(saved.weights));
  Device device =
      open_device(world, options, task, static_cast<int>(std::min<int64_t>(count, INT_MAX)));
  device.announce();
  const Replica replica = device.replica();
  load_text_model(replica, std::move(saved), options);
  const Evaluation result =
      evaluate(replica, task, *data.evaluation_loader(replica, TextData::validation, count));
  nlohmann::json fields{
      {"test_loss", result.loss}, {"test_accuracy", result.accuracy}, {"count", count}};
  for (const auto& [name, loss] : result.terms) fields["test_" + name] = loss;
  return options.json
             ? fields.dump()
             : fmt::format("Test loss: {:.4f}{}, Test accuracy: {:.4f}, on {}", result.loss,
                           terms_text(result.terms), result.accuracy, count_of(count, "sample"));
}

}  // namespace ddp
