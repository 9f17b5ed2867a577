#include "engine/train/trainer.h"

#include "engine/core/log.h"
#include "engine/train/batch_dump.h"
#include "engine/train/loading.h"
#include "engine/train/reduce_scatter.h"

namespace ddp {
namespace {

std::unique_ptr<Reducer> choose_reducer(const Replica& replica, Communicator& communicator,
                                        Optimizer& optimizer, const Options& options,
                                        int global_batch_size) {
  Model& model = replica.model;
  const int ranks = replica.world.size();
  const PlainReducer plain(model, communicator, optimizer);
  if (options.no_sync) return std::make_unique<UnsyncedReducer>(plain, model.loss_floats());
  if (options.scatters())
    return std::make_unique<ScatteringReducer>(replica, communicator, optimizer, options);
  if (options.reference) return std::make_unique<PlainReducer>(plain);
  // Averaging would spread one rank's wrong weight to all, where no comparison could find it.
  if (optimizer.is_plain_sgd() && options.verify_every == 0 && model.can_fuse_sgd() &&
      rank_batch_size(global_batch_size, 0, ranks) <= model.micro_batch_size()) {
    std::function<void()> average = [] {};
    if (ranks > 1)
      average =
          communicator.prepare_average(model.weights_memory(), model.layout().size(), model.loss());
    if (average) {
      model.fuse_sgd();
      return std::make_unique<FusedSgdReducer>(ranks, std::move(average));
    }
  }
  return std::make_unique<OverlappingReducer>(
      plain, options.bucket_floats().value_or(communicator.usual_bucket(model.layout().size())));
}

}  // namespace

void Trainer::run() try {
  world_.defer_signals();
  if (run_.progress.line_is_due) log_step();
  while (!run_.is_over()) {
    stop_if_asked();
    start_epoch();
    Progress bar(run_.plan.interval == 0 ? fmt::format("Epoch {}", run_.epoch()) : "Training");
    while (run_.epoch_goes_on()) {
      train_burst();
      check_burst();
      if (world_.is_root()) show(bar);
      if (run_.is_due(options_.log_every) || run_.is_due(options_.eval_every)) log_step();
      if (!run_.epoch_goes_on()) break;
      if (run_.is_due(options_.checkpoint_every)) saver_.save_checkpoint();
      stop_if_asked();
    }
    bar.erase();
    finish_epoch();
  }
  saver_.save_model();
  if (!answers_) {  // the run had finished before
    if (saver_.has_final_report()) return;
    test_keeping_answers();
  }
  save_report();
} catch (const LoadError& error) {
  if (state_.step > 0) saver_.save_checkpoint();
  throw saver_.starved(error);
}

void Trainer::try_step() {
  start_epoch();
  train_burst();
  check_burst();
}

std::string Trainer::exchange() const {
  const bool averages = dynamic_cast<const FusedSgdReducer*>(&profiler_.inner()) != nullptr;
  return fmt::format("{} through {}",
                     options_.no_sync ? "only the loss is all-reduced"
                     : options_.shard_optimizer
                         ? "gradients are reduce-scattered and weights all-gathered"
                     : averages ? "weights are averaged"
                                : "gradients are all-reduced",
                     communicator_.name());
}

// The next epoch, or the rest of the one in which a checkpoint stands.
void Trainer::start_epoch() {
  const Stopwatch stopwatch;
  RunProgress& progress = run_.progress;
  if (run_.epoch_is_recorded()) progress = {.epoch = progress.epoch + 1, .state = {state_.step}};
  if (!recipe_.no_shuffle) data_.train->shuffle(recipe_.seed, progress.epoch);
  state_.lr = static_cast<float>(run_.plan.schedule.at(state_.step));
  replica_.backend.upload(backend_state_.get(), &state_, sizeof state_);
  progress.train_seconds += stopwatch.seconds();
}

// Queues steps for a moment without looking at their results, up to whatever is due next.
void Trainer::train_burst() {
  constexpr double kBurstSeconds = 0.1;
  const Stopwatch stopwatch;
  const int global_batch_size = std::min(recipe_.global_batch_size, run_.samples_left());
  const bool is_full =
      global_batch_size == recipe_.global_batch_size;  // an epoch's last may be short
  int64_t steps = std::min<int64_t>(
      burst_steps_, std::min(run_.samples_left(), data_.train->capacity()) / global_batch_size);
  for (const int64_t period : {recipe_.max_steps, options_.checkpoint_every, options_.log_every,
                               options_.eval_every, options_.verify_every}) {
    if (period != 0) steps = std::min(steps, period - state_.step % period);
  }
  const bool dumps = state_.step < options_.dump_batches;
  steps = profiler_.start_burst(dumps ? 1 : steps, run_.steps_left());
  const double loading = load(static_cast<int>(steps * global_batch_size));
  if (dumps)
    saver_.save_batch(dump_batch(replica_, task_, data_.train->samples(), backend_state_.get(),
                                 global_batch_size));
  if (verifier_ != nullptr)
    verifier_->copy_samples(data_.train->samples(), state_, global_batch_size);
  const Stopwatch computing;
  const int64_t untimed = profiler_.untimed_steps();
  const int64_t replayed = is_full && !options_.reference ? untimed : 0;
  communicator_.watch([&] {
    replay_steps_(replayed);
    for (int64_t i = replayed; i < steps; ++i) {
      if (i == untimed) profiler_.time_steps();
      step(global_batch_size);
    }
  });
  state_ = replica_.backend.read(backend_state_.get());

  // All ranks must queue the same number of steps, so all go by the slowest one's clock.
  const double own_seconds = computing.seconds();
  const double slowest = world_.max(own_seconds) + 1e-6;
  burst_seconds_ = slowest + loading;
  if (is_full) burst_steps_ = 1 + std::llround(kBurstSeconds * steps / slowest);
  run_.progress.train_seconds += stopwatch.seconds();
  const double unwaited = profiler_.end_burst(own_seconds, slowest);
  stragglers_.add(
      world_, unwaited, slowest, profiler_.is_fresh(),
      rank_batch_size(recipe_.global_batch_size, world_.rank(), world_.size(), replica_.dealt()));
}

// A loss may have diverged because a rank has gone wrong.
void Trainer::check_burst() {
  const bool has_diverged = !std::isfinite(state_.loss_sum);
  if (verifier_ != nullptr && (has_diverged || run_.is_due(options_.verify_every))) {
    const Stopwatch stopwatch;
    has_diverged ? verifier_->find_suspects(state_.step) : verifier_->verify(state_.step);
    run_.progress.train_seconds += stopwatch.seconds();
  }
  if (has_diverged) throw saver_.diverged("the loss");
}

// Returns the seconds that it took. An epoch's first batch always has to be waited for.
double Trainer::load(int samples) {
  const double seconds = load_together(world_, *data_.train, state_.position, samples, state_.step,
                                       [this] { stop_if_asked(); });
  RunProgress& progress = run_.progress;
  progress.data_wait_seconds += seconds;
  if (state_.position == 0 || told_of_slow_loading_ || !world_.is_root()) return seconds;
  late_loading_seconds_ += seconds;
  const double part = progress.data_wait_seconds / (progress.train_seconds + seconds);
  if ((told_of_slow_loading_ = late_loading_seconds_ > 1 && part > 0.25)) {
    note("loading is the bottleneck: {:.0f}% of the training time is spent waiting for data. {}",
         100 * part, data_.train->advice());
  }
  return seconds;
}

void Trainer::step(int global_batch_size) {
  replica_.step(data_.train->samples(), global_batch_size, backend_state_.get(), profiler_,
                run_.plan.schedule);
}

// Where evaluations are far apart, the logged steps show how the run goes.
void Trainer::show(Progress& bar) const {
  if (run_.plan.interval == 0) return bar.show(state_.position, run_.plan.epoch_samples);
  if (!run_.is_due(options_.log_every))
    return bar.show(state_.step, run_.plan.schedule.total_steps);
  bar.erase();
  note("step {} of {}, loss: {:.4f}{}", state_.step, run_.plan.schedule.total_steps,
       state_.step_loss, terms_text(task_.terms(state_.step_loss, state_.step_terms[0])));
}

void Trainer::log_step() {
  StepMetrics metrics{run_.epoch(), state_.step, state_.step_loss,
                      run_.plan.schedule.at(state_.step - 1)};
  metrics.terms = task_.terms(state_.step_loss, state_.step_terms[0]);
  run_.progress.line_is_due = true;  // should the run stop while it evaluates
  if (run_.is_due(options_.eval_every)) {
    metrics.test = test(data_.test.get());
    if (data_.validation) metrics.validation = test(data_.validation.get());
  }
  saver_.save_step(metrics);
  run_.progress.line_is_due = false;
}

void Trainer::finish_epoch() {
  const auto validation =
      data_.validation ? std::optional(test(data_.validation.get())) : std::nullopt;
  const Evaluation result = run_.steps_left() > 0 ? test(data_.test.get()) : test_keeping_answers();
  const double seconds = run_.progress.train_seconds;
  LossTerms terms =
      task_.terms(state_.loss_sum / state_.position, state_.term_sums[0] / state_.position);
  for (const auto& [name, loss] : result.terms) terms["test_" + name] = loss;
  run_.record.metrics.push_back({.epoch = run_.epoch(),
                                 .step = state_.step,
                                 .train_loss = state_.loss_sum / state_.position,
                                 .test_loss = result.loss,
                                 .test_accuracy = result.accuracy,
                                 .lr = run_.plan.schedule.at(state_.step - 1),
                                 .world_size = world_.size(),
                                 .device = replica_.backend.device(),
                                 .samples_per_second = state_.position / seconds,
                                 .train_seconds = seconds,
                                 .validation = validation,
                                 .test_top5 = result.top5,
                                 .data_wait_seconds = run_.progress.data_wait_seconds,
                                 .terms = terms});
  std::string line = epoch_line(run_.record.metrics.back());
  if (options_.no_sync) line += fmt::format(", Drift: {:.4f}", drift(replica_));
  saver_.save_epoch();
  world_.on_root([&] { print_line(stdout, line); });
}

// A signal reaches one rank, and clocks differ. So all ranks ask each other at the same step.
void Trainer::stop_if_asked() {
  constexpr int kOutOfTime = 1;  // below every stop signal's number
  // A process that has not yet trained goes on, or a short limit would requeue the job for ever.
  const bool late =
      burst_seconds_ > 0 && time_limit_.is_near(burst_seconds_ + 2 * saver_.longest_save());
  const auto reason =
      static_cast<int>(world_.max(std::max(pending_stop_signal(), late ? kOutOfTime : 0)));
  if (reason == 0) return;
  if (state_.step == 0) throw SharedError(stopped_early());
  saver_.save_checkpoint();
  save_report();
  throw saver_.stopped(reason == kOutOfTime ? "the time limit" : signal_name(reason));
}

void Trainer::save_report() {
  Report report{run_.record, state_.step, options_.command_line, profiler_.gather_times(),
                {},          answers_};
  task_.illustrate(report);
  saver_.save_report(report);
}

Evaluation Trainer::test(Loader* data, EvaluationPlan plan) {
  if (data == nullptr) return {NAN, NAN};
  plan.burst = burst_steps_;
  plan.pause = [this] { stop_if_asked(); };
  Evaluation result = evaluate(replica_, task_, *data, plan);
  if (!std::isfinite(result.loss)) throw saver_.diverged("the test loss");
  return result;
}

// A rank fills in the answers for its own samples, so the all-reduce has all.
Evaluation Trainer::test_keeping_answers() {
  std::vector<float> table(task_.has_answers() ? 2 * static_cast<size_t>(data_.test->count()) : 0);
  const auto keep = [&](size_t i, std::span<const float> output) {
    const auto [guess, probability] = task_.answer(output);
    table[2 * i] = static_cast<float>(guess);
    table[2 * i + 1] = probability;
  };
  Evaluation result =
      table.empty() ? test(data_.test.get()) : test(data_.test.get(), {.observe = keep});
  if (!table.empty()) world_.all_reduce(table);
  answers_.emplace();
  for (size_t i = 0; i < table.size(); i += 2)
    answers_->push_back({static_cast<int32_t>(table[i]), table[i + 1]});
  return result;
}

Trainer::Trainer(Replica replica, Communicator& communicator, const Task& task, Loaders data,
                 Run run, Options options, TimeLimit time_limit, RunFolder* folder,
                 Optimizer& optimizer, Verifier* verifier)
    : replica_(replica),
      communicator_(communicator),
      task_(task),
      data_(std::move(data)),
      options_(std::move(options)),
      time_limit_(time_limit),
      run_(std::move(run)),
      backend_state_(replica.backend.make<StepState>()),
      verifier_(verifier),
      profiler_(choose_reducer(replica, communicator, optimizer, options_,
                               std::min(recipe_.global_batch_size, data_.train->count())),
                replica, communicator, options_.trace),
      saver_(replica, {replica, communicator, optimizer, options_.shard_optimizer}, run_, folder,
             verifier),
      replay_steps_(replica.backend.record([this] { step(recipe_.global_batch_size); })) {
  if (run_.plan.interval != 0) options_.eval_every = 0;  // which has become that
}

}  // namespace ddp
