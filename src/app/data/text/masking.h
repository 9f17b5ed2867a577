// From a passage to BERT's sample, by Megatron's rules.
#pragma once

#include "app/data/text/passages.h"
#include "app/data/text/wordpiece.h"

namespace ddp {

// [CLS] A [SEP] B [SEP], without padding.
struct TextSample {
  static constexpr int32_t kNoLabel = -100;  // PyTorch's ignore_index

  std::vector<int32_t> ids;
  std::vector<int32_t> labels;  // the true ids, where they are to be predicted
  int first_segment = 0;        // its length, with [CLS] and the first [SEP]
  bool is_swapped = false;      // B came first in the text
};

// The most tokens that are masked among so many, not counting [CLS] and [SEP].
inline int most_masked(double probability, int tokens) {
  return static_cast<int>(probability * tokens);
}

// Keeps at most `target` of the sentences' tokens.
TextSample masked_pair(const std::vector<std::vector<int32_t>>& sentences, int target,
                       double mask_probability, const WordPiece& tokenizer, const Random& random);

// An endless sequence of epochs over the passages, each with its own order, pairs and masks.
struct TextSamples {
  Passages passages;
  WordPiece tokenizer;
  double mask_probability;
  uint64_t seed;
  bool shuffles = true;

  TextSample operator[](int64_t position) const;
  int length_at(int64_t position) const;  // it reads only the corpus's index
  Passage passage_at(int64_t position) const;
};

}  // namespace ddp
