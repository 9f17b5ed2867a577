// Sets samples aside for testing or validation. Each sample has a score from 0 to 1, which follows
// from its own name, or in a table from its content. Those below the share are held out, so adding
// or removing samples moves no other one.
#pragma once

#include "app/data/formats/format.h"
#include "engine/train/sampler.h"

namespace ddp {

constexpr double kTestShare = 0.1;

// Each sample's score for the test set, in units of 2^-32. Links are scored like other files.
std::vector<uint32_t> test_scores(const Contents& contents, const SampleList& samples);

// The checksum of a sample that is a row of an array or a table, and has no name.
uint32_t checksum_of_row(const Dataset& set, size_t i);

// A tenth of the training set, whatever the seed, so that `eval` finds it again.
Partition hold_out_for_testing(const Contents& contents);

Partition hold_out_for_validation(const Contents& contents, double share, uint64_t seed);

// The paths of the test and validation files that are the very files of the training set.
std::vector<std::string> links_to_training_set(const Contents& contents);

}  // namespace ddp
