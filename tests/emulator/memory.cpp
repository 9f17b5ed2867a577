#include "emulator/memory.h"

#include <fmt/format.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <map>
#include <span>
#include <utility>
#include <vector>

#include "emulator/machine.h"
#include "emulator/streams.h"
#include "emulator/threads.h"

namespace ddp::emulator {
namespace {

struct Allocation {
  char* first;
  size_t bytes;
  int gpu;
  bool open;
};

std::map<const void*, Allocation, std::greater<>> allocations;  // by their first byte, descending
size_t bytes_in_use = 0;
std::map<const char*, size_t, std::greater<>> pinned;

// By the running kernel, which uses the same few allocations over and over.
std::array<std::span<const char>, 8> recently_touched;

bool is_pinned(const char* first, size_t bytes) {
  const auto turn = take_turn();
  const auto found = pinned.lower_bound(first);
  return found != pinned.end() && first + bytes <= found->first + found->second;
}

Allocation* allocation_of(const void* first, size_t bytes) {
  const auto found = allocations.lower_bound(first);
  if (found == allocations.end()) return nullptr;
  Allocation& allocation = found->second;
  const size_t offset = static_cast<const char*>(first) - allocation.first;
  return offset + bytes <= allocation.bytes && allocation.gpu == current_gpu() ? &allocation
                                                                               : nullptr;
}

void set_open(Allocation& allocation, bool open) {
  if (std::exchange(allocation.open, open) == open) return;
  mprotect(allocation.first, allocation.bytes, open ? PROT_READ | PROT_WRITE : PROT_NONE);
}

}  // namespace

bool on_device(const void* first, size_t bytes) {
  const auto turn = take_turn();
  return allocation_of(first, bytes) != nullptr;
}

void touch(const void* first, size_t bytes) {
  const auto holds_it = [&](std::span<const char> range) {
    const size_t offset =
        reinterpret_cast<uintptr_t>(first) - reinterpret_cast<uintptr_t>(range.data());
    return offset < range.size() && bytes <= range.size() - offset;
  };
  if (running != nullptr && std::ranges::any_of(recently_touched, holds_it)) return;

  Allocation* allocation = allocation_of(first, bytes);
  if (allocation == nullptr) {
    fault(fmt::format("illegal address: {} bytes at {} are not this GPU's memory", bytes, first));
  }
  set_open(*allocation, true);
  std::shift_right(recently_touched.begin(), recently_touched.end(), 1);
  recently_touched.front() = {allocation->first, allocation->bytes};
}

void open_memory() {
  recently_touched = {};
  for (auto& [first, allocation] : allocations) set_open(allocation, true);
}

void lock_memory() {
  const auto turn = take_turn();
  for (auto& [first, allocation] : allocations) set_open(allocation, false);
}

}  // namespace ddp::emulator

using namespace ddp::emulator;

cudaError_t cudaMalloc(void** memory, size_t bytes) {
  const auto turn = take_turn();
  trace("allocate");
  if (capturing()) return spoil_capture(cudaErrorStreamCaptureUnsupported);
  if (bytes > memory_bytes() - bytes_in_use) return cudaErrorMemoryAllocation;
  void* pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) return cudaErrorMemoryAllocation;
  madvise(pages, bytes, MADV_HUGEPAGE);  // locking takes time for each page, after every wait
  std::memset(pages, 0xff, bytes);
  allocations[pages] = {static_cast<char*>(pages), bytes, current_gpu(), /*open=*/true};
  lock_memory();
  bytes_in_use += bytes;
  *memory = pages;
  return cudaSuccess;
}

cudaError_t cudaFree(void* memory) {
  trace("free");
  if (capturing()) return spoil_capture(cudaErrorStreamCaptureUnsupported);
  finish_all_work();
  const auto turn = take_turn();
  const auto freed = allocations.extract(memory);
  if (freed.empty()) fault("cudaFree of what cudaMalloc did not give");
  munmap(memory, freed.mapped().bytes);
  bytes_in_use -= freed.mapped().bytes;
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** memory, size_t bytes, unsigned /*flags*/) {
  if (capturing()) return spoil_capture(cudaErrorStreamCaptureUnsupported);
  const auto turn = take_turn();
  *memory = std::memset(new char[bytes], 0xff, bytes);
  pinned[static_cast<char*>(*memory)] = bytes;
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* memory) {
  const auto turn = take_turn();
  if (pinned.erase(static_cast<char*>(memory)) == 0) fault("cudaFreeHost of what is not pinned");
  delete[] static_cast<char*>(memory);
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *total = memory_bytes();
  *free = *total - bytes_in_use;
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* memory, int value, size_t bytes, cudaStream_t stream) {
  if (!on_device(memory, bytes)) return cudaErrorInvalidValue;
  return enqueue(stream, "launch", [=] {
    touch(memory, bytes);
    std::memset(memory, value, bytes);
    return true;
  });
}

// An upload reads pageable memory during the call, and pinned memory only when it runs. A download
// may fill its memory at any time until the stream is idle.
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind direction,
                            cudaStream_t stream) {
  if (capturing()) return spoil_capture(cudaErrorStreamCaptureUnsupported);
  if (direction == cudaMemcpyHostToDevice && on_device(to, bytes)) {
    const auto* first = static_cast<const char*>(from);
    if (is_pinned(first, bytes)) {
      return enqueue(stream, "pinned upload", [=] {
        if (!is_pinned(first, bytes)) fault("pinned memory was freed before its copy");
        touch(to, bytes);
        std::memcpy(to, first, bytes);
        return true;
      });
    }
    return enqueue(stream, "upload", [to, staged = std::vector(first, first + bytes)] {
      touch(to, staged.size());
      std::memcpy(to, staged.data(), staged.size());
      return true;
    });
  }
  if (direction == cudaMemcpyDeviceToHost && on_device(from, bytes) && !on_device(to, 1)) {
    const bool is_to_pinned = is_pinned(static_cast<char*>(to), bytes);
    return enqueue(stream, is_to_pinned ? "pinned download" : "download", [=] {
      touch(from, bytes);
      if (is_to_pinned && has_defect("failing-memory"))
        *static_cast<char*>(const_cast<void*>(from)) ^= 1;
      std::memcpy(to, from, bytes);
      return true;
    });
  }
  return cudaErrorInvalidValue;
}

cudaError_t cudaMemset(void* memory, int value, size_t bytes) {
  return cudaMemsetAsync(memory, value, bytes, nullptr);
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind direction) {
  if (bytes == 0) return cudaSuccess;
  if (direction == cudaMemcpyDefault) {
    direction = on_device(to, 1) ? cudaMemcpyHostToDevice : cudaMemcpyDeviceToHost;
  }
  const cudaError_t status = cudaMemcpyAsync(to, from, bytes, direction, nullptr);
  return status == cudaSuccess ? cudaStreamSynchronize(nullptr) : status;
}
