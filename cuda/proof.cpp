#include "cuda/proof.h"

#include <cmath>
#include <map>

#include "engine/core/random.h"

namespace ddp::cuda {
namespace {

// The host's copies of a list's arrays.
using Arrays = std::map<const void*, std::vector<float>>;

// Activations have no array before a list's buffers are assigned.
const void* array_of(const Tensor& tensor) {
  const Storage& storage = Storage::of(tensor);
  return storage.array != nullptr ? static_cast<const void*>(storage.array) : &storage;
}

// A list's tensor in one of the proof's arrays.
Tensor within(void* array, Tensor tensor) {
  const Storage& storage = Storage::of(tensor);
  if (storage.per_sample) tensor.shape[0] = Proof::kBatch;
  tensor.data = static_cast<char*>(array) + storage.offset * tensor.element_bytes();
  return tensor;
}

void draw_weights(const Tensor& weights, uint64_t index) {
  const Random random(/*seed=*/0, Purpose::weights, index);
  const float bound = 2 / std::sqrt(static_cast<float>(weights.cols()));
  for (int r = 0; r < weights.rows(); ++r) {
    for (int c = 0; c < weights.cols(); ++c)
      weights[r][c] = bound * (2 * random.uniform(r * weights.cols() + c) - 1);
  }
}

// Parameters are random, and all else is zero.
Arrays seeded_arrays(Ops ops) {
  Arrays arrays;
  for (Op& op : ops) {
    for (const Signature::Argument& argument : op.signature()) {
      const Tensor& tensor = *argument.tensor;
      const Storage& storage = Storage::of(tensor);
      std::vector<float>& array = arrays[array_of(tensor)];
      const size_t end =
          storage.offset +
          tensor.slice(0, storage.per_sample ? Proof::kBatch : tensor.count()).size();
      if (end <= array.size()) continue;
      array.resize(end);
      if (storage.end != 0 && argument.access == Signature::kRead)
        draw_weights(within(array.data(), tensor), storage.offset);
    }
  }
  return arrays;
}

// Those arrays and some random samples, in one backend's memory.
class SeededProblem {
 public:
  // The batch is rank 1's of two ranks'.
  SeededProblem(Backend& backend, const Arrays& start, const Gather& gather, int classes)
      : backend_(backend), start_(start) {
    constexpr int kCount = 2 * Proof::kSteps * Proof::kBatch;
    const Random random(/*seed=*/0, Purpose::synthetic, 0);
    std::vector<uint8_t> pixels(size_t{kCount} * gather.x.cols());
    for (size_t i = 0; i < pixels.size(); ++i) pixels[i] = random.bits(i);
    std::vector<int32_t> labels(kCount), order(kCount), slots(kCount);
    for (int i = 0; i < kCount; ++i) {
      labels[i] = random.below(i, classes);
      order[i] = kCount - 1 - i;
      slots[i] = (i + 3) % kCount;
    }
    std::vector<Affine> affine(gather.image.channels);
    for (size_t c = 0; c < affine.size(); ++c) affine[c] = {(2.0F + c) / 255, -1};

    batch_ = {.samples = {.inputs = put(pixels),
                          .labels = put(labels),
                          .order = put(order),
                          .slots = put(slots),
                          .count = kCount,
                          .features = gather.x.cols(),
                          .affine = put(affine)},
              .state = put(std::vector{StepState{.lr = Proof::kRate}}),
              .first = 1,
              .stride = 2,
              .size = Proof::kBatch,
              .scale = 1.0F / Proof::kBatch,
              .scores = put(std::vector<Sums>(kMostLossTerms)),
              .global_size = 2 * Proof::kBatch};
  }

  void run(Ops ops) {
    for (Op& op : ops) {
      Signature signature = op.signature();
      signature.bind(batch_);
      for (const Signature::Argument& argument : signature)
        *argument.tensor = own(*argument.tensor);
      backend_.run(op);
    }
  }

  std::vector<float> values_of(const Tensor& recorded) {
    const Tensor tensor = own(recorded);
    std::vector<float> values(tensor.size());
    backend_.download(values.data(), tensor.data, tensor.bytes());
    return values;
  }

  // Of training or of an evaluation.
  float loss() const {
    return static_cast<float>(backend_.read(batch_.state).loss_sum +
                              backend_.read(batch_.scores).first);
  }

 private:
  Tensor own(const Tensor& recorded) {
    float*& array = arrays_[array_of(recorded)];
    if (array == nullptr) array = put(start_.at(array_of(recorded)));
    return within(array, recorded);
  }

  template <class T>
  T* put(const std::vector<T>& values) {
    const std::shared_ptr<T> memory = backend_.make<T>(values.size());
    backend_.upload(memory.get(), values.data(), values.size() * sizeof(T));
    memory_.push_back(memory);
    return memory.get();
  }

  Backend& backend_;
  const Arrays& start_;
  std::vector<std::shared_ptr<void>> memory_;
  std::map<const void*, float*> arrays_;
  MicroBatch batch_;
};

}  // namespace

bool agree(const std::vector<float>& tuned, const std::vector<float>& plain, const float* start,
           double tolerance) {
  double error = 0;
  double allowed = 0;
  for (size_t i = 0; i < plain.size(); ++i) {
    error += std::abs(tuned[i] - plain[i]);
    allowed += tolerance * std::abs(plain[i] - start[i]) + 1e-6 * std::abs(start[i]);
  }
  return error <= allowed;
}

std::string Proof::fault_on(Backend& gpu, Backend& host) const {
  Arrays start = seeded_arrays(plain);
  const Gather& gather = *plain.front().get_if<Gather>();
  SeededProblem on_gpu(gpu, start, gather, classes);
  on_gpu.run(tuned);
  SeededProblem on_host(host, start, gather, classes);
  on_host.run(plain);

  constexpr float kNoLoss = 0;
  bool is_right = agree({on_gpu.loss()}, {on_host.loss()}, &kNoLoss);
  Op kernel = tuned.front();
  for (const Signature::Argument& argument : kernel.signature()) {
    const Tensor& tensor = *argument.tensor;
    if (argument.access == Signature::kRead || tensor.type != Tensor::f32) continue;
    is_right &= agree(on_gpu.values_of(tensor), on_host.values_of(tensor),
                      within(start[array_of(tensor)].data(), tensor)[0]);
  }
  return is_right ? "" : kWrongResults;
}

}  // namespace ddp::cuda
