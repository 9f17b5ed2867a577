// No flag is ignored in silence. All commands take all flags, and warn of those that do nothing.
#pragma once

#include "app/data/dataset.h"
#include "app/output/formats.h"

namespace ddp {

// What a job has found out, beyond its settings.
struct JobFacts {
  int ranks = 1;
  bool is_on_gpu = false;
  const Splits* images = nullptr;
  bool has_tokenized_corpus = false;
  const RunRecord* record = nullptr;  // of a run
  bool resumes = false;
};

// `options` has the job's settled description and recipe.
void warn_of_idle_flags(Options options, const JobFacts& job);

}  // namespace ddp
