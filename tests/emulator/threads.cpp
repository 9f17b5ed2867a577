#include "emulator/threads.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <climits>
#include <numeric>
#include <vector>

#include "emulator/fiber.h"
#include "emulator/machine.h"
#include "emulator/memory.h"
#include "emulator/streams.h"

namespace ddp::emulator {
namespace {

constexpr int kMostThreads = 1024;

// Where a thread has stopped.
struct Stop {
  enum Kind { none, end, barrier, warp_barrier, shuffle, meeting, spin };
  Kind kind = none;
  int line = 0;
  bool operator==(const Stop&) const = default;
};

void run_kernels();

struct Thread {
  Stop stop;
  uint3 index{};
  uint64_t offered = 0;     // to a shuffle
  uint64_t shown = 0;       // the same, but kept while the lanes that run first offer their next
  void* brought = nullptr;  // to a meeting
  std::vector<AsyncCopy> copies;
  Fiber fiber{run_kernels};
};

struct Block {
  uint3 index{};
  std::vector<Thread> threads;
  uint32_t first_phase = 0;
  uint32_t phase = 0;
  std::array<uint16_t, kMostThreads / kWarpSize> warp_phases{};
  std::vector<float4> shared;
  std::vector<LatestUses> uses;
};

std::vector<Block> resident;  // kept from launch to launch, for the fibers' stacks
void (*kernel)(const void*) = nullptr;
Running now{};
Thread* warp_now = nullptr;
uint32_t phases = 0;
bool has_progressed = false;
bool spoils_shuffles = false;
WarpWork meeting_work = nullptr;

void stop_at(Stop stop) {
  has_progressed |= stop.kind != Stop::spin;
  warp_now[now.use.lane].stop = stop;
  warp_now[now.use.lane].fiber.yield();
}

void run_kernels() {
  while (true) {
    kernel(now.parameters.data());
    pending_copies().clear();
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

bool is_spinning(const Thread& thread) { return thread.stop.kind == Stop::spin; }

// As far as the block's next barrier, or until a lane spins.
void run_warp(std::span<Thread> lanes, uint16_t& warp_phase) {
  warp_now = lanes.data();
  while (true) {
    now.use.warp_phase = warp_phase;
    const unsigned flip = chance()() % kWarpSize;
    for (unsigned turn = 0; turn < kWarpSize; ++turn) {
      if ((turn ^ flip) >= lanes.size()) continue;
      Thread& thread = lanes[turn ^ flip];
      if (thread.stop.kind != Stop::none && !is_spinning(thread)) continue;
      now.use.lane = turn ^ flip;
      now.thread_index = thread.index;
      now.stack = thread.fiber.stack();
      thread.fiber.resume();
    }
    if (std::ranges::any_of(lanes, is_spinning)) return;
    const Stop::Kind kind = common_stop(lanes).kind;
    if (kind == Stop::end || kind == Stop::barrier) return;
    if (lanes.size() < kWarpSize) fault("a shuffle names lanes that the block does not have");
    if (kind == Stop::warp_barrier) ++warp_phase;
    if (kind == Stop::meeting) {
      std::array<void*, kWarpSize> brought;
      std::ranges::transform(lanes, brought.begin(), &Thread::brought);
      meeting_work(brought);
    }
    for (Thread& thread : lanes) {
      thread.shown = thread.offered;
      thread.stop = {};
    }
  }
}

std::span<Thread> threads_of(Block& block) {
  return std::span(block.threads).first(volume(now.config.block));
}

void start_phase(Block& block) {
  block.phase = ++phases;
  for (Thread& thread : threads_of(block)) thread.stop = {};
}

void start_block(Block& block, int number) {
  const LaunchConfig& config = now.config;
  block.index = index_in(config.grid, number);
  block.threads.resize(std::max(block.threads.size(), volume(config.block)));
  for (unsigned i = 0; i < volume(config.block); ++i)
    block.threads[i].index = index_in(config.block, i);
  block.shared.resize((config.shared_bytes + 15) / 16);
  std::ranges::fill(std::as_writable_bytes(std::span(block.shared)), std::byte{0xff});  // NaNs
  block.uses.resize(4 * block.shared.size());
  start_phase(block);
  block.first_phase = block.phase;
}

// Returns the line in which a thread spins, or 0 once the block has ended.
int run_block(Block& block) {
  const std::span<Thread> threads = threads_of(block);
  now.block_index = block.index;
  now.first_phase = block.first_phase;
  now.dynamic_shared =
      std::as_writable_bytes(std::span(block.shared)).first(now.config.shared_bytes);
  now.dynamic_uses = block.uses.data();
  while (true) {
    now.use.phase = block.phase;
    for (const int warp : in_any_order((threads.size() + kWarpSize - 1) / kWarpSize)) {
      const std::span<Thread> rest = threads.subspan(warp * kWarpSize);
      now.use.warp = warp;
      run_warp(rest.first(std::min<size_t>(rest.size(), kWarpSize)), block.warp_phases[warp]);
    }
    const auto spinning = std::ranges::find_if(threads, is_spinning);
    if (spinning != threads.end()) return spinning->stop.line;
    if (common_stop(threads).kind == Stop::end) return 0;
    start_phase(block);
  }
}

// The blocks of these numbers take turns, until all have ended.
void run_together(std::span<const int> numbers) {
  resident.resize(std::max(resident.size(), numbers.size()));
  std::vector<Block*> alive(numbers.size());
  for (size_t i = 0; i < numbers.size(); ++i) {
    alive[i] = &resident[i];
    start_block(resident[i], numbers[i]);
  }
  while (!alive.empty()) {
    has_progressed = false;
    int line = 0;
    std::ranges::shuffle(alive, chance());
    std::erase_if(alive, [&](Block* block) {
      line = run_block(*block);
      return line == 0;
    });
    if (!has_progressed) fault(fmt::format("the wait in line {} can never end", line));
  }
}

void run_grid() {
  open_memory();
  running = &now;
  std::vector<int> numbers = in_any_order(volume(now.config.grid));
  if (now.config.is_tuned && has_defect("wrong-tuned-kernels"))
    std::erase_if(numbers, [](int number) { return number % 2 == 0; });
  const size_t at_once = now.config.is_cooperative ? numbers.size() : 1;
  for (size_t first = 0; first < numbers.size(); first += at_once)
    run_together(std::span(numbers).subspan(first, at_once));
  running = nullptr;
}

}  // namespace

cudaError_t launch(const LaunchConfig& config, cudaStream_t stream, void (*body)(const void*),
                   std::span<const std::byte> parameters) {
  const auto [grid, block, shared_bytes, is_cooperative, is_tuned] = config;
  if (volume(grid) == 0 || grid.x > INT_MAX || grid.y > 65535 || grid.z > 65535 ||
      volume(block) == 0 || volume(block) > kMostThreads || block.z > 64 ||
      shared_bytes > most_shared_bytes()) {
    return cudaErrorInvalidConfiguration;
  }
  const size_t resident_blocks = has_defect("no-cooperative-launch") ? 0 : multiprocessors();
  if (is_cooperative && volume(grid) > resident_blocks) return cudaErrorCooperativeLaunchTooLarge;
  if (has_defect("wrong-architecture")) return cudaErrorNoKernelImageForDevice;
  if (has_defect("few-registers") && volume(block) > 128) return cudaErrorLaunchOutOfResources;
  return enqueue(stream, "launch", [=, frozen = std::vector(parameters.begin(), parameters.end())] {
    if (config.is_cooperative && has_defect("trap")) sticky_error() = cudaErrorLaunchFailure;
    kernel = body;
    now.config = config;
    now.parameters = frozen;
    // A cooperative kernel would wait for ever for blocks that are left out.
    spoils_shuffles = config.is_cooperative && has_defect("wrong-tuned-kernels");
    run_grid();
    return true;
  });
}

uint3 thread_index() { return now.thread_index; }
int own_lane() { return now.use.lane; }
uint3 block_index() { return now.block_index; }
dim3 block_size() { return now.config.block; }
dim3 grid_size() { return now.config.grid; }
void* dynamic_shared_memory() { return now.dynamic_shared.data(); }

void barrier(int line) { stop_at({Stop::barrier, line}); }
void warp_barrier(int line) { stop_at({Stop::warp_barrier, line}); }

uint64_t shuffle(unsigned lanes, uint64_t value, int source_lane, int line) {
  if (lanes != 0xffffffff) fault("only shuffles among all 32 lanes are emulated");
  warp_now[now.use.lane].offered = value;
  stop_at({Stop::shuffle, line});
  return spoils_shuffles ? value : warp_now[source_lane % kWarpSize].shown;
}

bool any(unsigned lanes, bool is_true, int line) {
  shuffle(lanes, is_true ? 1 : 0, 0, line);
  return std::any_of(warp_now, warp_now + kWarpSize,
                     [](const Thread& lane) { return lane.shown != 0; });
}

void meet_in_warp(void* own, WarpWork work, int line) {
  warp_now[now.use.lane].brought = own;
  meeting_work = work;
  stop_at({Stop::meeting, line});
}

std::vector<AsyncCopy>& pending_copies() { return warp_now[now.use.lane].copies; }

void spin(bool is_first_look, int line) {
  has_progressed |= is_first_look;
  stop_at({Stop::spin, line});
}

}  // namespace ddp::emulator
