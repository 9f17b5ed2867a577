// A saved model's classes and a data set's are matched by name, wherever both have names.
#pragma once

#include "data/dataset.h"
#include "output/formats.h"

namespace ddp {

// For eval: numbers the test set's classes as the model does.
void renumber_classes(Splits& data, const ModelDescription& description);

// Whether a pretrained model has as many classes as the data, and no name in common with it: as
// where one has ImageNet's words, and the other its numbered folders.
bool are_named_otherwise(const SavedModel& saved, const Splits& data);

// For --init: whether the new run takes the data's classes, and not the file's.
bool matches_by_name(const SavedModel& saved, const Splits& data);

// Gives the head a row for each class of `wanted`: the file's row of that name, or that of `fresh`.
// Returns what to tell the user, if anything changed.
std::string match_head(SavedModel& saved, const ModelDescription& wanted, const StateDict& fresh);

// Where classes are not matched: replaces a head of another size by that of `fresh`, and says so.
std::string renew_head(StateDict& weights, const ModelDescription& wanted, const StateDict& fresh);

// For a file that does not name its classes. Empty if their order is beyond doubt.
std::string warning_of_class_order(const Splits& data, const std::string& path);

}  // namespace ddp
