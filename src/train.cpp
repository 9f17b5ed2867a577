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
  save_end();
}

Trainer::Trainer(Replica replica, Communicator& communicator, const Splits& data, RunRecord record,
                 TrainOptions options, RunFolder* folder)
    : replica_(replica),
      profiler_(replica, communicator, options.trace),
      record_(std::move(record)),
      options_(std::move(options)),
      folder_(folder),
      plan_(recipe_, data.train.count),
      optimizer_(replica.backend, replica.model, update_rule_of(recipe_), plan_.schedule),
      train_(replica.backend, data.train, record_.description),
      test_images_(data.test),
      test_(replica.backend, data.test, record_.description),
      backend_state_(replica.backend.make<StepState>()) {
  if (plan_.held_out != 0) validation_.emplace(train_.split_off(plan_.held_out, recipe_.seed));
  full_step_ = [this] { step(recipe_.global_batch_size); };
  if (!options_.reference) full_step_ = replica.backend.record(full_step_);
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

void Trainer::step(int slice, Timeline* timeline) {
  const StepPlan plan{.fuse_update = !options_.reference,
                      .bucket_floats = options_.reference ? SIZE_MAX : options_.bucket_floats(),
                      .sync = !options_.no_sync,
                      .timeline = timeline};
  replica_.step(train_.samples(), slice, backend_state_.get(), profiler_, optimizer_, plan);
}

// Queues steps for a moment without looking at their results, up to whatever is due next.
void Trainer::train_burst() {
  const Stopwatch stopwatch;
  const ProfilerRange range(replica_.backend, "training steps");
  const int left = plan_.epoch_samples - state_.position;
  int64_t steps = std::min<int64_t>(burst_steps_, left / recipe_.global_batch_size);
  for (const int64_t period :
       {recipe_.max_steps, options_.checkpoint_every, options_.log_every, options_.eval_every}) {
    if (period != 0) steps = std::min(steps, period - state_.step % period);
  }
  steps = profiler_.start_burst(steps, plan_.schedule.total_steps - state_.step);
  profiler_.watch([&] {
    for (int64_t i = 0; i < steps; ++i) {
      Timeline* timeline = profiler_.timeline_for(i);
      timeline == nullptr ? full_step_() : step(recipe_.global_batch_size, timeline);
    }
    if (steps == 0) step(left, profiler_.timeline_for(0));  // the epoch's last, short slice
  });
  state_ = replica_.backend.read(backend_state_.get());

  // All ranks must queue the same number of steps, so all go by the slowest one's clock.
  const double own_seconds = stopwatch.seconds();
  burst_seconds_ = world_.max(own_seconds) + 1e-6;
  if (steps > 0) {
    burst_steps_ = 1 + std::llround(kBurstSeconds * static_cast<double>(steps) / burst_seconds_);
  }
  progress_.train_seconds += stopwatch.seconds();
  profiler_.end_burst(own_seconds, burst_seconds_);
}

Evaluation Trainer::evaluate(const PlacedData& data, EvaluationPlan plan) {
  plan.burst = burst_steps_;
  plan.pause = [this] { stop_if_asked(); };
  const Evaluation result = replica_.evaluate(data.samples(), plan);
  if (!std::isfinite(result.loss)) throw SharedError(diverged("the test loss"));
  return result;
}

// Tests, and keeps each answer. A rank fills in its own samples, so the sum has all.
Evaluation Trainer::evaluate_for_report() {
  std::vector<float> table(2 * static_cast<size_t>(test_images_.count));
  const auto keep = [&](size_t i, const std::vector<float>& probabilities) {
    const auto likeliest = std::ranges::max_element(probabilities);
    table[2 * i] = static_cast<float>(likeliest - probabilities.begin());
    table[2 * i + 1] = *likeliest;
  };
  const Evaluation result = evaluate(test_, {.observe = keep});
  world_.sum(table);
  for (size_t i = 0; i < table.size(); i += 2)
    answers_.push_back({static_cast<int32_t>(table[i]), table[i + 1]});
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
  const std::optional<Evaluation> validation = validate();
  const Evaluation test = out_of_steps() ? evaluate_for_report() : evaluate(test_);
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
                             .validation = validation});
  const std::string drift =
      options_.no_sync ? fmt::format(", Drift: {:.4f}", replica_.drift()) : "";
  world_.on_root([&] {
    save_epoch();
    print_line(stdout, epoch_line(record_.metrics.back()) + drift);
  });
}

}  // namespace ddp
