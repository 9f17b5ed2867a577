// A program of its own, because it replaces the C library's allocator with one that counts.
#include <atomic>

#include "app/tasks/classification.h"
#include "app/tasks/images_of.h"
#include "engine/cpu/fast_backend.h"
#include "engine/train/profiler.h"
#include "support/scratch.h"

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

int allocations_in_steps(const Settings& settings, const UpdateRule& rule, int threads) {
  const int at_start = allocations;
  World world({}, {}, nullptr);
  const auto backend = make_fast_backend(threads);
  const auto communicator = make_fast_communicator(world);
  ModelDescription description = settings.description;
  description.input = {1, 28, 28};
  description.classes = 10;
  Model model(*backend, Classification(description, settings.recipe).as_forward(), 64);
  model.load_state_dict(model.layout().random_tensors(0));
  Optimizer optimizer(*backend, model, rule);
  const Replica replica{world, *backend, model};
  Profiler profiler(replica, *communicator, "");
  const ImageLoader data(*backend, images_of(toy_dataset(400, 28, 28, 10, 0), description));
  const auto state = backend->make<StepState>();
  const int largest_batch = rule.is_plain_sgd() ? 64 : 150;
  const Step recorded(
      replica,
      rule.is_plain_sgd()
          ? std::make_unique<Reducer>(model, *communicator, optimizer)
          : std::make_unique<OverlappingReducer>(model, *communicator, optimizer, 0),
      {{Schedule::cosine, 0.01, 0, 2, 9}, state.get(), largest_batch});
  const auto step = [&](int size) { recorded.run(data.samples(), size, profiler); };
  step(64);  // starts the threads
  const int before = allocations;
  EXPECT_GT(before, at_start) << "allocations are not being counted";
  for (const int size : {64, rule.is_plain_sgd() ? 50 : 150, 7}) step(size);
  return allocations - before;
}

TEST(Step, AllocatesNothing) {
  for (const Settings& settings :
       {Settings{},
        {{.model = "mlp"}},
        {.recipe = {.loss = "mse"}},
        {{.model = "mlp", .hidden = {64}}, {.dropout = 0.5, .label_smoothing = 0.1}}}) {
    for (const int threads : {1, 2}) {
      EXPECT_EQ(allocations_in_steps(settings, {.kind = UpdateRule::sgd}, threads), 0);
      EXPECT_EQ(
          allocations_in_steps(settings, {.kind = UpdateRule::adamw, .max_norm = 0.1F}, threads),
          0);
    }
  }
}

}  // namespace
}  // namespace ddp
