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

// After these seconds a rank counts as silent. It is far longer than the time between two beats.
double silence_limit(const std::vector<RankState>& ranks) {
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
std::string name_ranks_that(const std::vector<RankState>& ranks, const Predicate& chosen) {
  std::vector<int> numbers;
  std::set<std::string> hosts;
  for (const RankState& state : ranks) {
    if (!chosen(state)) continue;
    if (numbers.size() < kMostNamed) hosts.insert(state.host);
    numbers.push_back(state.rank);
  }
  return numbers.empty() ? ""
                         : fmt::format("{} on {}", name_ranks(numbers), fmt::join(hosts, ", "));
}

std::string who_waits_where(const std::vector<RankState>& ranks) {
  std::map<std::string, std::vector<int>> waits;
  for (const RankState& state : ranks) {
    if (!state.wait.empty() && state.silent < silence_limit(ranks))
      waits[state.wait].push_back(state.rank);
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

std::string silent_message(const std::string& name, double timeout, const Wording& wording) {
  return fmt::format(
      "lost {}: silent for {} s. It is frozen, or its host or link is down. If it was only paused, "
      "{}.",
      name, timeout, wording.say(advice::kRaiseTimeout));
}

std::string reason_to_stop(const std::vector<RankState>& ranks, double timeout,
                           const Wording& wording) {
  if (std::ranges::any_of(ranks, [&](const RankState& state) { return state.silent > timeout; })) {
    // The ranks of one host fall silent a beat apart.
    const double least = std::max(timeout - silence_limit(ranks), timeout / 2);
    return silent_message(
        name_ranks_that(ranks, [&](const RankState& state) { return state.silent > least; }),
        timeout, wording);
  }
  if (std::ranges::any_of(ranks, [&](const RankState& state) { return state.waited <= timeout; })) {
    return "";
  }
  if (ranks.size() == 1) {
    return fmt::format(
        "gave up on the other ranks after {} s in {}. One has not started, or has died, frozen or "
        "lost its network; if it is only slow, {}.",
        timeout, ranks[0].wait, wording.say(advice::kRaiseTimeout));
  }
  return fmt::format(
      "deadlock: all ranks are alive and have waited for {} s ({}). Usually the network that MPI "
      "or NCCL chose does not join the nodes: {}. If it is only slow, {}.",
      timeout, who_waits_where(ranks), wording.say(advice::kTryInterfaces),
      wording.say(advice::kRaiseTimeout));
}

std::string describe_delay(const std::vector<RankState>& ranks) {
  if (std::ranges::max(ranks, {}, &RankState::waited).waited < kQuietWait) return "";
  std::string whom =
      name_ranks_that(ranks, [&](const RankState& p) { return p.silent >= silence_limit(ranks); });
  if (!whom.empty()) return fmt::format("waiting for {}, silent: {}", whom, who_waits_where(ranks));
  whom = name_ranks_that(ranks, [](const RankState& state) { return state.wait.empty(); });
  if (whom.empty()) return "waiting for the other ranks: " + who_waits_where(ranks);
  return fmt::format("waiting for {}, still at work: {}", whom, who_waits_where(ranks));
}

HeartbeatMonitor::HeartbeatMonitor(std::vector<Link> ranks, double timeout, Wording wording)
    : links_(std::move(ranks)),
      timeout_(timeout),
      wording_(std::move(wording)),
      pmi_(hostnames_of(links_), fmt::format("{}_{}", kProtocolName, random_word())) {
  for (const Link& link : links_) states_.push_back({.rank = link.rank, .host = link.host});
  thread_ = std::jthread([this] { run(); });
}

void HeartbeatMonitor::run() {
  for (size_t i = 0; i < links_.size(); ++i) {
    poller_.watch(links_[i].socket.descriptor(), static_cast<int64_t>(i));
  }
  RunningTime clock;
  for (double since_check = 0; !ended_;) {
    for (const int64_t i : poller_.wait(0.1)) {
      while (const auto line = links_[i].socket.read()) hear(i, *line);
      if (links_[i].socket.closed()) end_with("stop " + lost_message(links_[i].name()));
    }
    // A check looks at every rank, so it cannot follow every line.
    since_check += clock.lap();
    if (since_check < 0.1) continue;
    check_ranks(since_check);
    since_check = 0;
  }
  // Closing a socket with unread beats in it would reset it, and the last line could be lost.
  const Stopwatch waited;
  for (Link& link : links_) {
    while (link.socket.read(1 - waited.seconds())) continue;
  }
}

void HeartbeatMonitor::check_ranks(double passed) {
  const std::string why = reason_to_stop(states_, timeout_, wording_);
  if (!why.empty()) end_with("stop " + why);
  const std::string notice = describe_delay(states_);
  if (!notice.empty() && !told_of_delay_ && !ended_) note("{}", notice);
  told_of_delay_ = !notice.empty();
  for (RankState& state : states_) state.silent += passed;
}

void HeartbeatMonitor::hear(size_t i, const std::string& line) {
  const Link& link = links_[i];
  RankState& state = states_[i];
  state.silent = 0;
  if (line.starts_with("beat")) {
    state.waited = 0;
    state.wait.clear();
    std::istringstream words(line.substr(4));
    std::getline(words >> state.waited >> std::ws, state.wait);
    link.socket.send("beat");
  } else if (line.starts_with("failed ")) {
    end_with(fmt::format("{} {} {}", line, link.rank, link.name()));
  } else if (line == "signal") {
    end_with(line);
  } else if (line == "bye") {
    ++byes_;
    if (byes_ == links_.size()) end_with("bye");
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
  if (ended_) return;
  ended_ = true;
  for (const Link& link : links_) link.socket.send(line);
}

}  // namespace ddp
