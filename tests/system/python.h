// The Python that PYTHON names.
#pragma once

#include "support/process.h"

namespace ddp {

// Without importing them, which takes seconds.
inline bool python_has(const Words& modules) {
  const char* python = std::getenv("PYTHON");
  const char* probe = "import importlib.util as u, sys; assert all(map(u.find_spec, sys.argv[1:]))";
  return python != nullptr && Process(Words{python, "-c", probe} + modules, ".").wait().status == 0;
}

// It must succeed. Returns what it printed.
inline std::string run_python(const Words& arguments, const fs::path& folder) {
  const Outcome outcome = Process(Words{std::getenv("PYTHON")} + arguments, folder).wait();
  EXPECT_EQ(outcome.status, 0) << outcome;
  return outcome.out;
}

}  // namespace ddp
