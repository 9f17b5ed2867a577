#pragma once

#include <sys/types.h>

#include "support/scratch.h"

namespace ddp {

using Words = std::vector<std::string>;

Words operator+(Words a, const Words& b);

// Splits at spaces.
Words words(const std::string& text);

struct Outcome {
  int status = 0;  // 128 + the signal, if one ended it
  std::string out;
  std::string err;
  int64_t peak_bytes = 0;  // of resident memory
};

// For a failed expectation's message.
std::ostream& operator<<(std::ostream& stream, const Outcome& outcome);

// A command that runs in `folder`. As with env(1), it may start with NAME=value words. It inherits
// no launcher's variables, sees no GPU, and its proxy leads nowhere, so it can reach no real
// mirror.
class Process {
 public:
  Process(const Words& command, const fs::path& folder);
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process();

  pid_t id() const { return id_; }

  // Both throw if it takes so long that the command must be hanging.
  void wait_for_output(const std::string& text) const;
  Outcome wait();

 private:
  Scratch streams_;
  pid_t id_ = 0;
};

int occurrences(const std::string& text, const std::string& part);

}  // namespace ddp
