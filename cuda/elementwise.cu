// Kernels in which no thread needs another's result.
#include "cuda/device.cuh"

namespace ddp::cuda {
namespace {

constexpr int kThreads = 256;

// A block for each row of the batch.
__global__ void gather_kernel(Batch batch, Matrix x, int32_t* labels) {
  const Samples& samples = batch.samples;
  const int row = blockIdx.x;
  const int64_t position = position_of(batch, row);
  const uint8_t* pixels = pixels_at(samples, position);
  if (threadIdx.x == 0) labels[row] = label_at(samples, position);

  const auto normalised = [&](uint8_t pixel) { return pixel * samples.scale + samples.shift; };
  // The data set's rows have no padding, so not every width keeps them aligned.
  if (x.cols % 4 == 0) {
    for (int i = 4 * threadIdx.x; i < x.cols; i += 4 * kThreads) {
      const uchar4 p = *reinterpret_cast<const uchar4*>(pixels + i);
      four_at(x[row] + i) = {normalised(p.x), normalised(p.y), normalised(p.z), normalised(p.w)};
    }
  } else {
    for (int i = threadIdx.x; i < x.cols; i += kThreads) x[row][i] = normalised(pixels[i]);
  }
}

// A thread for every four floats of y, padding included: there it adds zero to zero.
__global__ void add_bias_kernel(LinearParams layer, Matrix y) {
  const size_t i = 4 * (size_t{blockIdx.x} * kThreads + threadIdx.x);
  if (i >= y.size()) return;
  // Not fmaxf, which would turn a NaN into zero and hide that the run has diverged.
  const auto activate = [&](float z) { return layer.relu && z < 0 ? 0 : z; };
  const float4 z = four_at(y.data + i);
  const float4 b = four_at(layer.bias.data + i % y.stride());
  four_at(y.data + i) = {activate(z.x + b.x), activate(z.y + b.y), activate(z.z + b.z),
                         activate(z.w + b.w)};
}

// A block for each row of the batch.
__global__ void dropout_kernel(Dropout dropout, Batch batch, Matrix x) {
  const int row = blockIdx.x;
  const DropoutMask mask(dropout, batch, row);
  for (int i = threadIdx.x; i < x.cols; i += kThreads) x[row][i] *= mask[i];
}

// A thread for every four weights. The learning rate and the step come from device memory: a graph
// replays its kernels with the arguments that they were captured with.
__global__ void sgd_kernel(UpdateRule rule, UpdateArrays arrays, const StepState* state) {
  const size_t i = 4 * (size_t{blockIdx.x} * kThreads + threadIdx.x);
  if (i >= arrays.size) return;
  const float lr = state->lr;
  const auto descend = [&](float& weight, float gradient, float& velocity) {
    gradient += rule.weight_decay * weight;
    velocity = rule.momentum * velocity + gradient;
    weight -= lr * (rule.nesterov ? gradient + rule.momentum * velocity : velocity);
  };
  const float4 g = four_at(arrays.gradients + i);
  float4 w = four_at(arrays.weights + i);
  float4 m = rule.momentum != 0 ? four_at(arrays.first_moment + i) : float4{};
  descend(w.x, g.x, m.x);
  descend(w.y, g.y, m.y);
  descend(w.z, g.z, m.z);
  descend(w.w, g.w, m.w);
  four_at(arrays.weights + i) = w;
  if (rule.momentum != 0) four_at(arrays.first_moment + i) = m;
}

// Adam's constants in fp32: most GPUs are dozens of times slower in fp64.
struct AdamRule {
  float coupled_decay;
  float decoupled_decay;
  float blend1;  // 1 - beta1
  float blend2;
  float eps;
};

__global__ void adam_kernel(AdamRule rule, UpdateArrays arrays, const StepState* state) {
  const size_t i = 4 * (size_t{blockIdx.x} * kThreads + threadIdx.x);
  if (i >= arrays.size) return;
  // 1 - beta^t, in a form that loses no digits where beta^t is near 1.
  const auto correction = [&](float blend) { return -expm1f((state->step + 1) * log1pf(-blend)); };
  const float step_size = state->lr / correction(rule.blend1);
  const float unbias = 1 / sqrtf(correction(rule.blend2));
  const float shrink = 1 - state->lr * rule.decoupled_decay;
  const auto descend = [&](float& weight, float gradient, float& mean, float& square) {
    gradient += rule.coupled_decay * weight;
    mean += rule.blend1 * (gradient - mean);
    square += rule.blend2 * (gradient * gradient - square);
    weight = weight * shrink - step_size * mean / (sqrtf(square) * unbias + rule.eps);
  };
  const float4 g = four_at(arrays.gradients + i);
  float4 w = four_at(arrays.weights + i);
  float4 m = four_at(arrays.first_moment + i);
  float4 v = four_at(arrays.second_moment + i);
  descend(w.x, g.x, m.x, v.x);
  descend(w.y, g.y, m.y, v.y);
  descend(w.z, g.z, m.z, v.z);
  descend(w.w, g.w, m.w, v.w);
  four_at(arrays.weights + i) = w;
  four_at(arrays.first_moment + i) = m;
  four_at(arrays.second_moment + i) = v;
}

// A kernel of its own, because blocks run in any order: within the update, some would see the old
// step and some the new.
__global__ void advance_kernel(Schedule schedule, StepState* state, int samples, float* loss) {
  end_step(schedule, state, samples, loss);
}

__global__ void probe_kernel() {}

}  // namespace

void gather(cudaStream_t stream, const Batch& batch, Matrix x, int32_t* labels) {
  if (batch.rows > 0) launch(gather_kernel, batch.rows, kThreads, stream, batch, x, labels);
}

void add_bias(cudaStream_t stream, const LinearParams& layer, Matrix y) {
  launch(add_bias_kernel, blocks_for(y.size() / 4, kThreads), kThreads, stream, layer, y);
}

void dropout(cudaStream_t stream, const Dropout& dropout, const Batch& batch, Matrix x) {
  if (x.rows > 0) launch(dropout_kernel, x.rows, kThreads, stream, dropout, batch, x);
}

void update(cudaStream_t stream, const UpdateRule& rule, const UpdateArrays& arrays,
            const StepState* state) {
  const unsigned blocks = blocks_for(arrays.size / 4, kThreads);
  if (rule.kind == UpdateRule::sgd) {
    return launch(sgd_kernel, blocks, kThreads, stream, rule, arrays, state);
  }
  const AdamRule adam{rule.kind == UpdateRule::adam ? rule.weight_decay : 0,
                      rule.kind == UpdateRule::adamw ? rule.weight_decay : 0,
                      static_cast<float>(1 - rule.beta1), static_cast<float>(1 - rule.beta2),
                      rule.eps};
  launch(adam_kernel, blocks, kThreads, stream, adam, arrays, state);
}

void advance(cudaStream_t stream, const Schedule& schedule, StepState* state, int samples,
             float* loss) {
  launch(advance_kernel, 1, 1, stream, schedule, state, samples, loss);
}

cudaError_t probe(cudaStream_t stream) { return try_launch(probe_kernel, 1, 1, stream); }

}  // namespace ddp::cuda
