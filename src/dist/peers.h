#pragma once

#include <functional>
#include <string>

namespace ddp {

// The part of World that cuda/ needs, free of MPI and C++20. `what` names a wait in messages.
class Peers {
 public:
  virtual ~Peers() = default;
  virtual int rank() const = 0;
  virtual int size() const = 0;

  // Rank 0's bytes, to all.
  virtual void broadcast(std::string& bytes) = 0;

  // Spins, and lets other ranks have the core if it takes more than a moment. The watchdog ends a
  // wait that is in vain.
  virtual void wait_until(const std::function<bool()>& done, const char* what) = 0;

  // The same for a call that cannot be polled.
  virtual void guarded(const char* what, const std::function<void()>& blocking_call) = 0;
};

}  // namespace ddp
