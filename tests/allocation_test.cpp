// A program of its own, because it replaces the C library's allocator with one that counts.
#include <atomic>

#include "cpu/fast_backend.h"
#include "support/scratch.h"
#include "train/placed_data.h"
#include "train/profiler.h"

namespace {
std::atomic<int> allocations;
}

extern "C" {
void* __libc_memalign(size_t alignment, size_t size);

void* aligned_alloc(size_t alignment, size_t size) noexcept {
  ++allocations;
  return __libc_memalign(alignment, size);
}
void* memalign(size_t alignment, size_t size) noexcept { return aligned_alloc(alignment, size); }
void* malloc(size_t size) noexcept { return aligned_alloc(alignof(max_align_t), size); }
int posix_memalign(void** memory, size_t alignment, size_t size) noexcept {
  *memory = aligned_alloc(alignment, size);
  return *memory == nullptr ? ENOMEM : 0;
}
}

namespace ddp {
namespace {

int allocations_in_steps(const ModelSpec& spec, const UpdateRule& rule, int threads) {
  const int at_start = allocations;
  World world({}, {}, nullptr);
  const auto backend = make_fast_backend(threads);
  const auto communicator = make_fast_communicator(world);
  Model model(*backend, spec, 64);
  model.load_state_dict(model.layout().random_tensors(0));
  Optimizer optimizer(*backend, model, rule);
  const Replica replica{world, *backend, model};
  const PlainReducer plain(model, *communicator, optimizer);
  std::unique_ptr<Reducer> reducer = std::make_unique<OverlappingReducer>(plain, 0);
  if (optimizer.is_plain_sgd()) reducer = std::make_unique<FusedSgdReducer>(1, [] {});
  Profiler profiler(std::move(reducer), replica, *communicator, "");
  const PlacedData data(*backend, toy_dataset(400, 28, 28, 10, 0), {});
  const auto state = backend->make<StepState>();
  const auto step = [&](int slice) {
    replica.step(data.samples(), slice, state.get(), profiler, {Schedule::cosine, 0.01, 0, 2, 9});
  };
  step(64);  // starts the threads
  const int before = allocations;
  EXPECT_GT(before, at_start) << "allocations are not being counted";
  for (const int slice : {64, optimizer.is_plain_sgd() ? 50 : 150, 7}) step(slice);
  return allocations - before;
}

TEST(Step, AllocatesNothing) {
  for (const ModelSpec& spec :
       {ModelSpec{784, {}, 10}, ModelSpec{784, {256, 128}, 10},
        ModelSpec{784, {}, 10, {Criterion::mse}},
        ModelSpec{784, {64}, 10, {.smoothing = 0.1F}, {.probability = 0.5F}}}) {
    for (const int threads : {1, 2}) {
      EXPECT_EQ(allocations_in_steps(spec, {.kind = UpdateRule::sgd}, threads), 0);
      EXPECT_EQ(allocations_in_steps(spec, {.kind = UpdateRule::adamw, .max_norm = 0.1F}, threads),
                0);
    }
  }
}

}  // namespace
}  // namespace ddp
