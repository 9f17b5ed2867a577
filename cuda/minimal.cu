// Data-parallel training of a linear classifier on MNIST, whole. Every rank keeps the same weights
// on a GPU of its own. In each step it computes the gradient of its part of the global batch, an
// all-reduce sums those, and all ranks make the same update. Build it with
//
//   nvcc -O2 -arch=all-major -ccbin mpicxx cuda/minimal.cu -o ddp_minimal -lcublas -lnccl -lz
//
// and start one rank for each GPU, under SLURM (for Open MPI, with --mpi=pmix) or by hand:
//
//   srun --mpi=pmi2 -N2 --ntasks-per-node=4 --gpus-per-node=4 ./ddp_minimal --data_dir data/mnist
//   mpiexec -n 2 ./ddp_minimal --data_dir data/mnist --epochs 10 --batch_size 32
#include <cublas_v2.h>
#include <mpi.h>
#include <nccl.h>
#include <unistd.h>
#include <zlib.h>

#include <algorithm>
#include <charconv>
#include <csignal>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <numeric>
#include <random>
#include <vector>

using std::to_string;
using Error = std::runtime_error;

// CUDA, cuBLAS, NCCL and MPI all return 0 for success.
#define CHECK(call) \
  if (const int status = (call)) throw Error(#call " failed with error " + to_string(status))

struct Options {
  std::string data_dir = "./data";
  int epochs = 10;
  int batch_size = 64;  // of each rank
  bool shuffle = true;
};

Options parse(const std::vector<std::string>& words) {
  Options options;
  for (size_t i = 0; i < words.size(); ++i) {
    const std::string& flag = words[i];
    if (flag == "--no-shuffle") {
      options.shuffle = false;
    } else if (flag == "--data_dir" && ++i < words.size()) {
      options.data_dir = words[i];
    } else if ((flag == "--epochs" || flag == "--batch_size") && ++i < words.size()) {
      int& number = flag == "--epochs" ? options.epochs : options.batch_size;
      const char* end = words[i].data() + words[i].size();
      number = 0;
      if (std::from_chars(words[i].data(), end, number).ptr != end || number < 1) {
        throw Error(flag + " takes a whole number above 0, not '" + words[i] + "'");
      }
    } else {
      throw Error("bad flag " + flag + ". Use --data_dir D --epochs N --batch_size N --no-shuffle");
    }
  }
  return options;
}

// An IDX file has the bytes 0, 0, 8 and a number of dimensions, then their sizes, then the values.
struct Idx {
  size_t count = 0;
  std::vector<uint8_t> values;
};

Idx read_idx(const std::string& name, size_t dimensions) {
  const std::string path = std::filesystem::exists(name) ? name : name + ".gz";
  const auto bad = [](const std::string& why) {
    return Error(why + ". Give --data_dir a folder with MNIST, as `ddp_mnist download` makes one.");
  };
  gzFile file = gzopen(path.c_str(), "rb");  // reads plain files too
  if (file == nullptr) throw bad("cannot open " + name + " or " + name + ".gz");
  std::vector<uint8_t> bytes;
  uint8_t piece[1 << 16];
  int n = 0;
  while ((n = gzread(file, piece, sizeof piece)) > 0) bytes.insert(bytes.end(), piece, piece + n);
  const size_t header = 4 + 4 * dimensions;
  const bool whole = gzclose(file) == Z_OK && n == 0 && bytes.size() >= header;
  if (!whole) throw bad(path + " is cut short or damaged");

  const auto word = [&](size_t i) {  // big-endian
    return uint32_t{bytes[i]} << 24 | bytes[i + 1] << 16 | bytes[i + 2] << 8 | bytes[i + 3];
  };
  double promised = 1;
  for (size_t i = 4; i < header; i += 4) promised *= word(i);
  if (word(0) != 0x800 + dimensions || promised == 0) throw bad(path + " has a wrong header");
  if (promised > 1e9) throw bad(path + " promises more than the limit of 10^9 values");
  if (bytes.size() != header + promised) throw bad(path + " is cut short, or too long");
  return {word(4), {bytes.begin() + header, bytes.end()}};
}

// An array in the GPU's memory, which starts as zeros. It lives until the process ends: freeing it
// would wait for the GPU, which after an error may be stuck in an all-reduce.
template <class T>
T* gpu_array(size_t count) {
  void* memory = nullptr;
  CHECK(cudaMalloc(&memory, count * sizeof(T)));
  CHECK(cudaMemset(memory, 0, count * sizeof(T)));
  return static_cast<T*>(memory);
}

template <class T>
void copy(T* to, const T* from, size_t count) {
  CHECK(cudaMemcpy(to, from, count * sizeof(T), cudaMemcpyDefault));
}

// In each kernel, a thread does the work of one index.
constexpr int kThreads = 256;
int blocks(int count) { return (count - 1) / kThreads + 1; }
__device__ int thread_number() { return blockIdx.x * blockDim.x + threadIdx.x; }

// Copies the batch's images, with their pixels taken from [0, 255] to [-1, 1].
__global__ void gather(float* x,               // (rows, pixels)
                       const uint8_t* images,  // (count, pixels)
                       const int* samples,     // (rows)
                       int rows, int pixels) {
  const int i = thread_number(), row = i / pixels;
  if (row < rows) x[i] = images[samples[row] * pixels + i % pixels] / 127.5F - 1;
}

// Adds the bias to a row of logits, and replaces them by the gradient of the global batch's mean
// loss. Since each rank divides by the global batch, a plain all-reduce gives the gradient.
__global__ void cross_entropy(float* logits,          // (rows, classes)
                              float* losses,          // (rows)
                              const float* bias,      // (classes)
                              const uint8_t* labels,  // (count)
                              const int* samples,     // (rows)
                              int rows, int classes, int global_batch) {
  const int row = thread_number();
  if (row >= rows) return;
  float* z = logits + row * classes;
  const int label = labels[samples[row]];
  float largest = -INFINITY;  // taking it out keeps exp from overflowing
  for (int c = 0; c < classes; ++c) largest = fmaxf(largest, z[c] += bias[c]);
  float sum = 0;
  for (int c = 0; c < classes; ++c) sum += expf(z[c] - largest);
  losses[row] = largest + logf(sum) - z[label];
  for (int c = 0; c < classes; ++c) z[c] = expf(z[c] - largest) / sum / global_batch;
  z[label] -= 1.0F / global_batch;
}

__global__ void bias_gradient(float* dbias, const float* dlogits, int rows, int classes) {
  const int c = thread_number();
  for (int row = 0; c < classes && row < rows; ++row) dbias[c] += dlogits[row * classes + c];
}

__global__ void sgd(float* parameters, const float* gradients, int size, float lr) {
  const int i = thread_number();
  if (i < size) parameters[i] -= lr * gradients[i];
}

// A safetensors file has its header's length in 8 bytes, that header in JSON, and the values.
void save(const float* parameters, int classes, int pixels) {
  std::vector<float> values(classes * (pixels + 1));
  copy(values.data(), parameters, values.size());
  const uint64_t length = 256;
  std::string header(length, ' ');  // padded, so that the values are aligned
  const char* json = R"({"net.weight": {"dtype": "F32", "shape": [%d, %d], "data_offsets": [0, %d]},
      "net.bias": {"dtype": "F32", "shape": [%d], "data_offsets": [%d, %zu]}})";
  header[std::snprintf(header.data(), length, json, classes, pixels, 4 * classes * pixels, classes,
                       4 * classes * pixels, 4 * values.size())] = ' ';
  std::ofstream file("model.safetensors.part", std::ios::binary);
  file.write(reinterpret_cast<const char*>(&length), 8) << header;
  file.write(reinterpret_cast<const char*>(values.data()), 4 * values.size());
  file.close();
  if (!file) throw Error("cannot write model.safetensors. Start in a writable folder with space.");
  std::filesystem::rename("model.safetensors.part", "model.safetensors");  // whole or not at all
}

