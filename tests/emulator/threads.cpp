#include "emulator/threads.h"

#include <fmt/format.h>

#include <algorithm>
#include <climits>
#include <numeric>
#include <vector>

#include "emulator/fiber.h"
#include "emulator/machine.h"
#include "emulator/memory.h"
#include "emulator/streams.h"

namespace ddp::emulator {
namespace {

constexpr int kWarpSize = 32;
constexpr int kMostThreads = 1024;

// Where a thread has stopped.
struct Stop {
  enum Kind { end, barrier, shuffle };
  Kind kind = end;
  int line = 0;
  bool operator==(const Stop&) const = default;
};

void run_kernels();

struct Thread {
  Fiber fiber{run_kernels};
  uint3 index{};
  Stop stop;
  uint64_t offered = 0;  // to a shuffle
  uint64_t shown = 0;    // the same, but kept while the lanes that run first offer their next
};

std::vector<Thread> threads;
void (*kernel)(const void*) = nullptr;
Running now{};
thread_local bool in_kernel = false;  // other threads may run code that is compiled with the checks

void stop_at(Stop stop) {
  threads[now.thread].stop = stop;
  threads[now.thread].fiber.yield();
}

void run_kernels() {
  while (true) {
    kernel(now.parameters.data());
    stop_at({Stop::end, 0});
  }
}

size_t volume(dim3 size) { return size_t{size.x} * size.y * size.z; }

uint3 index_in(dim3 size, unsigned number) {
  return {number % size.x, number / size.x % size.y, number / size.x / size.y};
}

std::vector<int> in_any_order(size_t count) {
  std::vector<int> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  std::ranges::shuffle(numbers, chance());
  return numbers;
}

Stop common_stop(std::span<const Thread> group) {
  const auto split = std::ranges::adjacent_find(group, std::not_equal_to(), &Thread::stop);
  if (split == group.end()) return group.front().stop;
  fault(fmt::format("not all threads reach the barrier or shuffle in line {}",
                    std::max(split[0].stop.line, split[1].stop.line)));
}

void run_warp(std::span<Thread> lanes) {
  while (true) {
    const unsigned flip = chance()() % kWarpSize;
    for (unsigned turn = 0; turn < kWarpSize; ++turn) {
      if ((turn ^ flip) >= lanes.size()) continue;
      Thread& thread = lanes[turn ^ flip];
      now.thread = static_cast<int>(&thread - threads.data());
      now.stack = thread.fiber.stack();
      thread.fiber.resume();
    }
    if (common_stop(lanes).kind != Stop::shuffle) return;
    if (lanes.size() < kWarpSize) fault("a shuffle names lanes that the block does not have");
    for (Thread& thread : lanes) thread.shown = thread.offered;
  }
}

void run_block(std::span<Thread> block) {
  now.first_phase = now.phase + 1;
  do {
    ++now.phase;
    for (const int warp : in_any_order((block.size() + kWarpSize - 1) / kWarpSize)) {
      const std::span<Thread> rest = block.subspan(warp * kWarpSize);
      run_warp(rest.first(std::min<size_t>(rest.size(), kWarpSize)));
    }
  } while (common_stop(block).kind == Stop::barrier);
}

void run_grid() {
  threads.resize(kMostThreads);
  const std::span<Thread> block = std::span(threads).first(volume(now.block));
  for (unsigned i = 0; i < block.size(); ++i) block[i].index = index_in(now.block, i);
  open_memory();
  in_kernel = true;
  for (const int number : in_any_order(volume(now.grid))) {
    now.block_index = index_in(now.grid, number);
    run_block(block);
  }
  in_kernel = false;
}

}  // namespace

const Running* running() { return in_kernel ? &now : nullptr; }

cudaError_t launch(dim3 grid, dim3 block, cudaStream_t stream, void (*body)(const void*),
                   std::span<const std::byte> parameters) {
  if (volume(grid) == 0 || grid.x > INT_MAX || grid.y > 65535 || grid.z > 65535 ||
      volume(block) == 0 || volume(block) > kMostThreads || block.z > 64) {
    return cudaErrorInvalidConfiguration;
  }
  if (has_defect("wrong-architecture")) return cudaErrorNoKernelImageForDevice;
  if (has_defect("few-registers") && volume(block) > 128) return cudaErrorLaunchOutOfResources;
  return enqueue(stream, "launch", [=, frozen = std::vector(parameters.begin(), parameters.end())] {
    kernel = body;
    now.grid = grid;
    now.block = block;
    now.parameters = frozen;
    run_grid();
    return true;
  });
}

uint3 thread_index() { return threads[now.thread].index; }
uint3 block_index() { return now.block_index; }
dim3 block_size() { return now.block; }
dim3 grid_size() { return now.grid; }

void barrier(int line) { stop_at({Stop::barrier, line}); }

uint64_t shuffle_xor(unsigned lanes, uint64_t value, int bits, int line) {
  if (lanes != 0xffffffff) fault("only shuffles among all 32 lanes are emulated");
  threads[now.thread].offered = value;
  stop_at({Stop::shuffle, line});
  return threads[now.thread ^ (bits % kWarpSize)].shown;
}

}  // namespace ddp::emulator
