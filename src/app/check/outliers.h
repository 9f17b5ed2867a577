// Tells a slow node from noise. Noise only ever slows a measurement, and passes. So a suspect is
// measured four times more, and must be an outlier every time.
#pragma once

#include "app/check/findings.h"
#include "app/settings/settings.h"
#include "engine/dist/world.h"

namespace ddp {

struct Outlier {
  std::vector<int> ranks;  // one on the node at fault; or both ends of a link, if either may be
  double factor;           // by which it is slower than usual
};

// Ranks that take over twice as long as the median of their kind.
std::vector<Outlier> slow_ranks(const std::vector<double>& seconds, const Texts& kinds);

// A link is slow if it has under a tenth of the upper quartile's bandwidth. A node is at fault if
// all its outgoing links are slow, or all its incoming ones.
std::vector<Outlier> slow_nodes(const std::vector<LinkSpeed>& links);

// These two measure until they are sure. All ranks call them, and get the same results.
std::vector<Outlier> find_slow_ranks(World& world, std::vector<double> seconds, const Texts& kinds,
                                     const std::function<double()>& time_a_step);

// `links` gets the links from each host's first rank to the next two hosts'.
std::vector<Outlier> find_slow_nodes(World& world, const std::vector<int>& first_ranks,
                                     std::vector<LinkSpeed>& links);

}  // namespace ddp
