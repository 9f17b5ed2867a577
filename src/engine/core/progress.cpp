#include "engine/core/progress.h"

#include <unistd.h>

#include "engine/core/log.h"

namespace ddp {

Progress::Progress(std::string label)
    : label_(std::move(label)), on_terminal_(isatty(STDERR_FILENO) != 0) {}

void Progress::show(int64_t done, int64_t total) {
  if (done >= total || since_shown_.seconds() < (on_terminal_ ? 0.05 : 10)) return;
  since_shown_ = {};
  const int64_t percent = 100 * done / total;
  if (on_terminal_) {
    const std::string bar(percent * 30 / 100, '#');
    std::fputs(fmt::format("\r{} [{:.<30}] {:2}%", label_, bar, percent).c_str(), stderr);
    drawn_ = true;
  } else {
    note("{}: {}%", label_, percent);
  }
}

void Progress::erase() {
  if (drawn_) std::fputs("\r\033[K", stderr);
  drawn_ = false;
}

}  // namespace ddp
