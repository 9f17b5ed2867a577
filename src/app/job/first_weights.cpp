#include "app/job/engine_config.h"

#include "app/job/model_file.h"
#include "app/model_files/bert_files.h"
#include "app/tasks/parameters_of.h"
#include "engine/core/log.h"
#include "engine/train/broadcast.h"

namespace ddp {
namespace {

// Gives the head the rows of the classes that the file knows, and those of `fresh` for the others.
// Returns what to tell the user.
std::string fit_head(SavedModel& saved, const Job& job, const StateDict& fresh) {
  const ModelDescription& model = job.description;
  const ClassMatch match =
      match_classes(saved, model, job.images, model.classes, given_class_order(job));
  const std::string head = head_prefix(model);
  if (match.model_classes == 0 && !lacks_head(saved.weights, model)) return "";  // loading says why
  const bool fits =
      match.is_by_name ? match.model_classes != 0 : match.model_classes == model.classes;
  if (fits) {
    take_rows_of_head(saved.weights, match, head, fresh);
  } else {
    take_under(head, saved.weights);
    for (const char* part : {"weight", "bias"}) saved.weights[head + part] = fresh.at(head + part);
  }

  if (!fits && !saved.is_ours()) {
    return fmt::format("--init: the head, {}*, is {}, so a new one is drawn for these {}", head,
                       match.model_classes == 0
                           ? "missing or no single layer"
                           : fmt::format("for {} classes", match.model_classes),
                       model.classes);
  }
  const auto added = fits ? std::ranges::count(match.rows, -1) : model.classes;
  const auto kept = model.classes - added;
  if (added != 0 || kept != match.model_classes) {
    return fmt::format("--init: classes are matched by name, with {} kept, {} new and {} left out",
                       kept, added, match.model_classes - kept);
  }
  if (match.ambiguity.empty()) return match.remark.empty() ? "" : "--init: " + match.remark;
  return fmt::format(
      "warning: {} does not name these classes. {}. If it was trained so, give that --class-order",
      job.init, match.ambiguity);
}

// A BERT for one task, such as BertForMaskedLM, lacks the other's head. eval and predict need the
// head for masked tokens, and do not use what the others give. Returns what to tell the user.
std::string add_missing_heads(SavedModel& saved, const Job& job, const StateDict& fresh) {
  Texts added;
  for (const std::string head : {"bert.pooler", "cls.predictions", "cls.seq_relationship"}) {
    if (head == "cls.predictions" && !job.trains()) continue;
    if (add_missing_module(saved.weights, head + ".", fresh)) added.push_back(head);
  }
  if (added.empty() || !job.trains()) return "";
  return fmt::format("--init: drawn afresh, since {} lacks them: {}", job.init,
                     fmt::join(added, ", "));
}

void load_from_file(const Job& job, Model& model) {
  SavedModel saved = std::exchange(*job.first_weights, {});
  const StateDict fresh = model.random_state_dict(job.recipe.seed);
  const bool trains_on_images = job.trains() && !job.is_of_text();
  std::string remark;
  if (job.is_of_text()) remark = add_missing_heads(saved, job, fresh);
  if (trains_on_images) remark = fit_head(saved, job, fresh);
  load_weights(model, saved, job.description, job.weights_name);
  if (!remark.empty()) note("{}", remark);
  if (trains_on_images) tell_input_taken(saved, job, job.description, job.init);
}

}  // namespace

void load_first_weights(const Job& job, const Replica& replica) {
  Model& model = replica.model;
  if (!job.weights_name.empty()) {
    replica.world.on_root([&] { load_from_file(job, model); });
    broadcast(replica.world, replica.backend, model);
  } else if (!job.resumes() || job.is_trial()) {
    replica.world.together([&] { model.draw_weights(job.recipe.seed); });
  }
}

}  // namespace ddp
