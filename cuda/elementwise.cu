// Kernels in which no thread needs another's result.
#include "cuda/each.cuh"

namespace ddp::cuda {
namespace {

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
      four(x[row] + i) = {{normalised(p.x), normalised(p.y), normalised(p.z), normalised(p.w)}};
    }
  } else {
    for (int i = threadIdx.x; i < x.cols; i += kThreads) x[row][i] = normalised(pixels[i]);
  }
}

// The next ones take four floats each, padding included, which stays zero.
struct AddBias {
  LinearParams layer;
  Matrix y;

  __device__ void operator()(int i) const {
    Four z = four(y.data + i);
    z += four(layer.bias.data + i % row_stride(y.cols));
    four(y.data + i) = layer.relu ? relu(z) : z;
  }
};

struct Drop {
  Dropout dropout;
  Batch batch;
  Matrix x;

  __device__ void operator()(int i) const {
    const DropoutMask mask(dropout, batch, i / row_stride(x.cols));
    Four value = four(x.data + i);
    for (int k = 0; k < 4; ++k) value[k] *= mask[i % row_stride(x.cols) + k];
    four(x.data + i) = value;
  }
};

// The learning rate and the step come from device memory: a graph replays its kernels with the
// arguments that they were captured with.
struct Sgd {
  UpdateRule rule;
  UpdateArrays arrays;
  const StepState* state;

  __device__ void operator()(int i) const {
    const float lr = state->lr;
    const Four gradients = four(arrays.gradients + i);
    Four weight = four(arrays.weights + i);
    Four velocity = rule.momentum != 0 ? four(arrays.first_moment + i) : Four{};
    for (int k = 0; k < 4; ++k) {
      const float gradient = gradients[k] + rule.weight_decay * weight[k];
      velocity[k] = rule.momentum * velocity[k] + gradient;
      weight[k] -= lr * (rule.nesterov ? gradient + rule.momentum * velocity[k] : velocity[k]);
    }
    four(arrays.weights + i) = weight;
    if (rule.momentum != 0) four(arrays.first_moment + i) = velocity;
  }
};

// Its constants are in fp32: most GPUs are dozens of times slower in fp64.
struct Adam {
  float coupled_decay;
  float decoupled_decay;
  float blend1;  // 1 - beta1
  float blend2;
  float eps;
  UpdateArrays arrays;
  const StepState* state;

  // 1 - beta^t, in a form that loses no digits where beta^t is near 1.
  __device__ float correction(float blend) const {
    return -expm1f((state->step + 1) * log1pf(-blend));
  }

  __device__ void operator()(int i) const {
    const Four gradients = four(arrays.gradients + i);
    Four weight = four(arrays.weights + i);
    Four mean = four(arrays.first_moment + i);
    Four square = four(arrays.second_moment + i);
    const float step_size = state->lr / correction(blend1);
    const float unbias = 1 / sqrtf(correction(blend2));
    const float shrink = 1 - state->lr * decoupled_decay;
    for (int k = 0; k < 4; ++k) {
      const float gradient = gradients[k] + coupled_decay * weight[k];
      mean[k] += blend1 * (gradient - mean[k]);
      square[k] += blend2 * (gradient * gradient - square[k]);
      weight[k] = weight[k] * shrink - step_size * mean[k] / (sqrtf(square[k]) * unbias + eps);
    }
    four(arrays.weights + i) = weight;
    four(arrays.first_moment + i) = mean;
    four(arrays.second_moment + i) = square;
  }
};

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
  for_each(stream, y.size(), 4, AddBias{layer, y});
}

void dropout(cudaStream_t stream, const Dropout& dropout, const Batch& batch, Matrix x) {
  for_each(stream, x.size(), 4, Drop{dropout, batch, x});
}

void update(cudaStream_t stream, const UpdateRule& rule, const UpdateArrays& arrays,
            const StepState* state) {
  if (rule.kind == UpdateRule::sgd)
    return for_each(stream, arrays.size, 4, Sgd{rule, arrays, state});
  for_each(stream, arrays.size, 4,
           Adam{rule.kind == UpdateRule::adam ? rule.weight_decay : 0,
                rule.kind == UpdateRule::adamw ? rule.weight_decay : 0,
                static_cast<float>(1 - rule.beta1), static_cast<float>(1 - rule.beta2), rule.eps,
                arrays, state});
}

void advance(cudaStream_t stream, const Schedule& schedule, StepState* state, int samples,
             float* loss) {
  launch(advance_kernel, 1, 1, stream, schedule, state, samples, loss);
}

cudaError_t probe(cudaStream_t stream) { return try_launch(probe_kernel, 1, 1, stream); }

}  // namespace ddp::cuda