// Gives this rank a GPU, by its number among the ranks of its node, and connects the GPUs.
ncclComm_t start_nccl(int rank, int ranks) {
  MPI_Comm node = MPI_COMM_NULL;
  int local_rank = 0, gpus = 0;
  CHECK(MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, rank, MPI_INFO_NULL, &node));
  CHECK(MPI_Comm_rank(node, &local_rank));
  CHECK(MPI_Comm_free(&node));
  if (const cudaError_t status = cudaGetDeviceCount(&gpus)) {
    throw Error(std::string("no GPU: ") + cudaGetErrorString(status) + ". ddp_mnist needs none.");
  }
  CHECK(cudaSetDevice(local_rank % gpus));  // a rank that SLURM has bound to a GPU sees only that
  setenv("NCCL_COMM_BLOCKING", "1", 1);     // or NCCL may return before its work is on the stream
  ncclUniqueId id{};                        // where rank 0 waits for the others
  if (rank == 0) CHECK(ncclGetUniqueId(&id));
  CHECK(MPI_Bcast(&id, sizeof id, MPI_BYTE, 0, MPI_COMM_WORLD));
  ncclComm_t nccl = nullptr;
  CHECK(ncclCommInitRank(&nccl, ranks, id, rank));  // fails if two ranks have the same GPU
  return nccl;
}

