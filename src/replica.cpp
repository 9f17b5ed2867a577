#include "replica.h"

#include <algorithm>
#include <array>
#include <utility>

#include "data/sampler.h"

namespace ddp {
namespace {

// Calls visit(batch, is_last) on this rank's share of a slice, in batches of at most `most` rows.
// An empty share is one batch of no rows, whose gradients are zeros.
template <class Visit>
void for_each_batch(const World& world, const Samples& data, const StepState* state, int slice,
                    int most, const Visit& visit) {
  const int share = share_of(slice, world.rank(), world.size());
  int done = 0;
  do {
    const int rows = std::min(most, share - done);
    visit(Batch{data, state, world.rank() + done * world.size(), world.size(), rows},
          done + rows == share);
    done += rows;
  } while (done < share);
}

// Cuts a step into phases, if there is a timeline for them.
class Phases {
 public:
  Phases(Backend& backend, Timeline* timeline) : backend_(backend), timeline_(timeline) {
    if (timeline != nullptr) last_ = backend.stamp(*timeline);
  }

  void end(const char* name) {
    if (timeline_ == nullptr) return;
    const Stamp now = backend_.stamp(*timeline_);
    timeline_->add({name, Timeline::compute, std::exchange(last_, now), now});
  }

 private:
  Backend& backend_;
  Timeline* timeline_;
  Stamp last_;
};

std::vector<float> softmax(const float* logits, int classes) {
  std::vector<float> powers(logits, logits + classes);
  const float largest = std::ranges::max(powers);
  double sum = 0;
  for (float& power : powers) sum += power = std::exp(power - largest);
  for (float& power : powers) power = static_cast<float>(power / sum);
  return powers;
}

}  // namespace

PlacedData::PlacedData(Backend& backend, const Dataset& data, const ModelDescription& description)
    : backend_(backend),
      pixels_(backend.place(data.pixels, data.pixel_count())),
      labels_(backend.place(data.labels, data.count * sizeof(int32_t))),
      affine_(backend.make<Affine>(data.channels)) {
  std::vector<Affine> affine(data.channels);
  for (size_t c = 0; c < affine.size(); ++c) {
    const double mean = description.mean[c % description.mean.size()];
    const double deviation = description.deviation[c % description.deviation.size()];
    affine[c] = {static_cast<float>(1 / (255 * deviation)), static_cast<float>(-mean / deviation)};
  }
  backend.upload(affine_.get(), affine.data(), affine.size() * sizeof(Affine));
  samples_ = {.pixels = static_cast<const uint8_t*>(pixels_.get()),
              .labels = static_cast<const int32_t*>(labels_.get()),
              .features = data.features(),
              .scale = affine[0].scale,
              .shift = affine[0].shift,
              .affine = affine_.get()};
  take(file_order(data.count));
}

PlacedData PlacedData::split_off(int count, uint64_t seed) {
  Partition parts = hold_out(count, samples_.count, seed);
  PlacedData held_out = *this;
  held_out.take(std::move(parts.validation));
  take(std::move(parts.train));
  return held_out;
}

void PlacedData::take(std::vector<int32_t> members) {
  members_ = std::move(members);
  order_ = backend_.make<int32_t>(members_.size());
  samples_.order = order_.get();
  samples_.count = static_cast<int>(members_.size());
  set_order(file_order(samples_.count));
}

void PlacedData::set_order(std::vector<int32_t> order) {
  for (int32_t& sample : order) sample = members_[sample];
  backend_.upload(order_.get(), order.data(), order.size() * sizeof(int32_t));
}

void Replica::step(const Samples& data, int slice, StepState* state, Communicator& communicator,
                   Optimizer& optimizer, StepPlan plan) const {
  // With nothing to add to its gradients, plain SGD can update the weights during backward.
  const bool descend = plan.fuse_update && world.size() == 1 && slice <= model.max_rows() &&
                       optimizer.is_plain_sgd() && !model.has_image_layers();
  GradientSink sink{descend ? GradientSink::descend : GradientSink::overwrite, state};
  Phases phases(backend, plan.timeline);

  // Each sample weighs 1 / slice, so the sum over all ranks is the gradient of the mean loss.
  std::span<float> unsent = model.gradients_and_loss();
  for_each_batch(world, data, state, slice, model.max_rows(), [&](const Batch& batch, bool last) {
    const ProfilerRange range(backend, "forward and backward");
    const char* phase = "forward, loss and last layer";
    // Gradients from `offset` on are finished. Once they fill a bucket, their sum can start.
    const auto finished = [&](size_t offset) {
      phases.end(std::exchange(phase, "backward"));
      const size_t ready = unsent.size() - offset;
      if (!last || !plan.sync || ready == 0 || (offset > 0 && ready < plan.bucket_floats)) return;
      communicator.start_sum(&unsent[offset], ready);
      unsent = unsent.first(offset);
    };
    model.backpropagate(batch, 1.0F / static_cast<float>(slice), sink, std::ref(finished));
    sink.mode = GradientSink::accumulate;
  });
  if (!plan.sync) communicator.start_sum(model.loss(), 1);
  communicator.finish_sums();
  phases.end(kWaitingForSums);

  const ProfilerRange range(backend, "update");
  if (!descend) optimizer.step(state);
  backend.advance(optimizer.schedule(), state, slice, model.loss());
  phases.end("update");
}

double Replica::drift() const {
  std::vector<float> own(model.layout().size());
  backend.download(own.data(), model.weights(), own.size() * sizeof(float));
  std::vector<float> roots = world.is_root() ? own : std::vector<float>(own.size());
  world.sum(roots);
  float largest = 0;
  for (size_t i = 0; i < own.size(); ++i) largest = std::max(largest, std::abs(own[i] - roots[i]));
  return world.max(largest);
}

void Replica::share_buffers() const {
  const std::span<float> buffers = model.buffers();
  if (buffers.empty() || world.size() == 1) return;
  std::string bytes(buffers.size_bytes(), '\0');
  backend.download(bytes.data(), buffers.data(), bytes.size());
  world.broadcast(bytes);
  backend.upload(buffers.data(), bytes.data(), bytes.size());
}

Evaluation Replica::evaluate(const Samples& data, const EvaluationPlan& plan) const {
  const ProfilerRange range(backend, "evaluation");
  share_buffers();
  const auto start = backend.make<StepState>();
  const auto total = backend.make<Score>();
  const int64_t slice = std::min<int64_t>(plan.burst * model.max_rows(), data.count) * world.size();
  Score own;
  for (Samples rest = data; rest.count > 0;) {
    if (rest.count < data.count) plan.pause();
    const auto taken = static_cast<int>(std::min<int64_t>(slice, rest.count));
    for_each_batch(world, rest, start.get(), taken, model.max_rows(),
                   [&](const Batch& batch, bool /*last*/) {
                     const Matrix logits = model.score(batch, total.get());
                     if (!plan.observe || batch.rows == 0) return;
                     std::vector<float> host(logits.size());
                     backend.download(host.data(), logits.data, host.size() * sizeof(float));
                     for (int r = 0; r < batch.rows; ++r) {
                       plan.observe(data.count - rest.count + batch.first + r * batch.stride,
                                    softmax(&host[r * logits.stride()], logits.cols));
                     }
                   });
    own = backend.read(total.get());
    rest.order += taken;
    rest.count -= taken;
  }
  // Ranks add up counts, not averages, since their shares differ.
  std::array<double, 2> sums{own.loss_sum, own.correct};
  world.sum(sums);
  return {sums[0] / data.count, sums[1] / data.count};
}

}  // namespace ddp
