// The Python that PYTHON names.
#pragma once

#include "support/process.h"

namespace ddp {

// It must succeed. Returns what it printed.
inline std::string run_python(const Words& arguments, const fs::path& folder) {
  const Outcome outcome = Process(Words{std::getenv("PYTHON")} + arguments, folder).wait();
  EXPECT_EQ(outcome.status, 0) << outcome;
  return outcome.out;
}

}  // namespace ddp
