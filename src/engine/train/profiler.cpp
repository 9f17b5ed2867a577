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

Profiler::Profiler(Replica replica, Communicator& communicator, std::string trace_file)
    : replica_(replica),
      communicator_(communicator),
      trace_file_(std::move(trace_file)),
      queues_all_reduce_(replica.backend.device() == "cuda" && replica.world.size() > 1),
      to_trace_(trace_file_.empty() ? 0 : 5) {}

void Profiler::begin(const Step::Phase& phase, const MicroBatch& batch) {
  using Phase = Step::Phase;
  if (phase.kind == Phase::forward) {
    phase_range_.emplace(replica_.backend, "forward and backward");
    if (batch.is_first && timeline_ != nullptr) phase_start_ = replica_.backend.stamp(*timeline_);
  }
  if (phase.kind == Phase::wait) phase_range_.reset();
  if (phase.kind == Phase::update) phase_range_.emplace(replica_.backend, "update");
  if (phase.kind == Phase::wait || phase.kind == Phase::start_all_reduce) in_collective_.emplace();
}

void Profiler::end(const Step::Phase& phase) {
  using Phase = Step::Phase;
  if (in_collective_) in_all_reduce_ += in_collective_->seconds();
  in_collective_.reset();
  if (phase.kind == Phase::update) phase_range_.reset();
  if (timeline_ == nullptr || phase.kind == Phase::start_all_reduce) return;
  if (phase.kind == Phase::wait) return add_span(kWaiting);
  if (phase.kind == Phase::update) return add_span("update");
  const auto& parameters = replica_.model.layout().parameters();
  if (phase.kind == Phase::forward && phase.final_offset == 0 && parameters.size() > 2)
    return add_span("forward and backward");  // of several layers, as one operation
  const auto layer = std::ranges::upper_bound(parameters, phase.final_offset, {},
                                              &ParameterLayout::Parameter::end);
  add_span(phase.kind == Phase::forward ? "forward, loss and last layer" : "backward",
           layer->name.c_str());
}

void Profiler::add_span(const char* name, const char* layer) {
  const Stamp now = replica_.backend.stamp(*timeline_);
  timeline_->add({name, Timeline::compute, phase_start_, now, layer});
  phase_start_ = now;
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

// The step that is sampled is a burst's last, since its first also waits for late ranks.
int64_t Profiler::untimed_steps() const {
  if (tracing_) return 0;
  return queues_all_reduce_ && until_sample_ <= 0 ? steps_ - 1 : steps_;
}

void Profiler::time_steps() {
  if (!tracing_) until_sample_ = kStepsBetweenSamples;
  timeline_ = tracing_ ? &*trace_ : &sample_.emplace();
}

// The rank that comes last to the all-reduce waits for nobody, so its time there is communication.
// Whatever the others spend beyond that is waiting.
double Profiler::end_burst(double seconds, double slowest) {
  phase_range_.reset();
  burst_range_.reset();
  timeline_ = nullptr;
  if (sample_) sampled_all_reduce_ = 0;
  for (size_t i = 0; sample_ && i < sample_->spans().size(); ++i) {
    const Timeline::Span& span = sample_->spans()[i];
    if (span.name == std::string_view(kWaiting)) sampled_all_reduce_ += span.end() - span.begin();
  }
  sample_.reset();
  if (queues_all_reduce_) in_all_reduce_ = sampled_all_reduce_ * static_cast<double>(steps_);
  const double own = std::min(in_all_reduce_, seconds);
  in_all_reduce_ = 0;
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
    note("trace: {}, in Chrome's trace format", trace_file_);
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
