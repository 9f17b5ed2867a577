#include "engine/train/evaluation.h"

#include <utility>

#include "engine/train/broadcast.h"
#include "engine/train/loading.h"
#include "engine/train/profiler.h"

namespace ddp {

Evaluator::Evaluator(const Replica& replica, const Task& task, Loader& data)
    : replica_(replica),
      task_(task),
      data_(data),
      state_(backend_.make<StepState>()),
      scores_(backend_.make<Sums>(model_.scores())),
      totals_(backend_.make<Sums>(model_.scores())) {
  if (task.has_classes() && model_.output_of({}).area() == 1)
    marks_ = backend_.make<int32_t>(data.count());
}

Evaluation Evaluator::evaluate(const EvaluationPlan& plan) {
  World& world = replica_.world;
  const ProfilerRange range(backend_, "evaluation");
  // Batch norm's running statistics are the one thing in which replicas differ. Rank 0's count.
  broadcast(world, backend_, model_.buffers());
  std::vector<Sums> sums(model_.scores());
  backend_.upload(totals_.get(), sums.data(), sums.size() * sizeof(Sums));

  const int64_t batch = model_.evaluation_batch_size();
  const int64_t batches = std::max<int64_t>(plan.burst * model_.micro_batch_size() / batch, 1);
  const auto burst =
      static_cast<int64_t>(world.max(static_cast<double>(batches * batch))) * world.size();
  const auto at_once = static_cast<int>(std::min<int64_t>(batch * world.size(), data_.count()));
  for (int done = 0; done < data_.count();) {
    if (done > 0) plan.pause();
    const auto count =
        static_cast<int>(std::min<int64_t>({burst, data_.capacity(), data_.count() - done}));
    load_together(world, data_, done, count, /*step=*/0, plan.pause);
    const StepState start{.position = done};
    backend_.upload(state_.get(), &start, sizeof start);
    int position = done;
    replica_.for_each_micro_batch(
        {.samples = data_.samples(), .state = state_.get(), .first = done, .scores = scores_.get()},
        count, [&](MicroBatch own) {
          own.rows = replica_.rows_for(data_.tokens_in(own, /*done=*/0));
          score(own, position, at_once);
          if (!own.is_last) position += at_once;
          if (plan.observe && own.size > 0) keep_output(own, plan.observe);
        });
    hand_out_outputs(plan.observe);
    backend_.download(sums.data(), totals_.get(), sums.size() * sizeof(Sums));
    done += count;
  }
  // Ranks add up counts, not averages, since they have different numbers of samples.
  world.all_reduce(std::span(&sums[0].first, 2 * sums.size()));
  Evaluation result = task_.metrics(sums, data_.count());
  if (marks_) score_classes(result);
  return result;
}

void Evaluator::score_classes(Evaluation& result) const {
  std::vector<int32_t> marks(data_.count());
  backend_.download(marks.data(), marks_.get(), marks.size() * sizeof(int32_t));
  std::vector<Sums> sums(model_.output_of({}).cols());
  for (int32_t& mark : marks) {
    if (mark != 0) sums.at(std::abs(mark) - 1) += {1, mark > 0 ? 1.0 : 0.0};
    mark = 0;  // next time, the sample may be another rank's
  }
  if (replica_.world.size() > 1)
    backend_.upload(marks_.get(), marks.data(), marks.size() * sizeof(int32_t));
  replica_.world.all_reduce(std::span(&sums[0].first, 2 * sums.size()));

  double recalls = 0;
  int present = 0;
  result.classes.reserve(sums.size());
  for (const auto& [count, correct] : sums) {
    result.classes.push_back({std::llround(count), std::llround(correct)});
    recalls += count > 0 ? correct / count : 0;
    present += count > 0 ? 1 : 0;
  }
  result.balanced_accuracy = recalls / present;
}

// The device moves its own position on, so that one recording serves many micro-batches.
void Evaluator::score(MicroBatch batch, int position, int samples_of_all_ranks) {
  batch.first -= position;
  const AdvanceEvaluation advance{.state = state_.get(),
                                  .samples = samples_of_all_ranks,
                                  .scores = scores_.get(),
                                  .totals = totals_.get(),
                                  .count = model_.scores(),
                                  .is_reproducible = replica_.is_reproducible};
  const auto work = [this, batch, advance] {
    const Tensor output = model_.evaluate(batch);
    if (marks_) backend_.run(MarkAnswers{batch, output, marks_.get()});
    backend_.run(advance);
  };
  // One launch gains nothing from a recording, and rows that are not rounded up would need many.
  if (model_.evaluation_list().ops.size() == 1 || backend_.row_multiple() == 1) return work();
  // Only a kind of micro-batch that comes again is worth recording.
  const auto [known, is_new] = recordings_.try_emplace({batch.first, batch.size, batch.rows});
  if (is_new) return work();
  auto& recording = known->second;
  if (!recording) recording = backend_.record(work);
  recording(1);
}

// Outputs gather on the device, since each download waits for it.
void Evaluator::keep_output(const MicroBatch& batch, const OutputVisitor& observe) {
  constexpr size_t kUsualRoom = 1 << 20;
  const Tensor output = model_.output_of(batch);
  const size_t floats = output.size();
  const auto used = [&] {
    return kept_.empty() ? 0 : kept_.back().offset + kept_.back().values.size();
  };
  if (used() + floats > room_) hand_out_outputs(observe);
  if (floats > room_) {
    room_ = std::max(floats, std::min(kUsualRoom, floats * (data_.count() / batch.size + 1)));
    outputs_ = backend_.make<float>(room_);
  }
  Tensor copy = output;
  copy.data = outputs_.get() + used();
  backend_.run(Cast{output, copy});
  kept_.push_back({batch.first, batch.stride, batch.size, output, used()});
}

void Evaluator::hand_out_outputs(const OutputVisitor& observe) {
  if (kept_.empty()) return;
  std::vector<float> host(kept_.back().offset + kept_.back().values.size());
  backend_.download(host.data(), outputs_.get(), host.size() * sizeof(float));
  for (auto [first, stride, size, values, offset] : std::exchange(kept_, {})) {
    values.data = &host[offset];
    for (int n = 0; n < size; ++n)
      observe(first + n * stride, std::span(values.pixel(n, 0, 0), values.cols()));
  }
}

double drift(const Replica& replica) {
  const auto [world, backend, model, is_reproducible] = replica;
  std::vector<float> own(model.layout().size());
  backend.download(own.data(), model.weights(), own.size() * sizeof(float));
  std::vector<float> roots = world.is_root() ? own : std::vector<float>(own.size());
  world.all_reduce(roots);
  float largest = 0;
  for (size_t i = 0; i < own.size(); ++i) largest = std::max(largest, std::abs(own[i] - roots[i]));
  return world.max(largest);
}

}  // namespace ddp
