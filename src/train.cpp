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
  world_.defer_signals();
  if (progress_.line_is_due) log_step();
  while (!out_of_steps() || !epoch_is_recorded()) {
    stop_if_asked();
    start_epoch();
    Progress bar(fmt::format("Epoch {}", progress_.epoch));
    while (epoch_goes_on()) {
      train_burst();
      if (!std::isfinite(state_.loss_sum)) throw SharedError(diverged("the loss"));
      if (world_.is_root()) bar.show(state_.position, plan_.epoch_samples);
      if (is_due(options_.log_every) || is_due(options_.eval_every)) log_step();
      if (!epoch_goes_on()) break;
      if (is_due(options_.checkpoint_every)) world_.on_root([&] { save_checkpoint(); });
      stop_if_asked();
    }
    bar.erase();
    finish_epoch();
  }
  world_.on_root([&] { folder_->save_model(model_file(finite_weights(), record_.description)); });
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

bool Trainer::epoch_is_recorded() const {
  return !record_.metrics.empty() && record_.metrics.back().step == state_.step;
}

bool Trainer::epoch_goes_on() const {
  return state_.position < plan_.epoch_samples && !out_of_steps();
}

// The next epoch, or the rest of the one in which a checkpoint stands.
void Trainer::start_epoch() {
  const Stopwatch stopwatch;
  if (epoch_is_recorded()) progress_ = {.epoch = progress_.epoch + 1, .state = {state_.step}};
  if (recipe_.shuffle) {
    train_.set_order(shuffled_order(train_.samples().count, recipe_.seed, progress_.epoch));
  }
  state_.lr = static_cast<float>(plan_.schedule.at(state_.step));
  replica_.backend.upload(backend_state_.get(), &state_, sizeof state_);
  progress_.train_seconds += stopwatch.seconds();
}

void Trainer::step(int slice) {
  const StepPlan plan = options_.reference ? StepPlan{} : StepPlan{true, options_.bucket_floats()};
  replica_.step(train_.samples(), slice, backend_state_.get(), communicator_, optimizer_, plan);
}

// Queues steps for a moment without looking at their results, up to whatever is due next.
void Trainer::train_burst() {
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
  burst_seconds_ = world_.max(stopwatch.seconds()) + 1e-6;
  if (steps > 0) {
    burst_steps_ = 1 + std::llround(kBurstSeconds * static_cast<double>(steps) / burst_seconds_);
  }
  progress_.train_seconds += stopwatch.seconds();
}

Evaluation Trainer::evaluate(const PlacedData& data) {
  const Evaluation result =
      replica_.evaluate(data.samples(), burst_steps_, [this] { stop_if_asked(); });
  if (!std::isfinite(result.loss)) throw SharedError(diverged("the test loss"));
  return result;
}

std::optional<Evaluation> Trainer::validate() {
  return validation_ ? std::optional(evaluate(*validation_)) : std::nullopt;
}

void Trainer::log_step() {
  StepMetrics metrics{progress_.epoch, state_.step, state_.step_loss,
                      plan_.schedule.at(state_.step - 1)};
  progress_.line_is_due = true;  // should the run stop while it evaluates
  if (is_due(options_.eval_every)) {
    metrics.test = evaluate(test_);
    metrics.validation = validate();
  }
  world_.on_root([&] { folder_->append_step(step_line(metrics)); });
  progress_.line_is_due = false;
}

void Trainer::finish_epoch() {
  const Evaluation test = evaluate(test_);
  record_.metrics.push_back({.epoch = progress_.epoch,
                             .step = state_.step,
                             .train_loss = state_.loss_sum / state_.position,
                             .test_loss = test.loss,
                             .test_accuracy = test.accuracy,
                             .lr = plan_.schedule.at(state_.step - 1),
                             .world_size = world_.size(),
                             .device = replica_.backend.device(),
                             .samples_per_second = state_.position / progress_.train_seconds,
                             .train_seconds = progress_.train_seconds,
                             .validation = validate()});
  world_.on_root([&] {
    save_epoch();
    print_line(stdout, epoch_line(record_.metrics.back()));
  });
}

}  // namespace ddp
