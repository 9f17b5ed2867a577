// Megatron's cut of documents into passages: runs of sentences, each of which makes one sample.
#pragma once

#include <array>

#include "app/data/text/corpus.h"
#include "engine/core/random.h"

namespace ddp {

// Where the training, validation and test documents begin, and where they end.
std::array<int64_t, 4> split_documents(int64_t documents, std::vector<double> shares);

struct Passage {
  int64_t document;
  int64_t first, end;  // sentences
  int target;          // the most tokens that its sample keeps
};

// Only the start of every 64th passage is kept in memory. The others are found again from there.
class Passages {
 public:
  static constexpr int kLongestSentence = 512;

  struct Rules {
    int longest = 509;             // tokens, without [CLS] and two [SEP]
    double short_probability = 0;  // of a random target from 2 to `longest`
    uint64_t seed = 0;
  };

  Passages(Corpus corpus, int64_t first_document, int64_t end_document, Rules rules);

  int64_t count() const { return count_; }
  Passage operator[](int64_t i) const;
  const Corpus& corpus() const { return corpus_; }

  // The counts of documents that give no passage.
  struct Skipped {
    int64_t too_short = 0;  // of one sentence
    int64_t too_long = 0;   // in one of their sentences
  };
  Skipped skipped() const { return skipped_; }

 private:
  static constexpr int kSpacing = 64;

  struct Cursor {
    int64_t document;
    int64_t sentence = -1;  // -1 for a document that is yet to be checked
  };

  template <class Visit>
  Skipped walk(Cursor from, int64_t piece, const Visit& visit) const;

  Corpus corpus_;
  int64_t end_document_;
  Rules rules_;
  std::vector<Cursor> anchors_;
  int64_t count_ = 0;
  Skipped skipped_;
};

}  // namespace ddp
