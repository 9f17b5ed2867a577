// A model remembers a few of its training samples, so that a later job can tell when it would score
// them. A digest is a sample's score for the hold-out, and the checksum of its content.
#pragma once

#include "app/data/formats/format.h"

namespace ddp {

// As words for ModelDescription::trained_on. They are of those that a hold-out would take first,
// which show where a test set has been removed, and of as many others, spread evenly.
std::string digests_of_training_set(const Contents& contents, const std::vector<int32_t>& trained);

// These give the name of a sample that has one of the digests, or an empty one. The first looks
// among the `members` of `samples`.
std::string find_trained(const Contents& contents, const SampleList& samples,
                         const std::vector<int32_t>& members, const std::string& digests);

// Where no file has the name of a digest, this looks for their content in the test set.
std::string find_renamed(const Contents& contents, const std::string& digests);

// Whether one of them is of a sample that a hold-out would take.
bool has_digest_on_test_side(const std::string& digests);

}  // namespace ddp
