// What `ddp_mnist check` finds out. docs/troubleshooting.md describes it for its readers.
#pragma once

#include <algorithm>
#include <set>
#include <string>
#include <vector>

namespace ddp {

struct RankFacts {
  int rank = 0;
  std::string host;
  int local_rank = 0;
  std::string cpus;
  std::string device;
  std::string libraries;
  std::string nccl_settings;
  std::string data;
  double step_seconds = 0;     // of a training step with no communication
  double step_difference = 0;  // the largest gap to the weights that the plain CPU step gives
};

// Bandwidths are in GB/s.
struct LinkSpeed {
  int from = 0;
  int to = 0;
  double latency_seconds = 0;
  double bandwidth = 0;
  bool verified = true;
};

struct AllReduceSpeed {
  size_t bytes = 0;
  double seconds = 0;
  double bus_bandwidth = 0;
  bool verified = true;
};

// The same on all ranks. After several rounds, each link and each size has its worst result.
struct Findings {
  std::vector<RankFacts> ranks;
  std::vector<LinkSpeed> links;
  std::vector<LinkSpeed> host_links;  // between the hosts' first ranks
  std::vector<AllReduceSpeed> all_reduce;
  std::string communicator;
  std::string transport;
  std::string output;
  int rounds = 0;
  std::vector<std::string> warnings;
  std::set<std::string> exclude;      // hosts that are far slower than the others
  std::vector<std::string> failures;  // each with its fix

  // The best that any size of all-reduce reached.
  double bus_bandwidth() const {
    double best = 0;
    for (const AllReduceSpeed& speed : all_reduce) best = std::max(best, speed.bus_bandwidth);
    return best;
  }
  RankFacts slowest_rank() const { return std::ranges::max(ranks, {}, &RankFacts::step_seconds); }
  LinkSpeed slowest_link() const { return std::ranges::min(links, {}, &LinkSpeed::bandwidth); }
};

std::string findings_text(const Findings& findings);
std::string findings_json(const Findings& findings);

}  // namespace ddp
