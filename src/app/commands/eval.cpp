#include <nlohmann/json.hpp>

#include "app/commands/commands.h"
#include "app/job/engine_config.h"
#include "app/util/strings.h"
#include "engine/core/log.h"
#include "engine/train/evaluation.h"

namespace ddp {

namespace {

nlohmann::json per_class(const Evaluation& result, const ModelDescription& model) {
  nlohmann::json all = nlohmann::json::array();
  for (int label = 0; const auto [count, correct] : result.classes) {
    all.push_back(
        {{"name", valid_utf8(model.name_of(label))}, {"count", count}, {"correct", correct}});
    ++label;
  }
  return all;
}

// Of very many classes, only the worst.
void tell_of_classes(const Evaluation& result, const ModelDescription& model) {
  constexpr size_t kMostShown = 50;
  const auto recall = [&](int label) {
    const auto [count, correct] = result.classes[label];
    return static_cast<double>(correct) / static_cast<double>(count);
  };
  Ints labels = file_order(static_cast<int>(result.classes.size()));
  std::erase_if(labels, [&](int label) { return result.classes[label].count == 0; });
  if (labels.size() > kMostShown) {
    note("these are the {} worst of {} classes. --json has all", kMostShown, labels.size());
    std::ranges::stable_sort(labels, {}, recall);
    labels.resize(kMostShown);
  }
  for (const int label : labels) {
    note("class {}: {:.4f} ({} of {})", printable(model.name_of(label)), recall(label),
         result.classes[label].correct, result.classes[label].count);
  }
}

}  // namespace

std::string eval(World& world, const Job& job) {
  Device device = open_device(world, job);
  device.announce();
  const Replica replica = device.replica();
  load_first_weights(job, replica);
  const Evaluation result = evaluate(replica, *job.task, *make_test_loader(replica, job));

  nlohmann::json fields{
      {"test_loss", result.loss}, {"test_accuracy", result.accuracy}, {"count", job.samples}};
  std::string line = fmt::format("Test loss: {:.4f}{}, Test accuracy: {:.4f}", result.loss,
                                 terms_text(result.terms), result.accuracy);
  if (job.is_of_text()) {
    for (const auto& [name, loss] : result.terms) fields["test_" + name] = loss;
    line += ", on " + count_of(job.samples, "sample");
  } else {
    const int64_t correct = std::llround(result.accuracy * static_cast<double>(job.samples));
    fields["correct"] = correct;
    if (result.top5) fields["test_top5"] = *result.top5;
    fields["test_balanced_accuracy"] = result.balanced_accuracy.value();
    fields["per_class"] = per_class(result, job.description);
    line += fmt::format(" ({} of {}){}", correct, job.samples,
                        balanced_accuracy_text(result.accuracy, result.balanced_accuracy));
    if (world.is_root() && !job.json) tell_of_classes(result, job.description);
  }
  return job.json ? fields.dump() : line;
}

}  // namespace ddp
