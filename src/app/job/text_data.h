// From flags and files to a text model's vocabulary and samples. All ranks call these together.
#pragma once

#include "app/data/text/masking.h"
#include "engine/train/replica.h"
#include "engine/train/task.h"

namespace ddp {

// By --vocab-file, or by the model's own vocabulary. The description then has it.
WordPiece settle_tokenizer(World& world, Options& options);

// Unless --split is given, a trained model keeps its own.
void take_split_of_model(World& world, Options& options);

// Gives a text model the sizes that the flags have left open, from its weights if there are any.
void settle_text_model(World& world, ModelDescription& description, const WordPiece& tokenizer,
                       const StateDict& weights);

// Whether --data-path means a .bin and an .idx, and not raw text.
bool names_tokenized_corpus(const fs::path& path);

// A corpus, in the parts of --split.
class TextData {
 public:
  enum Part { train, validation, test };

  // Refuses to score documents that the model was trained on.
  TextData(World& world, const Options& options, const WordPiece& tokenizer);

  int64_t count(Part part) const { return parts_[part]->passages.count(); }
  const std::string& fingerprint() const { return fingerprint_; }

  // The description's field of that name, for the model once it has trained on this.
  std::string trained_on(World& world) const;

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
  void require_unseen(const Corpus& corpus) const;

  Options options_;
  std::vector<std::shared_ptr<const TextSamples>> parts_;
  std::array<int64_t, 4> bounds_{};
  std::string fingerprint_;
};

}  // namespace ddp
