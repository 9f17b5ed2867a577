#include "emulator/machine.h"

#include <fmt/format.h>

#include <cstdlib>
#include <fstream>
#include <numeric>
#include <sstream>
#include <utility>
#include <vector>

#include "cuda/libraries.h"

namespace ddp::emulator {
namespace {

thread_local int current_ordinal = 0;
thread_local cudaError_t last_error = cudaSuccess;

int setting(const char* name, int otherwise) {
  const char* value = std::getenv(name);
  return value != nullptr ? std::stoi(value) : otherwise;
}

std::vector<int> find_visible_gpus() {
  std::vector<int> all(setting("DDP_EMULATOR_GPUS", 8));
  std::iota(all.begin(), all.end(), 0);
  const char* list = std::getenv("CUDA_VISIBLE_DEVICES");
  if (list == nullptr) return all;
  // The list ends at its first entry that is no GPU.
  std::vector<int> visible;
  std::istringstream entries(list);
  for (int gpu = 0; entries >> gpu && gpu >= 0 && gpu < std::ssize(all); entries.ignore()) {
    visible.push_back(gpu);
  }
  return visible;
}

const std::vector<int>& visible_gpus() {
  static const std::vector<int> gpus = find_visible_gpus();
  return gpus;
}

cudaError_t status_of(int ordinal) {
  if (has_defect("no-driver") || has_defect("old-driver")) return cudaErrorInsufficientDriver;
  if (has_defect("stub")) return cudaErrorStubLibrary;
  if (visible_gpus().empty()) return cudaErrorNoDevice;
  return ordinal >= 0 && ordinal < std::ssize(visible_gpus()) ? cudaSuccess
                                                              : cudaErrorInvalidDevice;
}

}  // namespace

int capability() { return setting("DDP_EMULATOR_CAPABILITY", 80); }

int multiprocessors() { return setting("DDP_EMULATOR_SMS", 4); }

size_t most_shared_bytes() {
  const int own = capability();
  return (own < 80 ? 64 : own == 80 ? 163 : own == 90 || own == 100 ? 227 : 99) * size_t{1024};
}

size_t memory_bytes() { return setting("DDP_EMULATOR_MEGABYTES", 1400) * size_t{1'000'000}; }

bool has_defect(std::string_view name) {
  static const char* const defect = std::getenv("DDP_EMULATOR_DEFECT");
  return defect != nullptr && name == defect;
}

int current_gpu() { return visible_gpus().at(current_ordinal); }

std::minstd_rand& chance() {
  thread_local std::minstd_rand generator(1 + setting("DDP_EMULATOR_SEED", 0));
  return generator;
}

std::unique_lock<std::recursive_mutex> take_turn() {
  static std::recursive_mutex mutex;
  return std::unique_lock(mutex);
}

void leave_error(cudaError_t status) {
  if (status != cudaSuccess) last_error = status;
}

cudaError_t& sticky_error() {
  static cudaError_t error = cudaSuccess;
  return error;
}

void trace(std::string_view line) {
  static const char* const name = std::getenv("DDP_EMULATOR_TRACE");
  if (name == nullptr) return;
  const auto turn = take_turn();
  static std::ofstream file(name + std::to_string(current_gpu()));
  file << line << '\n' << std::flush;
}

void fault(std::string_view what) {
  fmt::print(stderr, "emulator: {}\n", what);
  std::abort();
}

}  // namespace ddp::emulator

using namespace ddp::emulator;

std::string ddp::cuda::loaded_file(Library /*library*/) { return "the emulator"; }

bool ddp::cuda::has_file(Library /*library*/) { return true; }

// The linker sends the program's calls of gethostname here. MPI's go to the real one.
extern "C" int __real_gethostname(char* name, size_t size);
extern "C" int __wrap_gethostname(char* name, size_t size) {
  const char* host = std::getenv("DDP_EMULATOR_HOST");
  if (host == nullptr) return __real_gethostname(name, size);
  std::snprintf(name, size, "%s", host);
  return 0;
}

cudaError_t cudaGetDeviceCount(int* count) {
  if (status_of(0) == cudaSuccess) *count = static_cast<int>(visible_gpus().size());
  return status_of(0);
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = has_defect("old-driver") ? 10020 : CUDART_VERSION;
  if (has_defect("no-driver") || has_defect("stub")) *version = 0;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int ordinal) {
  if (status_of(ordinal) == cudaSuccess) current_ordinal = ordinal;
  return status_of(ordinal);
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* gpu, int ordinal) {
  if (status_of(ordinal) != cudaSuccess) return status_of(ordinal);
  *gpu = {};
  std::string_view("emulated GPU").copy(gpu->name, sizeof gpu->name);
  gpu->uuid.bytes[1] = static_cast<char>(visible_gpus()[ordinal]);  // after a zero: it is no string
  gpu->major = capability() / 10;
  gpu->minor = capability() % 10;
  gpu->multiProcessorCount = multiprocessors();
  gpu->sharedMemPerBlockOptin = most_shared_bytes();
  return cudaSuccess;
}

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

const char* cudaGetErrorString(cudaError_t /*status*/) { return "refused by the emulator"; }
