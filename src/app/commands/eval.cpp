#include <nlohmann/json.hpp>

#include "app/commands/commands.h"
#include "app/job/engine_config.h"
#include "engine/core/log.h"
#include "engine/train/evaluation.h"

namespace ddp {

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
    line += fmt::format(" ({} of {})", correct, job.samples);
  }
  return job.json ? fields.dump() : line;
}

}  // namespace ddp
