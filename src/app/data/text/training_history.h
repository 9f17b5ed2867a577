// What a model remembers of the documents that it was trained on, so that none of them is scored.
#pragma once

#include "app/data/text/corpus.h"

namespace ddp {

class TrainingHistory {
 public:
  // Parses what text() gave. An empty text is a history without runs.
  explicit TrainingHistory(const std::string& text);
  std::string text() const;

  // The --split of the latest run; empty if none is known.
  std::string split() const { return runs_.empty() ? "" : runs_.back().split; }

  // Records a run on the first `documents` of the corpus.
  void add(const Corpus& corpus, const std::string& split, int64_t documents);

  // The same where only the corpus's fingerprint is left.
  void add(const std::string& fingerprint, const std::string& split, int64_t documents);

  bool has(const Corpus& corpus) const;

  // Whether overlaps() has something to go by, for every run.
  bool can_check(const Corpus& corpus) const;

  // Whether one of these documents was trained on. In the same corpus their positions tell. In any
  // other, only those are recognised that have a digest.
  bool overlaps(const Corpus& corpus, int64_t first, int64_t end) const;

  struct Run {
    std::string corpus;  // its fingerprint
    std::string split;
    int64_t documents = 0;
    std::vector<uint64_t> digests{};
  };

 private:
  std::vector<Run> runs_;
};

}  // namespace ddp
