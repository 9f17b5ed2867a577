#include "engine/launch/heartbeat_monitor.h"

#include <algorithm>
#include <set>
#include <sstream>

#include "engine/core/error.h"
#include "engine/core/log.h"
#include "engine/core/stopwatch.h"
#include "engine/launch/handshake.h"

namespace ddp {
namespace {

// Far longer than the time between two beats.
double missed_beats(const std::vector<Pulse>& ranks) {
  return std::max(2.0, 2 * beat_period(ranks.size()));
}

std::vector<std::string> hostnames_of(const std::vector<Link>& links) {
  std::vector<std::string> names;
  names.reserve(links.size());
  for (const Link& link : links) names.push_back(link.hostname);
  return names;
}

// As "rank 2, 3 on node2". Empty if there is none.
template <class Predicate>
std::string name_those(const std::vector<Pulse>& ranks, const Predicate& chosen) {
  std::vector<int> numbers;
  std::set<std::string> hosts;
  for (const Pulse& pulse : ranks) {
    if (!chosen(pulse)) continue;
    if (numbers.size() < kMostNamed) hosts.insert(pulse.host);
    numbers.push_back(pulse.rank);
  }
  return numbers.empty() ? ""
                         : fmt::format("{} on {}", name_ranks(numbers), fmt::join(hosts, ", "));
}

std::string who_waits_where(const std::vector<Pulse>& ranks) {
  std::map<std::string, std::vector<int>> waits;
  for (const Pulse& pulse : ranks) {
    if (!pulse.wait.empty() && pulse.silent < missed_beats(ranks))
      waits[pulse.wait].push_back(pulse.rank);
  }
  std::vector<std::string> parts;
  parts.reserve(waits.size());
  for (const auto& [wait, numbers] : waits) parts.push_back(name_ranks(numbers) + " in " + wait);
  return fmt::format("{}", fmt::join(parts, "; "));
}

}  // namespace

double beat_period(size_t ranks) { return std::max(0.25, static_cast<double>(ranks) / 1000); }

std::string lost_message(const std::string& name) {
  return "lost " + name + ": it ended before the job did. Its log or the launcher's says why.";
}

std::string silent_message(const std::string& name, double timeout) {
  return fmt::format(
      "lost {}: silent for {} s. It is frozen, or its host or link is down. If it was only paused, "
      "raise --timeout.",
      name, timeout);
}

std::string verdict(const std::vector<Pulse>& ranks, double timeout) {
  if (std::ranges::any_of(ranks, [&](const Pulse& pulse) { return pulse.silent > timeout; })) {
    // The ranks of one host fall silent a beat apart.
    const double least = std::max(timeout - missed_beats(ranks), timeout / 2);
    return silent_message(
        name_those(ranks, [&](const Pulse& pulse) { return pulse.silent > least; }), timeout);
  }
  if (std::ranges::any_of(ranks, [&](const Pulse& pulse) { return pulse.waited <= timeout; })) {
    return "";
  }
  if (ranks.size() == 1) {
    return fmt::format(
        "gave up on the other ranks after {} s in {}. One has not started, or has died, frozen or "
        "lost its network; if it is only slow, raise --timeout.",
        timeout, ranks[0].wait);
  }
  return fmt::format(
      "deadlock: all ranks are alive and have waited for {} s ({}). Usually the network that MPI "
      "or NCCL chose does not join the nodes: try `ddp_mnist check`, and UCX_NET_DEVICES or "
      "NCCL_SOCKET_IFNAME. If it is only slow, raise --timeout.",
      timeout, who_waits_where(ranks));
}

std::string hold_up(const std::vector<Pulse>& ranks) {
  if (std::ranges::max(ranks, {}, &Pulse::waited).waited < kQuietWait) return "";
  std::string whom =
      name_those(ranks, [&](const Pulse& p) { return p.silent >= missed_beats(ranks); });
  if (!whom.empty()) return fmt::format("waiting for {}, silent: {}", whom, who_waits_where(ranks));
  whom = name_those(ranks, [](const Pulse& pulse) { return pulse.wait.empty(); });
  if (whom.empty()) return "waiting for the other ranks: " + who_waits_where(ranks);
  return fmt::format("waiting for {}, still at work: {}", whom, who_waits_where(ranks));
}

HeartbeatMonitor::HeartbeatMonitor(std::vector<Link> ranks, double timeout)
    : links_(std::move(ranks)),
      timeout_(timeout),
      pmi_(hostnames_of(links_), "ddp_mnist_" + random_word()) {
  for (const Link& link : links_) pulses_.push_back({link.rank, link.host, 0, "", 0});
  thread_ = std::jthread([this] { run(); });
}

void HeartbeatMonitor::run() {
  for (size_t i = 0; i < links_.size(); ++i) {
    poller_.watch(links_[i].socket.descriptor(), static_cast<int64_t>(i));
  }
  RunningTime clock;
  for (double unjudged = 0; !ended_;) {
    for (const int64_t i : poller_.wait(0.1)) {
      while (const auto line = links_[i].socket.read()) hear(i, *line);
      if (links_[i].socket.closed()) end_with("stop " + lost_message(links_[i].name()));
    }
    // Judging looks at every rank, so it cannot follow every line.
    unjudged += clock.lap();
    if (unjudged >= 0.1) judge(std::exchange(unjudged, 0));
  }
  // Closing a socket with unread beats in it would reset it, and the last line could be lost.
  const Stopwatch waited;
  for (Link& link : links_) {
    while (link.socket.read(1 - waited.seconds())) continue;
  }
}

void HeartbeatMonitor::judge(double passed) {
  if (const std::string why = verdict(pulses_, timeout_); !why.empty()) end_with("stop " + why);
  const std::string notice = hold_up(pulses_);
  if (!std::exchange(told_of_hold_up_, !notice.empty()) && !notice.empty() && !ended_) {
    note("{}", notice);
  }
  for (Pulse& pulse : pulses_) pulse.silent += passed;
}

void HeartbeatMonitor::hear(size_t i, const std::string& line) {
  const Link& link = links_[i];
  Pulse& pulse = pulses_[i];
  pulse.silent = 0;
  if (line.starts_with("beat")) {
    pulse.waited = 0;
    pulse.wait.clear();
    std::istringstream words(line.substr(4));
    std::getline(words >> pulse.waited >> std::ws, pulse.wait);
    link.socket.send("beat");
  } else if (line.starts_with("failed ")) {
    end_with(fmt::format("{} {} {}", line, link.rank, link.name()));
  } else if (line == "signal") {
    end_with(line);
  } else if (line == "bye") {
    if (++byes_ == links_.size()) end_with("bye");
  } else {
    ++pmi_requests_;
    const auto [to, answer] = pmi_.answer(line);
    if (to == PmiServer::Answer::asker) link.socket.send(answer);
    for (size_t j = 0; to == PmiServer::Answer::all && j < links_.size(); ++j) {
      links_[j].socket.send(answer);
    }
    if (to == PmiServer::Answer::abort) {
      end_with(fmt::format("stop MPI gave up in {}. {}", link.name(), answer));
    }
  }
}

void HeartbeatMonitor::end_with(const std::string& line) {
  if (std::exchange(ended_, true)) return;
  for (const Link& link : links_) link.socket.send(line);
}

}  // namespace ddp
