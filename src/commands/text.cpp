// The commands for text, other than train.
#include <nlohmann/json.hpp>

#include "commands/commands.h"
#include "config/table.h"
#include "dist/cores.h"
#include "setup/bert_files.h"
#include "setup/device.h"
#include "setup/inputs.h"
#include "setup/loaders.h"
#include "setup/model_file.h"
#include "setup/text_data.h"
#include "tasks/classification.h"
#include "tasks/masked_language.h"
#include "tasks/text_loader.h"
#include "train/evaluation.h"
#include "util/log.h"
#include "util/text.h"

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

}  // namespace

std::string fill_masks(Options options, SavedModel saved) {
  World alone({}, {}, nullptr);
  const WordPiece tokenizer = settle_tokenizer(alone, options);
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
  Device device(alone, options, task, count);
  const Replica replica = device.replica();
  for (const char* unused : {"bert.pooler.", "cls.seq_relationship."})
    add_missing_module(saved.weights, unused, replica.model.random_state_dict(0));
  load_weights(replica.model, std::move(saved), description, options.checkpoint);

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
  const WordPiece tokenizer = settle_tokenizer(world, options);
  settle_text_model(world, options.description, tokenizer, saved.weights);
  const TextData data(world, options, tokenizer);
  world.together([&] { data.require(TextData::validation); });
  require_same_on_all_ranks(
      world, data.fingerprint() + "\n" + settings_text(options.description, options.recipe));

  const Recipe& recipe = options.recipe;
  if (world.is_root() && !options.given.contains("--split"))
    note(
        "this is the validation part of --split {}. If the model was trained with another, give "
        "that",
        recipe.split);
  const int64_t batch = recipe.global_batch_size != 0 ? recipe.global_batch_size
                                                      : int64_t{recipe.batch_size} * world.size();
  const bool takes_all = !options.given.contains("--eval-iters") || options.eval_iters == 0;
  const int64_t count = takes_all ? data.count(TextData::validation) : options.eval_iters * batch;
  const MaskedLanguage task(options.description, recipe, tokenizer.pad);
  Device device = device_with_weights(world, options, task, count, std::move(saved));
  const Replica replica = device.replica();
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

void tokenize(World& world, Options options) {
  const WordPiece tokenizer = settle_tokenizer(world, options);
  const int cores = usable_cores(world);
  const int threads = options.threads != 0      ? options.threads
                      : options.num_workers > 0 ? std::min(options.num_workers, 4 * cores)
                                                : cores;
  const std::string prefix =
      fmt::format("{}_{}_sentence", options.output_prefix, options.recipe.json_keys);
  world.together_patiently([&] {
    if (!world.is_root()) return;
    const Stopwatch stopwatch;
    prepare_folder(fs::path(prefix).parent_path() / ".", "--output-prefix");
    tokenize_text(options, tokenizer, threads, prefix);
    const Corpus corpus(prefix, open_file(prefix + ".idx"), open_file(prefix + ".bin"),
                        tokenizer.size());
    note("wrote {}, {} and {} in {:.1f} s on {}. Train with --data-path {}",
         count_of(corpus.documents(), "document"), count_of(corpus.sentences(), "sentence"),
         count_of(corpus.tokens(), "token"), stopwatch.seconds(), count_of(threads, "thread"),
         shell_word(prefix));
    warn_of_unknown_words(corpus, tokenizer);
    const Passages passages(corpus, 0, corpus.documents(), {});
    if (const auto [too_short, too_long] = passages.skipped();
        2 * (too_short + too_long) > corpus.documents()) {
      note(
          "warning: training will leave out {} of one sentence, and {} with a sentence of over {} "
          "tokens. Put each sentence on a line of its own, or add --split-sentences",
          count_of(too_short, "document"), too_long, Passages::kLongestSentence);
    }
  });
}

}  // namespace ddp
