#pragma once

#include "ops/backend.h"

namespace ddp {

// Names what the host does while it lives, for Nsight.
class ProfilerRange {
 public:
  ProfilerRange(Backend& backend, const char* name) : backend_(backend) {
    backend.open_range(name);
  }
  ProfilerRange(const ProfilerRange&) = delete;
  ProfilerRange& operator=(const ProfilerRange&) = delete;
  ~ProfilerRange() { backend_.close_range(); }

 private:
  Backend& backend_;
};

}  // namespace ddp
