// Sets samples aside for testing or validation. Each sample has a score from 0 to 1, which follows
// from its own name, or in a table from its content. Those below the share are held out, so adding
// or removing samples moves no other one.
#pragma once

#include "data/formats/format.h"
#include "data/sampler.h"

namespace ddp {

// A tenth of the training set, whatever the seed, so that `eval` finds it again.
Partition hold_out_for_testing(const Contents& contents);

Partition hold_out_for_validation(const Contents& contents, double share, uint64_t seed);

// Of the training samples that a hold-out would take first, for ModelDescription::trained_on. They
// show where a test set has been removed, or the few samples that stood for one.
std::string digests_of_training_set(const Contents& contents);

// The name of one of the samples that has one of these digests; empty if none has.
std::string find_samples(const Contents& contents, const SampleList& samples,
                         const std::string& digests);

// Whether one of them is of a sample that a hold-out would take.
bool has_digest_on_test_side(const std::string& digests);

}  // namespace ddp
