#pragma once

#include <cstdint>
#include <string>

#include "engine/core/stopwatch.h"

namespace ddp {

// Shows long work on stderr: a bar on a terminal, a plain line every ten seconds in a log.
class Progress {
 public:
  explicit Progress(std::string label);
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress() { erase(); }

  void show(int64_t done, int64_t total);

  // Makes room for other output.
  void erase();

 private:
  std::string label_;
  bool on_terminal_;
  bool drawn_ = false;
  Stopwatch since_shown_;
};

}  // namespace ddp
