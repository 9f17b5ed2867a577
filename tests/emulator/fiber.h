#pragma once

#include <csetjmp>
#include <cstddef>
#include <memory>
#include <span>

namespace ddp::emulator {

// A function on a stack of its own, which can stop part-way and go on later.
class Fiber {
 public:
  // `body` starts at the first resume(), and never returns.
  explicit Fiber(void (*body)()) : body_(body) {}

  // Runs the fiber until it calls yield().
  void resume();
  void yield();

  std::span<const std::byte> stack() const { return {stack_.get(), kStackBytes}; }

 private:
  // Not a power of two, or the tops of all stacks would compete for the same cache sets.
  static constexpr size_t kStackBytes = 64 * 1024 + 320;

  void (*body_)();
  std::unique_ptr<std::byte[]> stack_{new std::byte[kStackBytes]};
  bool started_ = false;
  std::jmp_buf place_{};
};

}  // namespace ddp::emulator
