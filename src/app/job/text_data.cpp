#include "app/job/text_data.h"

#include <libdeflate.h>

#include "app/data/text/text_source.h"
#include "app/data/text/training_history.h"
#include "app/job/loaders.h"
#include "app/job/text_corpus.h"
#include "app/models/models.h"
#include "app/settings/table.h"
#include "app/tasks/text_loader.h"
#include "engine/core/log.h"
#include "engine/core/text.h"
#include "engine/train/run_folder.h"

namespace ddp {
namespace {

constexpr std::array kPartNames{"training", "validation", "test"};
constexpr const char* kWithVocabulary = ", with a vocabulary of";

// New tokens at the end, or in the place of spare ones, leave the others' ids as they are.
bool extends_vocabulary(std::string_view given, std::string_view own) {
  while (!own.empty()) {
    if (given.empty()) return false;
    const std::string_view token = take_line(own);
    if (take_line(given) != token && !token.starts_with("[unused")) return false;
  }
  return true;
}

Doubles shares_of_split(const std::string& split) {
  Doubles shares;
  for (const std::string& share : items_of(split)) shares.push_back(std::atof(share.c_str()));
  return shares;
}

// A model of 0.4.0 does not tell what it was trained on, but a checkpoint of its run does.
std::string history_in_checkpoints(const fs::path& model, const std::string& vocabulary) {
  std::error_code absent;
  if (!fs::exists(model, absent)) return "";
  for (const fs::path& path :
       checkpoints_in(fs::is_directory(model) ? model : model.parent_path() / ".")) {
    try {
      const RunRecord run = read_run({{}, peek_metadata(open_file(path))}).record;
      if (run.description.vocabulary != vocabulary || !run.description.trained_on.empty()) continue;
      // The corpus's fingerprint starts with its count of documents.
      const auto bounds =
          split_documents(std::atoll(run.data.c_str()), shares_of_split(run.recipe.split));
      TrainingHistory history("");
      history.add(run.data.substr(0, run.data.find(kWithVocabulary)), run.recipe.split, bounds[1]);
      return history.text();
    } catch (const Error& error) {
      note("warning: cannot learn the model's --split from {}: {}", path.string(), error.what());
    }
  }
  return "";
}

}  // namespace

WordPiece settle_tokenizer(World& world, Options& options) {
  ModelDescription& description = options.description;
  std::optional<WordPiece> tokenizer;
  world.together([&] {
    if (!options.vocab_file.empty()) {
      const std::string own =
          std::exchange(description.vocabulary, read_vocabulary(options.vocab_file));
      if (!extends_vocabulary(description.vocabulary, own)) {
        throw bad_input(
            "{} is not the vocabulary that the model was trained with, so its ids would mean other "
            "words. Leave out --vocab-file: the model has its own.",
            printable(options.vocab_file));
      }
      if (!own.empty() && own != description.vocabulary && world.is_root())
        note("warning: {} has tokens that the model was not trained with",
             printable(options.vocab_file));
    }
    if (description.vocabulary.empty())
      throw bad_input("--model {} needs a vocabulary. Name its vocab.txt with --vocab-file.",
                      description.model);
    tokenizer.emplace(description.vocabulary, description.tokenizer_type == "BertWordPieceCase");
    if (tokenizer->has("") && world.is_root())
      note("warning: the vocabulary has blank lines, and each takes an id");
    if (description.tokenizer_type.empty() && tokenizer->has_capitals() && world.is_root())
      note(
          "warning: the vocabulary has capitals, but text is lower-cased. To keep them, give "
          "--tokenizer-type BertWordPieceCase");
  });
  return std::move(tokenizer).value();
}

void take_split_of_model(World& world, Options& options) {
  std::string& trained_on = options.description.trained_on;
  world.on_root([&] {
    if (!trained_on.empty()) return;
    trained_on =
        history_in_checkpoints(options.command == Command::eval ? options.checkpoint : options.init,
                               options.description.vocabulary);
  });
  world.broadcast(trained_on);
  world.together([&] {
    const std::string split = TrainingHistory(trained_on).split();
    if (!split.empty()) take_defaults(options, {{"--split", split}});
  });
}

void settle_text_model(World& world, ModelDescription& description, const WordPiece& tokenizer,
                       const StateDict& weights) {
  const auto rows_of = [&](const char* table) {
    const auto found = weights.find(fmt::format("bert.embeddings.{}_embeddings.weight", table));
    return found == weights.end() || found->second.shape.empty()
               ? 0
               : static_cast<int>(std::min<int64_t>(found->second.shape[0], 1 << 20));
  };
  // Megatron adds two tokens, and pads to a multiple of 128.
  const int extended =
      tokenizer.size() + (tokenizer.has("[BOS]") ? 0 : 1) + (tokenizer.has("[EOS]") ? 0 : 1);
  const int by_default =
      description.model == "bert" ? tokenizer.size() : (extended + 127) / 128 * 128;
  description.vocab_size = given_or(description.vocab_size, given_or(rows_of("word"), by_default));
  description.max_position_embeddings =
      given_or(description.max_position_embeddings, rows_of("position"));
  description = with_berts_sizes(description);
  description.dataset = kOwnData;
  drop_idle_settings(description);
  world.together([&] {
    if (description.vocab_size < tokenizer.size()) {
      throw bad_input(
          "the vocabulary has {} tokens, and the model has rows for {}. Check --vocab-file and "
          "--vocab-size.",
          tokenizer.size(), description.vocab_size);
    }
    if (description.vocab_size > WordPiece::kMostTokens) {
      throw bad_input(
          "with Megatron's padding, the vocabulary is over the limit of {} tokens. Give "
          "--vocab-size {}.",
          WordPiece::kMostTokens, tokenizer.size());
    }
    if (description.seq_length <= description.max_position_embeddings) return;
    throw bad_input(
        "--seq-length {} is more than the model's {} positions. Lower it, or for a new model raise "
        "--max-position-embeddings.",
        description.seq_length, description.max_position_embeddings);
  });
}

bool names_tokenized_corpus(const fs::path& path) {
  return !find_text(path, {}, {}).prefix.empty();
}

TextData::TextData(World& world, const Options& options, const WordPiece& tokenizer)
    : options_(options) {
  world.together([&] {
    if (!options.given.contains("--data-dir"))
      throw bad_input("--model {} needs text. Name it with --data-path.",
                      options.description.model);
    if (most_masked(options.recipe.mask_prob, options.description.seq_length - 3) == 0) {
      throw bad_input(
          "--mask-prob {} masks no token of a sample of --seq-length {}. Raise one of them.",
          options.recipe.mask_prob, options.description.seq_length);
    }
  });
  const Corpus corpus = open_corpus(world, options, tokenizer);
  const Recipe& recipe = options.recipe;
  world.together([&] {
    bounds_ = split_documents(corpus.documents(), shares_of_split(recipe.split));
    for (const Part part : {train, validation, test}) {
      Passages passages(corpus, bounds_[part], bounds_[part + 1],
                        {options.description.seq_length - 3, recipe.short_seq_prob, recipe.seed});
      parts_.push_back(std::make_shared<TextSamples>(TextSamples{
          std::move(passages), tokenizer, recipe.mask_prob, recipe.seed, !recipe.no_shuffle}));
    }
  });
  world.together_patiently([&] {
    if (world.is_root()) require_unseen(corpus);
  });
  const std::string& vocabulary = options.description.vocabulary;
  fingerprint_ = fmt::format("{}{} crc32 {:08x}", corpus.fingerprint(), kWithVocabulary,
                             libdeflate_crc32(0, vocabulary.data(), vocabulary.size()));
  if (!world.is_root() || count(train) + count(validation) == 0) return;
  warn_of_unknown_words(corpus, tokenizer);
  note("data: {} has {} and {}, which give {} training and {} validation and {} test samples",
       corpus.name(), count_of(corpus.documents(), "document"), count_of(corpus.tokens(), "token"),
       count(train), count(validation), count(test));
  if (const auto [too_short, too_long] = parts_[train]->passages.skipped();
      too_short + too_long > 0 && count(train) > 0) {
    note(
        "as in Megatron, training leaves out {} of one sentence, and {} with a sentence of over {} "
        "tokens",
        count_of(too_short, "document"), too_long, Passages::kLongestSentence);
  }
}

void TextData::require_unseen(const Corpus& corpus) const {
  const TrainingHistory history(options_.description.trained_on);
  const bool is_eval = options_.command == Command::eval;
  if (!is_eval && options_.eval_iters == 0) return;
  if (!history.can_check(corpus)) {
    note(
        "warning: {} is not the corpus that the model was trained on, and a model of 0.4.0 cannot "
        "tell whether it has training documents. Make sure that its text is new",
        corpus.name());
  }
  if (!history.overlaps(corpus, bounds_[validation], is_eval ? bounds_[test] : bounds_.back()))
    return;
  if (is_eval && options_.given.contains("--split") && bounds_[validation] == 0 &&
      bounds_[test] == corpus.documents()) {
    return note("warning: the model was trained on documents of {}, so this is no test score",
                corpus.name());
  }
  const bool split_differs = history.has(corpus) && history.split() != options_.recipe.split;
  throw bad_input(
      "--split {} of {} would score documents that the model was trained on. {}, or {}.",
      options_.recipe.split, corpus.name(),
      split_differs ? fmt::format("Give the model's own --split {}", history.split())
                    : "Give the corpus as it was then, or text that is new to the model",
      is_eval ? "score all of it with --split 0,1" : "go without scores by --eval-iters 0");
}

std::string TextData::trained_on(World& world) const {
  std::string text;
  world.on_root([&] {
    TrainingHistory history(options_.description.trained_on);
    history.add(parts_[train]->passages.corpus(), options_.recipe.split, bounds_[validation]);
    text = history.text();
  });
  world.broadcast(text);
  return text;
}

std::string TextData::why_empty(Part part) const {
  const int64_t documents = bounds_[part + 1] - bounds_[part];
  if (documents == 0)
    return fmt::format("--split {} gives it none of the {}", options_.recipe.split,
                       count_of(bounds_[3], "document"));
  const auto [too_short, too_long] = parts_[part]->passages.skipped();
  return fmt::format(
      "of its {}, {} have fewer than two sentences, and {} have a sentence of over {} tokens",
      count_of(documents, "document"), too_short, too_long, Passages::kLongestSentence);
}

void TextData::require(Part part) const {
  if (count(part) > 0) return;
  throw bad_input("the {} part of {} gives no samples: {}. {}", kPartNames[part],
                  parts_[part]->passages.corpus().name(), why_empty(part),
                  bounds_[part] == bounds_[part + 1]
                      ? "Give it a larger share; a blank line ends a document."
                      : "Put each sentence on a line of its own, with a blank line between "
                        "documents; or tokenize with --split-sentences.");
}

std::unique_ptr<Loader> TextData::loader(const Replica& replica, Part part, int samples,
                                         int global_batch_size) const {
  StreamPlan plan = stream_plan(replica, options_);
  plan.global_batch_size = given_or(global_batch_size, plan.global_batch_size);
  std::unique_ptr<Loader> made;
  replica.world.together([&] {
    made = std::make_unique<TextLoader>(
        replica.world, replica.backend, [all = parts_[part]](int64_t i) { return (*all)[i]; },
        samples, options_.description.seq_length, parts_[part]->tokenizer.pad, plan);
  });
  return made;
}

std::unique_ptr<Loader> TextData::training_loader(const Replica& replica,
                                                  int global_batch_size) const {
  return loader(replica, train, TextLoader::kEndless, global_batch_size);
}

std::unique_ptr<Loader> TextData::evaluation_loader(const Replica& replica, Part part,
                                                    int64_t samples) const {
  if (samples > 0 && count(part) > 0)
    return loader(replica, part, static_cast<int>(std::min<int64_t>(samples, 1 << 30)), 0);
  if (samples > 0 && replica.world.is_root())
    note("the {} part has no samples, and is skipped: {}", kPartNames[part], why_empty(part));
  return nullptr;
}

}  // namespace ddp
