// From flags and files to a text model's vocabulary and samples. All ranks call these together.
#pragma once

#include "data/text/masking.h"
#include "tasks/task.h"
#include "train/replica.h"

namespace ddp {

// By --vocab-file, or by the model's own vocabulary. The description then has it.
WordPiece settle_tokenizer(World& world, Options& options);

// Gives a text model the sizes that the flags have left open, from its weights if there are any.
void settle_text_model(World& world, ModelDescription& description, const WordPiece& tokenizer,
                       const StateDict& weights);

// Of the files that --data-path means, which it opens. On one rank.
uint64_t bytes_of_text(const fs::path& path);

void warn_of_unknown_words(const Corpus& corpus, const WordPiece& tokenizer);

// Writes --data-path's text as PREFIX.bin and .idx. On one rank.
void tokenize_text(const Options& options, const WordPiece& tokenizer, int threads,
                   const std::string& prefix);

// A corpus, in the parts of --split.
class TextData {
 public:
  enum Part { train, validation, test };

  // Raw text is tokenized first, once a node.
  TextData(World& world, const Options& options, const WordPiece& tokenizer);

  int64_t count(Part part) const { return parts_[part]->passages.count(); }
  const std::string& fingerprint() const { return fingerprint_; }

  // Refuses, with the reason, a part that has no samples.
  void require(Part part) const;

  std::unique_ptr<Loader> training_loader(const Replica& replica, int global_batch_size) const;

  // Of the part's first so many samples, as its passes repeat. Null if there are none.
  std::unique_ptr<Loader> evaluation_loader(const Replica& replica, Part part,
                                            int64_t samples) const;

 private:
  std::unique_ptr<Loader> loader(const Replica& replica, Part part, int samples,
                                 int global_batch_size) const;
  std::string why_empty(Part part) const;

  Options options_;
  std::vector<std::shared_ptr<const TextSamples>> parts_;
  std::array<int64_t, 4> bounds_{};
  std::string fingerprint_;
};

}  // namespace ddp
