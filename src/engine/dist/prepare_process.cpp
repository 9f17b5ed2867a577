// This file is compiled by itself, so that only a program that calls prepare_process() links it.
#include "engine/dist/prepare_process.h"

#include <fcntl.h>

#include "engine/dist/cores.h"
#include "engine/launch/stop.h"

namespace ddp {
namespace {

// Runs before any library opens a file or starts a thread, so all threads block the stop signals.
void before_libraries(int /*argc*/, char** /*argv*/, char** /*environment*/) {
  // The next socket or file would take the place of a closed stream, and get what is printed. One
  // that is open for reading keeps the place, and writing still fails.
  for (const int stream : {0, 1, 2}) {
    if (fcntl(stream, F_GETFD) < 0) open("/dev/null", O_RDONLY);
  }
  sigset_t blocked = stop_signals();
  // UCX, which MPI may bring in, takes SIGHUP for itself as it loads, and the ranks would outlive
  // their terminal. prepare_process() gives it back, but can no longer see whether nohup had it
  // ignored.
  if (std::signal(SIGHUP, SIG_IGN) == SIG_IGN) sigaddset(&blocked, SIGHUP);
  sigprocmask(SIG_BLOCK, &blocked, nullptr);
}
[[gnu::used, gnu::section(".preinit_array")]] constexpr auto kFirstOfAll = before_libraries;

}  // namespace

void prepare_process() {
  std::signal(SIGHUP, SIG_DFL);
  // A closed pipe or a file size limit must fail that one write, and not end the run unsaved.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  unpin_main_thread();
}

}  // namespace ddp
