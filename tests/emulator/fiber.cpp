// A context only gets a fiber onto its stack. Switching by swapcontext would cost a system call.
#include "emulator/fiber.h"

#include <ucontext.h>

#include <cstdlib>

namespace ddp::emulator {
namespace {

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
  if (_setjmp(resumer) != 0) return;
  if (started_) _longjmp(place_, 1);
  started_ = true;
  enter(body_, stack_.get(), kStackBytes);
}

void Fiber::yield() {
  if (_setjmp(place_) == 0) _longjmp(resumer, 1);
}

}  // namespace ddp::emulator
