#include "engine/train/profiler.h"

#include <nlohmann/json.hpp>

#include "engine/core/log.h"
#include "engine/launch/host.h"

namespace ddp {
namespace {

constexpr std::string_view kTraceStart = "{\"traceEvents\": [\n";

}  // namespace

bool is_a_trace(const OpenFile& file) {
  return file.size > kTraceStart.size() && file.text(0, kTraceStart.size()) == kTraceStart;
}

constexpr const char* kWaiting = "waiting for the all-reduce";

Profiler::Profiler(std::unique_ptr<Reducer> inner, Replica replica, Communicator& communicator,
                   std::string trace_file)
    : inner_(std::move(inner)),
      replica_(replica),
      communicator_(communicator),
      trace_file_(std::move(trace_file)),
      queues_all_reduce_(replica.backend.device() == "cuda" && replica.world.size() > 1),
      to_trace_(trace_file_.empty() ? 0 : 5) {}

void Profiler::start_micro_batch(bool is_first, bool is_last) {
  batch_range_.emplace(replica_.backend, "forward and backward");
  if (is_first && timeline_ != nullptr) phase_start_ = replica_.backend.stamp(*timeline_);
  in_backward_ = false;
  inner_->start_micro_batch(is_first, is_last);
}

void Profiler::finished(size_t offset) {
  const bool in_backward = std::exchange(in_backward_, true);
  if (timeline_ != nullptr) {
    const auto& parameters = replica_.model.layout().parameters();
    const auto first =
        std::ranges::upper_bound(parameters, offset, {}, &ParameterLayout::Parameter::end);
    end_phase(in_backward ? "backward" : "forward, loss and last layer", first->name.c_str());
  }
  if (!reduces_) return;
  const Stopwatch stopwatch;
  inner_->finished(offset);
  in_all_reduce_ += stopwatch.seconds();
}

void Profiler::all_reduce() {
  batch_range_.reset();
  if (reduces_) {
    const Stopwatch stopwatch;
    inner_->all_reduce();
    in_all_reduce_ += stopwatch.seconds();
  }
  end_phase(kWaiting);
}

void Profiler::update(const StepState* state) {
  const ProfilerRange range(replica_.backend, "update");
  inner_->update(state);
  end_phase("update");
}

void Profiler::end_phase(const char* name, const char* layer) {
  if (timeline_ == nullptr) return;
  const Stamp now = replica_.backend.stamp(*timeline_);
  timeline_->add({name, Timeline::compute, std::exchange(phase_start_, now), now, layer});
}

int64_t Profiler::start_burst(int64_t steps, int64_t steps_left) {
  burst_range_.emplace(replica_.backend, "training steps");
  if (steps_left <= to_trace_) untraced_ = 0;
  tracing_ = to_trace_ > 0 && untraced_ == 0;
  if (to_trace_ > 0) steps = std::min(steps, tracing_ ? to_trace_ : untraced_);
  steps_ = steps;
  if (tracing_) {
    if (!trace_) {
      replica_.world.max(0);  // a barrier, so that the ranks' clocks start together
      trace_.emplace();
    }
    to_trace_ = steps_ >= steps_left ? 0 : to_trace_ - steps_;
    communicator_.trace_into(&*trace_);
  } else {
    untraced_ = std::max<int64_t>(untraced_ - steps_, 0);
    until_sample_ -= steps_;
  }
  return steps;
}

// A sample is a burst's last step, since its first also waits for the ranks to fall into step.
int64_t Profiler::untimed_steps() const {
  if (tracing_) return 0;
  return queues_all_reduce_ && until_sample_ <= 0 ? steps_ - 1 : steps_;
}

void Profiler::time_steps() {
  if (!tracing_) until_sample_ = kStepsBetweenSamples;
  timeline_ = tracing_ ? &*trace_ : &sample_.emplace();
}

// The rank that comes last to the all-reduce waits for nobody, so its time there is communication.
// What another has more is waiting.
double Profiler::end_burst(double seconds, double slowest) {
  burst_range_.reset();
  timeline_ = nullptr;
  for (size_t i = 0; sample_ && i < sample_->spans().size(); ++i) {
    const Timeline::Span& span = sample_->spans()[i];
    if (span.name == std::string_view(kWaiting)) sampled_all_reduce_ = span.end() - span.begin();
  }
  sample_.reset();
  if (queues_all_reduce_) in_all_reduce_ = sampled_all_reduce_ * static_cast<double>(steps_);
  const double own = std::min(std::exchange(in_all_reduce_, 0), seconds);
  const double least = -replica_.world.max(-own);
  times_.compute += seconds - own;
  times_.communication += least;
  times_.waiting += own - least + std::max(slowest - seconds, 0.0);

  if (tracing_) communicator_.trace_into(nullptr);
  if (tracing_ && to_trace_ == 0) write_trace();
  return seconds - own;
}

// Chrome's format: a rank is a process, a lane a thread, and times are in microseconds.
void Profiler::write_trace() const {
  using nlohmann::json;
  World& world = replica_.world;
  std::vector<std::string> events;
  const auto add = [&](const char* kind, const char* name, int lane, json event) {
    event.update({{"ph", kind},
                  {"name", name},
                  {"pid", world.rank() + 1},
                  {"tid", 2 * world.rank() + 1 + lane}});
    events.push_back(event.dump(-1, ' ', false, json::error_handler_t::replace));
  };
  const auto named = [](const std::string& name) { return json{{"args", {{"name", name}}}}; };
  add("M", "process_name", 0, named(fmt::format("rank {} on {}", world.rank(), host_name())));
  add("M", "thread_name", Timeline::compute, named("compute"));
  add("M", "thread_name", Timeline::communication, named("communication"));
  for (const Timeline::Span& span : trace_->spans()) {
    const auto begin = std::llround(1e9 * span.begin());
    json about{{"rank", world.rank()}, {"host", host_name()}};
    if (const std::string name = span.parameter != nullptr ? span.parameter : ""; !name.empty())
      about["layer"] = name.ends_with(".weight") || name.ends_with(".bias")
                           ? name.substr(0, name.rfind('.'))
                           : name;
    add("X", span.name, span.lane,
        {{"args", about},
         {"ts", begin / 1e3},
         {"dur", (std::llround(1e9 * span.end()) - begin) / 1e3}});
  }
  const std::vector<std::string> ranks = world.gather(fmt::format("{}", fmt::join(events, ",\n")));
  world.on_root([&] {
    write_file(trace_file_, fmt::format("{}{}\n]}}\n", kTraceStart, fmt::join(ranks, ",\n")));
    note("trace: {}, for ui.perfetto.dev", trace_file_);
  });
}

std::vector<RankTimes> Profiler::gather_times() const {
  World& world = replica_.world;
  std::vector<double> all(3 * world.size());
  std::ranges::copy(std::array{times_.compute, times_.communication, times_.waiting},
                    &all[3 * world.rank()]);
  world.all_reduce(all);
  std::vector<RankTimes> ranks;
  for (const std::string& host : world.gather(host_name())) {
    const double* own = &all[3 * ranks.size()];
    ranks.push_back({host, own[0], own[1], own[2]});
  }
  return ranks;
}

}  // namespace ddp
