#include "train.h"

#include <algorithm>
#include <cmath>

#include "data/sampler.h"
#include "util/log.h"
#include "util/progress.h"

namespace ddp {
namespace {

constexpr double kBurstSeconds = 0.1;

std::string epoch_line(const EpochMetrics& metrics) {
  const auto& validation = metrics.validation;
  return fmt::format(
      "Epoch {}, Loss: {:.4f}, Test accuracy: {:.4f}{}, {:.0f} samples/s", metrics.epoch,
      metrics.train_loss, metrics.test_accuracy,
      validation ? fmt::format(", Validation accuracy: {:.4f}", validation->accuracy) : "",
      metrics.samples_per_second);
}

}  // namespace

void Trainer::run() {
  for (; (recipe_.epochs == 0 || epoch_ < recipe_.epochs) && !out_of_steps(); ++epoch_) {
    Progress progress(fmt::format("Epoch {}", epoch_));
    const Stopwatch shuffling;
    start_epoch();
    double train_seconds = shuffling.seconds();
    while (epoch_goes_on()) {
      train_seconds += train_burst();
      if (!std::isfinite(state_.loss_sum)) throw SharedError(diverged("the loss"));
      if (folder_ != nullptr) progress.show(state_.position, plan_.epoch_samples);
      if (is_due(options_.log_every) || is_due(options_.eval_every)) log_step();
      if (is_due(options_.checkpoint_every) && epoch_goes_on()) {
        replica_.world.on_root([&] { save_checkpoint(); });
      }
    }
    progress.erase();
    finish_epoch(train_seconds);
  }
  replica_.world.on_root(
      [&] { folder_->save_model(model_file(finite_weights(), record_.description)); });
}

Trainer::Trainer(Replica replica, Communicator& communicator, const Splits& data, RunRecord record,
                 TrainOptions options, RunFolder* folder)
    : replica_(replica),
      communicator_(communicator),
      record_(std::move(record)),
      options_(options),
      folder_(folder),
      plan_(recipe_, data.train.count),
      optimizer_(replica.backend, replica.model, update_rule_of(recipe_), plan_.schedule),
      train_(replica.backend, data.train, record_.description),
      test_(replica.backend, data.test, record_.description),
      backend_state_(replica.backend.make<StepState>()) {
  if (plan_.held_out != 0) validation_.emplace(train_.split_off(plan_.held_out, recipe_.seed));
  full_step_ = [this] { step(recipe_.global_batch_size); };
  if (!options.reference) full_step_ = replica.backend.record(full_step_);
}

void Trainer::start_epoch() {
  if (recipe_.shuffle) {
    train_.set_order(shuffled_order(train_.samples().count, recipe_.seed, epoch_));
  }
  state_ = {.step = state_.step, .lr = static_cast<float>(plan_.schedule.at(state_.step))};
  replica_.backend.upload(backend_state_.get(), &state_, sizeof state_);
}

bool Trainer::out_of_steps() const {
  return recipe_.max_steps != 0 && state_.step >= recipe_.max_steps;
}

bool Trainer::epoch_goes_on() const {
  return state_.position < plan_.epoch_samples && !out_of_steps();
}

bool Trainer::is_due(int64_t period) const { return period != 0 && state_.step % period == 0; }

void Trainer::step(int slice) {
  StepPlan plan;
  if (!options_.reference) {
    plan = {.fuse_update = true,
            .bucket_floats = static_cast<size_t>(options_.bucket_mb * (1 << 20) / sizeof(float))};
  }
  replica_.step(train_.samples(), slice, backend_state_.get(), communicator_, optimizer_, plan);
}

// Queues steps for a moment without looking at their results, up to whatever is due next. Returns
// the seconds that they took.
double Trainer::train_burst() {
  const Stopwatch stopwatch;
  const int left = plan_.epoch_samples - state_.position;
  int64_t steps = std::min<int64_t>(burst_steps_, left / recipe_.global_batch_size);
  for (const int64_t period :
       {recipe_.max_steps, options_.checkpoint_every, options_.log_every, options_.eval_every}) {
    if (period != 0) steps = std::min(steps, period - state_.step % period);
  }
  communicator_.watch([&] {
    for (int64_t i = 0; i < steps; ++i) full_step_();
    if (steps == 0) step(left);  // the epoch's last, short slice
  });
  state_ = replica_.backend.read(backend_state_.get());

  // All ranks must queue the same number of steps, so all go by the slowest one's clock.
  const double slowest = replica_.world.max(stopwatch.seconds());
  if (steps > 0) {
    burst_steps_ = 1 + std::llround(kBurstSeconds * static_cast<double>(steps) / (slowest + 1e-6));
  }
  return stopwatch.seconds();
}

Evaluation Trainer::evaluate(const PlacedData& data) const {
  const Evaluation result = replica_.evaluate(data.samples());
  if (!std::isfinite(result.loss)) throw SharedError(diverged("the test loss"));
  return result;
}

std::optional<Evaluation> Trainer::validate() const {
  return validation_ ? std::optional(evaluate(*validation_)) : std::nullopt;
}

void Trainer::log_step() {
  StepMetrics metrics{epoch_, state_.step, state_.step_loss, plan_.schedule.at(state_.step - 1)};
  if (is_due(options_.eval_every)) {
    metrics.test = evaluate(test_);
    metrics.validation = validate();
  }
  replica_.world.on_root([&] { folder_->append_step(step_line(metrics)); });
}

void Trainer::finish_epoch(double train_seconds) {
  const Evaluation test = evaluate(test_);
  const EpochMetrics metrics{.epoch = epoch_,
                             .step = state_.step,
                             .train_loss = state_.loss_sum / state_.position,
                             .test_loss = test.loss,
                             .test_accuracy = test.accuracy,
                             .lr = plan_.schedule.at(state_.step - 1),
                             .world_size = replica_.world.size(),
                             .device = replica_.backend.device(),
                             .samples_per_second = state_.position / train_seconds,
                             .train_seconds = train_seconds,
                             .validation = validate()};
  const bool is_best = std::ranges::all_of(record_.metrics, [&](const EpochMetrics& earlier) {
    return earlier.accuracy() < metrics.accuracy();
  });
  record_.metrics.push_back(metrics);
  replica_.world.on_root([&] {
    if (is_best) folder_->save_best(model_file(finite_weights(), record_.description));
    save_checkpoint();
    folder_->save_metrics(metrics_lines(record_.metrics));
    print_line(stdout, epoch_line(metrics));
  });
}

void Trainer::save_checkpoint() {
  folder_->save_checkpoint(state_.step, checkpoint_file(finite_weights(), optimizer_.state_dict(),
                                                        record_, epoch_, state_));
}

Tensors Trainer::finite_weights() const {
  Tensors weights = replica_.model.state_dict();
  if (const auto name = first_not_finite(weights)) throw diverged(*name);
  return weights;
}

Error Trainer::diverged(std::string_view what) const {
  const auto checkpoint = folder_ != nullptr ? folder_->newest_checkpoint() : std::nullopt;
  return failure("{} became NaN or infinite by step {}, in epoch {}. {} Try a lower --lr than {}.",
                 what, state_.step, epoch_,
                 checkpoint ? fmt::format("The last good checkpoint is {}.", checkpoint->string())
                            : "No checkpoint was written before that.",
                 recipe_.lr);
}

}  // namespace ddp
