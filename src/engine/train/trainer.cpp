#include "engine/train/trainer.h"

#include "engine/core/log.h"
#include "engine/train/loading.h"
#include "engine/train/proven.h"
#include "engine/train/reduce_scatter.h"

namespace ddp {

// A rank that cannot allocate its part tells the others, so each part is made together.
Trainer::Trainer(Parts parts, TrainConfig config, const RunPlan& plan)
    : replica_(parts.device.replica()),
      communicator_(parts.communicator),
      task_(parts.task),
      data_(std::move(parts.data)),
      observer_(parts.observer),
      time_limit_(parts.time_limit),
      config_(std::move(config)),
      run_{plan} {
  const StepConfig& of_step = config_.step;
  world_.together([&] {
    optimizer_ = std::make_unique<Optimizer>(replica_.backend, replica_.model, of_step.update,
                                             optimizer_shards(of_step, world_, replica_.model));
  });
  if (of_step.verify_every != 0)
    verifier_ =
        std::make_unique<Verifier>(replica_, *optimizer_, parts.device.machine(), parts.folder);
  make_with_proven_kernels(world_, replica_.backend, [&] {
    backend_state_ = replica_.backend.make<StepState>();
    const int largest_batch = std::min(plan.global_batch_size, data_.train->count());
    step_.emplace(make_step(replica_, communicator_, *optimizer_, of_step,
                            {.schedule = plan.schedule,
                             .state = backend_state_.get(),
                             .largest_batch = largest_batch}));
  });
  world_.together([&] {
    profiler_ = std::make_unique<Profiler>(replica_, communicator_, config_.trace_file);
    const OptimizerState state(replica_, communicator_, *optimizer_, of_step.shard_optimizer);
    saver_ = std::make_unique<Saver>(replica_, state, config_, run_, parts.folder, verifier_.get(),
                                     times_);
    if (data_.test) test_.emplace(replica_, task_, *data_.test);
    if (data_.validation) validation_.emplace(replica_, task_, *data_.validation);
  });
}

void Trainer::train() try {
  world_.defer_signals();
  times_.turn_to(TimeSplit::training);
  if (run_.progress.line_is_due) log_step();
  while (!run_.is_over()) train_epoch();
  times_.turn_to(TimeSplit::saving);
  saver_->save_model("model.safetensors");
  observer_.on_finish(*this);
} catch (const LoadError& error) {
  if (state_.step > 0) saver_->save_checkpoint();
  throw LoadError(saver_->failed_to_load(error));
} catch (const SharedError&) {
  saver_->finish_before_failing();
  throw;
}

void Trainer::train_epoch() {
  stop_if_asked();
  start_epoch();
  bar_.emplace(run_.plan.steps_per_epoch == 0 ? fmt::format("Epoch {}", run_.epoch()) : "Training");
  while (run_.epoch_goes_on()) {
    train_burst();
    saver_->finish_if_written();
    check_burst();
    if (world_.is_root()) show_progress();
    if (run_.is_due(config_.log_every) || run_.is_due(config_.eval_every)) log_step();
    if (!run_.epoch_goes_on()) break;
    if (run_.is_due(config_.checkpoint_every)) saver_->start_checkpoint();
    stop_if_asked();
  }
  bar_.reset();
  finish_epoch();
}

void Trainer::try_step() {
  start_epoch();
  train_burst();
  check_burst();
}

std::string Trainer::exchange() const {
  return fmt::format("{} through {}", step_->reducer().exchange(), communicator_.name());
}

// The next epoch, or the rest of the one in which a checkpoint stands.
void Trainer::start_epoch() {
  const Stopwatch stopwatch;
  RunProgress& progress = run_.progress;
  if (run_.epoch_is_recorded())
    progress = {.epoch = progress.epoch + 1, .state = {.step = state_.step}};
  epoch_tokens_ = 0;
  earlier_seconds_ = progress.train_seconds;
  if (config_.shuffles) data_.train->shuffle(config_.seed, progress.epoch);
  state_.lr = static_cast<float>(run_.plan.schedule.at(state_.step));
  replica_.backend.upload(backend_state_.get(), &state_, sizeof state_);
  progress.train_seconds += stopwatch.seconds();
}

// Queues a burst: about 0.1 seconds of steps, or fewer if something is due sooner. Only then does
// it look at their results.
void Trainer::train_burst() {
  constexpr double kBurstSeconds = 0.1;
  const Stopwatch stopwatch;
  const int global_batch_size = std::min(run_.plan.global_batch_size, run_.samples_left());
  // An epoch's last batch may be short.
  const bool is_full = global_batch_size == run_.plan.global_batch_size;
  const int at_hand = std::min(run_.samples_left(), data_.train->capacity());
  int64_t steps = std::min<int64_t>({burst_steps_, run_.steps_left(), at_hand / global_batch_size});
  for (const int64_t period : {config_.checkpoint_every, config_.log_every, config_.eval_every,
                               config_.step.verify_every}) {
    if (period != 0) steps = std::min(steps, period - state_.step % period);
  }
  const bool dumps = state_.step < config_.dump_batches;
  steps = profiler_->start_burst(dumps ? 1 : steps, run_.steps_left());
  const double loading = load(static_cast<int>(steps * global_batch_size));
  if (dumps)
    saver_->save_batch(dump_batch(replica_, task_, data_.train->samples(), backend_state_.get(),
                                  global_batch_size));
  if (verifier_ != nullptr)
    verifier_->copy_samples(data_.train->samples(), state_, global_batch_size);
  const Stopwatch computing;
  const int64_t untimed = profiler_->untimed_steps();
  const int64_t replayed = is_full && !config_.step.reference ? untimed : 0;
  const int64_t work = count_tokens(steps, global_batch_size);
  queued_position_ = state_.position;
  communicator_.watch([&] {
    replay_steps(replayed);
    for (int64_t i = replayed; i < steps; ++i) {
      if (i == untimed) profiler_->time_steps();
      step(global_batch_size);
      queued_position_ += global_batch_size;
    }
  });
  state_ = replica_.backend.read(backend_state_.get());

  // All ranks must queue the same number of steps, so all go by the slowest one's clock.
  const double own_seconds = computing.seconds();
  const double slowest = world_.max(own_seconds) + 1e-6;
  burst_seconds_ = slowest + loading;
  steps_samples_per_second_ = static_cast<double>(steps * global_batch_size) / slowest;
  if (is_full) burst_steps_ = 1 + std::llround(kBurstSeconds * steps / slowest);
  run_.progress.train_seconds += stopwatch.seconds();
  const double unwaited = profiler_->end_burst(own_seconds, slowest);
  stragglers_.add(world_, unwaited, slowest, profiler_->is_fresh(), work);
}

// A loss may have diverged because a rank has gone wrong.
void Trainer::check_burst() {
  const bool has_diverged = !std::isfinite(state_.loss_sum);
  if (verifier_ != nullptr && (has_diverged || run_.is_due(config_.step.verify_every))) {
    const Stopwatch stopwatch;
    if (has_diverged) {
      verifier_->find_suspects(state_.step);
    } else {
      verifier_->verify(state_.step);
    }
    run_.progress.train_seconds += stopwatch.seconds();
  }
  if (has_diverged) throw saver_->diverged("the loss");
}

// Returns the seconds that it took. An epoch's first batch always has to be waited for.
double Trainer::load(int samples) {
  const TimeSplit::Interlude waiting(times_, TimeSplit::waiting_for_data);
  const double seconds = load_together(world_, *data_.train, state_.position, samples, state_.step,
                                       [this] { stop_if_asked(); });
  RunProgress& progress = run_.progress;
  progress.data_wait_seconds += seconds;
  if (state_.position == 0 || told_of_slow_loading_ || !world_.is_root()) return seconds;
  late_loading_seconds_ += seconds;
  const double part = progress.data_wait_seconds / (progress.train_seconds + seconds);
  if (burst_seconds_ > 0 && late_loading_seconds_ > 1 && part > 0.25) {
    told_of_slow_loading_ = true;
    note("loading is the bottleneck: {:.0f}% of the training time is spent waiting for data. {}",
         100 * part, data_.train->advice(steps_samples_per_second_));
  }
  return seconds;
}

// The packed rows of all ranks' micro-batches in the next step, or 0 if each has just its own
// tokens.
int Trainer::common_rows() const {
  if (replica_.backend.row_multiple() == 1) return 0;
  return replica_.rows_for(data_.train->tokens_of_step(queued_position_).most);
}

// All ranks get the same number of rows for a step, so they record together, and replay the same
// recordings. NCCL needs that of graphs.
void Trainer::replay_steps(int64_t steps) {
  const int batch = run_.plan.global_batch_size;
  const bool is_packed = data_.train->tokens_of_step(queued_position_).total != 0;
  for (const int64_t at_once = is_packed ? 1 : steps; steps > 0; steps -= at_once) {
    auto& recording = recordings_[common_rows()];
    if (!recording) recording = replica_.backend.record([this, batch] { step(batch); });
    recording(at_once);
    queued_position_ += static_cast<int>(at_once * batch);
  }
}

void Trainer::step(int global_batch_size) {
  step_->run(data_.train->samples(), global_batch_size, *profiler_,
             [this](const MicroBatch& batch) {
               return common_rows() != 0
                          ? common_rows()
                          : replica_.rows_for(data_.train->tokens_in(batch, queued_position_));
             });
}

// Adds the next steps' tokens to the epoch's. Returns this rank's, or else its samples.
int64_t Trainer::count_tokens(int64_t steps, int global_batch_size) {
  const Loader& data = *data_.train;
  if (data.tokens_of_step(state_.position).total == 0)
    return steps *
           rank_batch_size(global_batch_size, world_.rank(), world_.size(), replica_.chunk_size());
  int64_t own = 0;
  for (int position = state_.position; steps > 0; --steps, position += global_batch_size) {
    epoch_tokens_ += data.tokens_of_step(position).total;
    replica_.for_each_micro_batch({}, global_batch_size, [&](const MicroBatch& batch) {
      own += data.tokens_in(batch, position);
    });
  }
  return own;
}

// An epoch of fixed steps may be long, so there the bar shows the whole run, and makes room for a
// line about each logged step.
void Trainer::show_progress() {
  if (run_.plan.steps_per_epoch == 0) {
    bar_->show(state_.position, run_.plan.pass_samples);
  } else if (run_.is_due(config_.log_every)) {
    bar_->erase();
  } else {
    bar_->show(state_.step, run_.plan.schedule.total_steps);
  }
}

void Trainer::log_step() {
  const std::vector<double> terms(std::begin(state_.step_terms), std::end(state_.step_terms));
  StepMetrics metrics{.epoch = run_.epoch(),
                      .step = state_.step,
                      .train_loss = state_.step_loss,
                      .lr = run_.plan.schedule.at(state_.step - 1),
                      .terms = task_.terms(state_.step_loss, terms)};
  run_.progress.line_is_due = true;  // in case the run stops while it evaluates
  if (run_.is_due(config_.eval_every)) {
    metrics.test = test();
    if (validation_) metrics.validation = score(validation_);
  }
  saver_->save_step(metrics);
  run_.progress.line_is_due = false;
  observer_.on_logged_step(*this, metrics);
}

void Trainer::finish_epoch() {
  const auto validation = validation_ ? std::optional(score(validation_)) : std::nullopt;
  const Evaluation result = run_.steps_left() > 0 ? test() : test(observer_.last_test_visitor());
  const double seconds = run_.progress.train_seconds;
  std::vector<double> means(std::begin(state_.term_sums), std::end(state_.term_sums));
  for (double& mean : means) mean /= state_.position;
  LossTerms terms = task_.terms(state_.loss_sum / state_.position, means);
  for (const auto& [name, loss] : result.terms) terms["test_" + name] = loss;
  run_.metrics.push_back({.epoch = run_.epoch(),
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
                          .terms = terms,
                          .test_balanced_accuracy = result.balanced_accuracy});
  EpochMetrics& latest = run_.metrics.back();
  if (epoch_tokens_ > 0)
    latest.tokens_per_second = static_cast<double>(epoch_tokens_) / (seconds - earlier_seconds_);
  latest.is_best = ends_with_new_best(run_.metrics);
  saver_->start_epoch_save([this, metrics = latest] {
    if (bar_) bar_->erase();
    observer_.on_epoch(*this, metrics);
  });
}

// A signal reaches one rank, and clocks differ. So all ranks ask each other at the same step.
void Trainer::stop_if_asked() {
  constexpr int kOutOfTime = 1;  // below every stop signal's number
  // A process that has not yet trained goes on, or a short limit would requeue the job for ever.
  const bool late =
      burst_seconds_ > 0 && time_limit_.is_near(burst_seconds_ + saver_->seconds_to_stop());
  const auto reason =
      static_cast<int>(world_.max(std::max(pending_stop_signal(), late ? kOutOfTime : 0)));
  if (reason == 0) return;
  if (state_.step == 0) throw SharedError(stopped_early());
  bar_.reset();
  times_.turn_to(TimeSplit::saving);
  saver_->save_checkpoint();
  observer_.on_stop(*this);
  throw saver_->stopped(reason == kOutOfTime ? "the time limit" : signal_name(reason));
}

Evaluation Trainer::score(std::optional<Evaluator>& set, const OutputVisitor& visit) {
  if (!set) return {.loss = NAN, .accuracy = NAN};
  const TimeSplit::Interlude evaluating(times_, TimeSplit::evaluating);
  Evaluation result = set->evaluate(
      {.burst = burst_steps_, .pause = [this] { stop_if_asked(); }, .observe = visit});
  if (!std::isfinite(result.loss)) throw saver_->diverged("the test loss");
  return result;
}

}  // namespace ddp