// Everything is queued on the GPU's default stream, and so runs in the order written.
void train(const Options& options, const Idx& images, const Idx& labels, int rank, int ranks) {
  const int count = images.count;
  const int pixels = images.values.size() / count;
  const int classes = *std::max_element(labels.values.begin(), labels.values.end()) + 1;
  const int batch = std::min(options.batch_size, (count - 1) / ranks + 1);
  const int size = classes * pixels + classes;  // the weights and then the bias, in one array
  const float zero = 0, one = 1;

  ncclComm_t nccl = start_nccl(rank, ranks);
  cublasHandle_t blas = nullptr;
  CHECK(cublasCreate(&blas));
  auto* gpu_images = gpu_array<uint8_t>(images.values.size());
  auto* gpu_labels = gpu_array<uint8_t>(count);
  auto* gpu_shard = gpu_array<int>(count);
  auto* gpu_losses = gpu_array<float>(count);
  auto* x = gpu_array<float>(batch * pixels);
  auto* logits = gpu_array<float>(batch * classes);
  auto* parameters = gpu_array<float>(size);
  auto* gradients = gpu_array<float>(size);
  copy(gpu_images, images.values.data(), images.values.size());
  copy(gpu_labels, labels.values.data(), count);

  std::vector<int> order(count);
  std::iota(order.begin(), order.end(), 0);
  for (int epoch = 0; epoch < options.epochs; ++epoch) {
    // The sampler: all ranks draw the same order, and deal it out among them like cards.
    if (options.shuffle) std::shuffle(order.begin(), order.end(), std::mt19937(epoch));
    std::vector<int> shard;
    for (int i = rank; i < count; i += ranks) shard.push_back(order[i]);
    copy(gpu_shard, shard.data(), shard.size());

    for (int first = 0; first * ranks < count; first += batch) {
      const int global_batch = std::min(batch * ranks, count - first * ranks);
      const int rows = std::min<int>(batch, shard.size() - first);
      CHECK(cudaMemset(gradients, 0, size * sizeof(float)));
      if (rows > 0) {  // a rank that the last batch leaves out must still join the all-reduce
        gather<<<blocks(rows * pixels), kThreads>>>(x, gpu_images, gpu_shard + first, rows, pixels);
        CHECK(cudaGetLastError());
        // cuBLAS is column-major, and sees each matrix transposed. This is logits = x weights^T.
        CHECK(cublasSgemm(blas, CUBLAS_OP_T, CUBLAS_OP_N, classes, rows, pixels, &one, parameters,
                          pixels, x, pixels, &zero, logits, classes));
        cross_entropy<<<blocks(rows), kThreads>>>(logits, gpu_losses + first,
                                                  parameters + size - classes, gpu_labels,
                                                  gpu_shard + first, rows, classes, global_batch);
        CHECK(cudaGetLastError());
        // And this is dweights += dlogits^T x.
        CHECK(cublasSgemm(blas, CUBLAS_OP_N, CUBLAS_OP_T, pixels, classes, rows, &one, x, pixels,
                          logits, classes, &one, gradients, pixels));
        bias_gradient<<<1, kThreads>>>(gradients + size - classes, logits, rows, classes);
        CHECK(cudaGetLastError());
      }
      CHECK(ncclAllReduce(gradients, gradients, size, ncclFloat, ncclSum, nccl, nullptr));
      sgd<<<blocks(size), kThreads>>>(parameters, gradients, size, 0.001F);
      CHECK(cudaGetLastError());
    }

    CHECK(cudaStreamSynchronize(nullptr));
    std::vector<float> losses(shard.size());
    copy(losses.data(), gpu_losses, losses.size());
    double loss = std::accumulate(losses.begin(), losses.end(), 0.0) / count;
    CHECK(MPI_Allreduce(MPI_IN_PLACE, &loss, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD));
    if (rank > 0) continue;
    save(parameters, classes, pixels);
    std::printf("Epoch %d, Loss: %.4f\n", epoch, loss);
    std::fflush(stdout);
  }
  CHECK(cublasDestroy(blas));
  CHECK(ncclCommDestroy(nccl));
}

