// Classes belong to a model. This matches them to the data's, for --init, eval and teachers: by
// name where both have names, and else by their order.
#pragma once

#include "app/data/dataset.h"
#include "app/output/formats.h"

namespace ddp {

struct ClassMatch {
  std::vector<int> rows;  // for each class of the job, the model's number for it, or -1
  int model_classes = 0;  // 0 if it has no head
  bool is_by_name = false;
  std::string remark{};     // on a match by order
  std::string ambiguity{};  // set where it takes a --class-order to tell that order

  // Refuses a match that is ambiguous.
  void require_certain(const std::string& path) const;
};

// `model` has the file's architecture. The job has `classes`, of which the data's are the first.
// `order` is the --class-order, if that is known.
ClassMatch match_classes(const SavedModel& saved, const ModelDescription& model, const Splits& data,
                         int classes, const std::optional<std::string>& order);

// The --class-order, if the user has said it.
std::optional<std::string> given_class_order(const Settings& settings);

// For eval: numbers the test set's classes as the model does.
void renumber_classes(Splits& data, const ClassMatch& match, const ModelDescription& model);

// Gives the head a row for each class of the job: the model's, or where it has none, that of
// `fresh`. A head that does not fit is left for loading to refuse.
void take_rows_of_head(StateDict& weights, const ClassMatch& match, const std::string& head,
                       const StateDict& fresh);

}  // namespace ddp
