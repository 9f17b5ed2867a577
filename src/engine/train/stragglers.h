#pragma once

#include <algorithm>

#include "engine/core/log.h"
#include "engine/dist/world.h"
#include "engine/launch/host.h"

namespace ddp {

// The median of the ranks that have had about as much work as that one, or more. One with clearly
// less is no measure for it.
inline double usual_seconds(int rank, const std::vector<double>& seconds,
                            const std::vector<double>& work) {
  std::vector<double> alike;
  for (size_t other = 0; other < seconds.size(); ++other) {
    if (work[other] >= 0.9 * work[rank]) alike.push_back(seconds[other]);
  }
  std::ranges::sort(alike);
  return alike[(alike.size() - 1) / 2];
}

// Names, once, a rank for which the others wait second after second. All ranks call it together.
class StragglerWatch {
 public:
  // After each burst: this rank's seconds without its waits, the slowest rank's with them, and the
  // samples or tokens that this rank has taken. Each window needs a fresh measurement of the waits.
  void add(World& world, double computing, double slowest, bool is_fresh, int64_t work) {
    if (has_told_ || world.size() == 1) return;
    computing_ += computing;
    work_ += static_cast<double>(work);
    window_ += slowest;
    if (window_ < 1 || !is_fresh) return;
    const std::vector<double> seconds = world.gather(computing_);
    const std::vector<double> usual =
        world.gather(usual_seconds(world.rank(), seconds, world.gather(work_)));
    const double window = window_;
    computing_ = 0;
    work_ = 0;
    window_ = 0;

    streaks_.resize(world.size());
    for (int rank = 0; rank < world.size(); ++rank) {
      const bool is_slow = usual[rank] > 0 && seconds[rank] > 1.5 * usual[rank] &&
                           seconds[rank] - usual[rank] > 0.2 * window;
      streaks_[rank] = is_slow ? streaks_[rank] + 1 : 0;
    }
    const auto rank = std::ranges::max_element(streaks_) - streaks_.begin();
    if (streaks_[rank] < kWindows) return;
    has_told_ = true;
    const std::string host = world.gather(host_name())[rank];
    if (!world.is_root()) return;
    note(
        "straggler: rank {} on {} takes {:.1f} times as long for its steps as the others, which "
        "wait for it. {}",
        rank, host, seconds[rank] / usual[rank], world.wording().say(advice::kFindStraggler, host));
  }

 private:
  static constexpr int kWindows = 5;  // in a row, each of at least a second

  double computing_ = 0;
  double work_ = 0;
  double window_ = 0;
  std::vector<int> streaks_;
  bool has_told_ = false;
};

}  // namespace ddp