int main(int argc, char** argv) try {
  int rank = 0, ranks = 0;
  CHECK(MPI_Init(&argc, &argv));  // asks the launcher, srun or mpiexec, for this process's rank
  CHECK(MPI_Comm_rank(MPI_COMM_WORLD, &rank));
  CHECK(MPI_Comm_size(MPI_COMM_WORLD, &ranks));
  Options options;
  Idx images, labels;
  std::string problem;
  try {
    const char* tasks = std::getenv("SLURM_STEP_NUM_TASKS");
    if (ranks == 1 && tasks != nullptr && std::string(tasks) != "1") {
      throw Error("each task would train alone. Give srun --mpi=pmi2, or --mpi=pmix for Open MPI.");
    }
    options = parse({argv + 1, argv + argc});
    images = read_idx(options.data_dir + "/train-images-idx3-ubyte", 3);
    labels = read_idx(options.data_dir + "/train-labels-idx1-ubyte", 1);
    if (images.count != labels.count) throw Error("the counts of images and labels differ");
  } catch (const std::exception& error) {
    problem = error.what();
  }
  int first_to_fail = problem.empty() ? ranks : rank;  // it alone says why, and all end together
  CHECK(MPI_Allreduce(MPI_IN_PLACE, &first_to_fail, 1, MPI_INT, MPI_MIN, MPI_COMM_WORLD));
  if (first_to_fail == rank) std::fprintf(stderr, "error: %s\n", problem.c_str());
  const bool ok = first_to_fail == ranks;
  if (ok) train(options, images, labels, rank, ranks);

  CHECK(MPI_Barrier(MPI_COMM_WORLD));
  std::signal(
      SIGALRM, ok ? +[](int) { _exit(0); } : +[](int) { _exit(2); });
  alarm(3);  // between nodes, MPICH 4.0 often hangs in MPI_Finalize
  CHECK(MPI_Finalize());
  return ok ? 0 : 2;
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  sleep(1);                      // for the launcher to pass that line on
  MPI_Abort(MPI_COMM_WORLD, 1);  // or the other ranks would wait for this one for ever
}
