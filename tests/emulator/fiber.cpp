// A context only gets a fiber onto its stack. Switching by swapcontext would cost a system call.
#include "emulator/fiber.h"

#include <ucontext.h>

#include <cstdlib>

namespace ddp::emulator {
namespace {

// The compiler's own jumps are much faster than glibc's, but not every processor has them. The jump
// must not be in the same function as its SET_JUMP, so it is never inlined.
#ifdef __x86_64__
#define SET_JUMP(place) __builtin_setjmp(reinterpret_cast<void**>(place))
[[gnu::noinline]] void jump_to(std::jmp_buf place) {
  __builtin_longjmp(reinterpret_cast<void**>(place), 1);
}
#else
#define SET_JUMP(place) _setjmp(place)
void jump_to(std::jmp_buf place) { _longjmp(place, 1); }
#endif

std::jmp_buf resumer;

[[noreturn]] void enter(void (*body)(), void* stack, size_t bytes) {
  ucontext_t context{};
  getcontext(&context);
  context.uc_stack = {.ss_sp = stack, .ss_flags = 0, .ss_size = bytes};
  makecontext(&context, body, 0);
  setcontext(&context);
  std::abort();
}

}  // namespace

void Fiber::resume() {
  if (SET_JUMP(resumer) != 0) return;
  if (started_) jump_to(place_);
  started_ = true;
  enter(body_, stack_.get(), kStackBytes);
}

void Fiber::yield() {
  if (SET_JUMP(place_) == 0) jump_to(resumer);
}

}  // namespace ddp::emulator
