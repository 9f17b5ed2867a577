#pragma once

#include "app/job/resume.h"
#include "app/job/teacher.h"
#include "app/job/text_data.h"
#include "app/settings/table.h"
#include "engine/train/sampler.h"

namespace ddp {

// One [MASK] in one of the texts that `predict` is given.
struct Blank {
  std::string text;
  int number;  // within that text
  TextSample sample;
};

// What a command works on: its final settings, and all that they name, opened and checked.
// resolve() completes it, and it is constant from then on.
struct Job : Request {
  explicit Job(const Request& request) : Request(request) {}

  // These hold open files. They close them once the weights are in a model, and so are not const.
  std::unique_ptr<RunStart> start;  // of a run: its checkpoint and its folder
  std::unique_ptr<SavedModel> first_weights = std::make_unique<SavedModel>();
  std::unique_ptr<Teacher> teacher;
  std::string weights_name;  // --init or --checkpoint, if the first weights are from there

  Splits images;
  Partition partition;  // of the training images, by --val-split
  std::unique_ptr<const WordPiece> tokenizer;
  std::unique_ptr<const TextData> corpus;
  std::vector<Blank> blanks;
  int64_t samples = 0;      // of one pass over what the command trains on, tests or predicts
  std::string fingerprint;  // of the images or the corpus

  std::unique_ptr<const Task> task;
  RunRecord record;  // of a run: what its checkpoints say of it

  bool resumes() const { return start && start->resumes(); }
  bool is_of_text() const { return reads_text(description); }
};

// Completes the job from the model's files, the data and a checkpoint. All ranks call it, and fail
// together. It may download, but it makes no file of a run.
void resolve(World& world, Job& job);

// The recipe.toml that repeats the job's run.
std::string recipe_text(const Job& job, int ranks);

// No flag is ignored in silence: all commands take all flags, and rank 0 warns of those that do
// nothing. The ranks and the device matter only to a run.
void warn_of_idle_flags(const Job& job, int ranks = 1, bool is_on_gpu = false);

// For a catch block. Where memory has run out, it names the flags that would help with this model.
[[noreturn]] void rethrow_with_advice_on_memory(const Settings& settings);

}  // namespace ddp
