// Sets samples aside for testing or validation. Each sample has a score from 0 to 1, which follows
// from its own name, or in a table from its content. Those below the share are held out, so adding
// or removing samples moves no other one.
#pragma once

#include "app/data/formats/format.h"
#include "engine/train/sampler.h"

namespace ddp {

// A tenth of the training set, whatever the seed, so that `eval` finds it again.
Partition hold_out_for_testing(const Contents& contents);

Partition hold_out_for_validation(const Contents& contents, double share, uint64_t seed);

// The paths of the test and validation files that are the very files of the training set.
std::vector<std::string> links_to_training_set(const Contents& contents);

// A model remembers a few of its training samples, so that a later job can tell when it would score
// them. A digest is a sample's score for the hold-out, and the checksum of its content.

// The text for ModelDescription::trained_on. It has the digests of the samples that a hold-out
// would take first, which show when a test set has been removed, and of as many others, spread
// evenly.
std::string digests_of_training_set(const Contents& contents, const std::vector<int32_t>& trained);

// The name of one of the `members` of `samples` that has one of the digests; empty if none has.
std::string find_trained(const Contents& contents, const SampleList& samples,
                         const std::vector<int32_t>& members, const std::string& digests);

// The same for renamed files: if no training file has a digest's score, searches the test set by
// content alone.
std::string find_renamed(const Contents& contents, const std::string& digests);

// Whether one of them is of a sample that a hold-out would take.
bool has_digest_on_test_side(const std::string& digests);

}  // namespace ddp
