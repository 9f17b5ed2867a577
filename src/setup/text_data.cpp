#include "setup/text_data.h"

#include <libdeflate.h>

#include "config/table.h"
#include "data/text/tokenize.h"
#include "dist/cores.h"
#include "models/models.h"
#include "setup/loaders.h"
#include "setup/node_data.h"
#include "tasks/text_loader.h"
#include "util/log.h"
#include "util/text.h"

namespace ddp {
namespace {

constexpr std::array kPartNames{"training", "validation", "test"};

bool is_corpus_file(const fs::path& file) {
  return file.extension() == ".idx" || file.extension() == ".bin";
}

// Of the .bin and .idx that `path` means; empty if it means raw text.
std::string prefix_of_corpus(const fs::path& path) {
  std::error_code absent;
  for (const std::string suffix : {"", "_text_sentence"}) {
    std::string prefix = path.string() + suffix;
    const bool has_files =
        fs::exists(prefix + ".idx", absent) || fs::exists(prefix + ".bin", absent);
    if (has_files && !fs::exists(path, absent)) return prefix;
  }
  if (!fs::exists(path, absent)) {
    throw bad_input(
        "there is no {0}, and no {0}.idx. Give --data-path a file of text or JSON lines, a folder "
        "of such, or the prefix of a .bin and an .idx.",
        printable(path.string()));
  }
  std::set<std::string> prefixes;
  for (fs::path file : text_files(path)) {
    if (is_corpus_file(file)) prefixes.insert(file.replace_extension());
  }
  if (prefixes.size() <= 1) return prefixes.empty() ? "" : *prefixes.begin();
  throw bad_input("{} holds {} corpora. Give --data-path one prefix, such as {}.",
                  printable(path.string()), prefixes.size(), printable(*prefixes.begin()));
}

class TemporaryFolder {
 public:
  TemporaryFolder() {
    std::error_code unusable;
    path_ = fs::temp_directory_path(unusable) / "ddp_mnist-XXXXXX";
    if (!unusable && mkdtemp(path_.data()) != nullptr) return;
    throw failure(
        "cannot make a temporary folder for the tokens. Set TMPDIR, or run `ddp_mnist tokenize` "
        "first.");
  }
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder() {
    std::error_code gone;
    fs::remove_all(path_, gone);
  }

  const std::string& path() const { return path_; }

 private:
  std::string path_;
};

// The files of raw text's tokens lose their names once a node's ranks have opened them.
Corpus open_corpus(World& world, const Options& options, const WordPiece& tokenizer,
                   std::string& name) {
  std::string prefix;
  world.together([&] { prefix = prefix_of_corpus(options.data_dir); });
  name = prefix.empty() ? options.data_dir : prefix;
  const std::vector<int> sharing = ranks_sharing(world, name);
  const int threads = usable_cores(world) * static_cast<int>(sharing.size());
  std::optional<TemporaryFolder> folder;
  world.together_patiently([&] {
    if (!prefix.empty() || sharing[0] != world.rank()) return;
    tokenize_text(options, tokenizer, threads, prefix = folder.emplace().path() + "/corpus");
  });
  prefix = world.gather(prefix)[sharing[0]];
  std::optional<Corpus> corpus;
  world.together([&] {
    corpus.emplace(name, open_file(prefix + ".idx"), open_file(prefix + ".bin"), tokenizer.size());
  });
  return std::move(corpus).value();
}

}  // namespace

WordPiece settle_tokenizer(World& world, Options& options) {
  ModelDescription& description = options.description;
  std::optional<WordPiece> tokenizer;
  world.together([&] {
    if (!options.vocab_file.empty()) {
      const std::string own =
          std::exchange(description.vocabulary, read_vocabulary(options.vocab_file));
      if (!own.empty() && own != description.vocabulary && world.is_root())
        note("warning: {} is not the vocabulary that the model was trained with",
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
    if (description.seq_length <= description.max_position_embeddings) return;
    throw bad_input(
        "--seq-length {} is more than the model's {} positions. Lower it, or for a new model raise "
        "--max-position-embeddings.",
        description.seq_length, description.max_position_embeddings);
  });
}

uint64_t bytes_of_text(const fs::path& path) {
  const std::string prefix = prefix_of_corpus(path);
  uint64_t bytes = 0;
  for (const fs::path& file :
       prefix.empty() ? text_files(path) : std::vector<fs::path>{prefix + ".idx", prefix + ".bin"})
    bytes += open_file(file).size;
  return bytes;
}

void warn_of_unknown_words(const Corpus& corpus, const WordPiece& tokenizer) {
  const double share = corpus.share_of(tokenizer.unknown);
  if (share > 0.1)
    note(
        "warning: {:.0f}% of the tokens are [UNK]. Check that --vocab-file suits the text's "
        "language",
        100 * share);
}

void tokenize_text(const Options& options, const WordPiece& tokenizer, int threads,
                   const std::string& prefix) {
  std::vector<fs::path> files = text_files(options.data_dir);
  std::erase_if(files, [&](const fs::path& file) {
    std::error_code absent;
    return file != options.data_dir && (is_corpus_file(file) || file.filename() == "vocab.txt" ||
                                        fs::equivalent(file, options.vocab_file, absent));
  });
  if (files.size() > 1)
    note("reading {} files, from {} to {}", files.size(), printable(files.front().string()),
         printable(files.back().string()));
  write_corpus(files, {options.recipe.json_keys, options.recipe.split_sentences}, tokenizer,
               threads, prefix);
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
  const Corpus corpus = open_corpus(world, options, tokenizer, options_.data_dir);
  const Recipe& recipe = options.recipe;
  world.together([&] {
    Doubles shares;
    for (const std::string& share : items_of(recipe.split))
      shares.push_back(std::atof(share.c_str()));
    bounds_ = split_documents(corpus.documents(), shares);
    for (const Part part : {train, validation, test}) {
      Passages passages(corpus, bounds_[part], bounds_[part + 1],
                        {options.description.seq_length - 3, recipe.short_seq_prob, recipe.seed});
      parts_.push_back(std::make_shared<TextSamples>(TextSamples{
          std::move(passages), tokenizer, recipe.mask_prob, recipe.seed, !recipe.no_shuffle}));
    }
  });
  const std::string& vocabulary = options.description.vocabulary;
  fingerprint_ = fmt::format("{}, with a vocabulary of crc32 {:08x}", corpus.fingerprint(),
                             libdeflate_crc32(0, vocabulary.data(), vocabulary.size()));
  if (!world.is_root() || count(train) + count(validation) == 0) return;
  warn_of_unknown_words(corpus, tokenizer);
  note("data: {} has {} and {}, which give {} training and {} validation and {} test samples",
       printable(options_.data_dir), count_of(corpus.documents(), "document"),
       count_of(corpus.tokens(), "token"), count(train), count(validation), count(test));
  if (const auto [too_short, too_long] = parts_[train]->passages.skipped();
      too_short + too_long > 0 && count(train) > 0) {
    note(
        "as in Megatron, training leaves out {} of one sentence, and {} with a sentence of over {} "
        "tokens",
        count_of(too_short, "document"), too_long, Passages::kLongestSentence);
  }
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
                  printable(options_.data_dir), why_empty(part),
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
