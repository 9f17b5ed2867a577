#include <sys/resource.h>

#include <algorithm>
#include <sstream>

#include "dist/greeting.h"
#include "dist/host.h"
#include "dist/meeting.h"
#include "dist/stop.h"
#include "util/error.h"
#include "util/log.h"
#include "util/stopwatch.h"

namespace ddp {
namespace {

constexpr size_t kMostStrangers = 256;

// The server holds a socket for each rank, and the usual soft limit is 1024.
void allow_many_descriptors() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

template <class T>
std::string first_few(const std::vector<T>& items) {
  const size_t named = std::min(items.size(), kMostNamed);
  return fmt::format("{}{}", fmt::join(items.data(), items.data() + named, ", "),
                     named < items.size() ? fmt::format(" and {} more", items.size() - named) : "");
}

class MeetingServer {
 public:
  MeetingServer(Descriptor listener, const Launch& launch, const MeetingOptions& options)
      : listener_(std::move(listener)), launch_(launch), options_(options) {}

  Meeting run() {
    auto [own_end, servers_end] = socket_pair();
    present_[launch_.rank] = {launch_.rank, host_, LineSocket(std::move(servers_end))};
    for (bool told = false; std::ssize(present_) < launch_.size;) {
      if (pending_stop_signal() != 0) doubt(-1, stopped_early(), kSignalPatience);
      if (doubt_ && waited_.seconds() > doubt_until_) stop(*doubt_);
      if (waited_.seconds() > options_.timeout) stop(doubt_.value_or(timed_out()));
      if (waited_.seconds() > kQuietWait && !std::exchange(told, true)) {
        note("waiting at {} for {}", place(), absent());
      }
      listen();
    }
    Meeting meeting{{launch_.rank, host_, LineSocket(std::move(own_end))}, {}, {}};
    for (auto& [rank, link] : present_) {
      if (rank != launch_.rank) link.socket.send("start");
      meeting.ranks.push_back(std::move(link));
    }
    return meeting;
  }

 private:
  struct Stranger {
    LineSocket socket;
    std::string challenge;
    bool done = false;
  };

  void listen() {
    std::vector<int> watched{listener_.get()};
    for (const Stranger& stranger : strangers_) watched.push_back(stranger.socket.descriptor());
    for (const auto& [rank, link] : present_) watched.push_back(link.socket.descriptor());
    const std::vector<size_t> ready = wait_readable(watched, 0.1);
    if (!ready.empty() && ready.back() > strangers_.size()) forget_those_who_left();
    for (const size_t i : ready) {
      if (i > 0 && i <= strangers_.size()) hear(strangers_[i - 1]);
    }
    std::erase_if(strangers_, [](const Stranger& stranger) { return stranger.done; });

    if (Descriptor socket = accept_from(listener_)) {
      if (strangers_.size() == kMostStrangers) strangers_.erase(strangers_.begin());
      strangers_.push_back({LineSocket(std::move(socket)), random_word()});
      strangers_.back().socket.send(banner(launch_) + strangers_.back().challenge);
    }
  }

  // A rank that gave up on a slow answer, or was restarted, may come again.
  void forget_those_who_left() {
    for (auto& [rank, link] : present_) {
      if (link.socket.read() == "signal") doubt(-1, stopped_early(), kSignalPatience);
    }
    std::erase_if(present_, [this](auto& entry) {
      const Link& link = entry.second;
      if (!link.socket.closed()) return false;
      doubt(link.rank, failure("lost {}: it ended before all ranks had come. Its log or the "
                               "launcher's says why.",
                               link.name()));
      return true;
    });
  }

  void hear(Stranger& stranger) {
    const std::optional<std::string> line = stranger.socket.read();
    stranger.done = line || stranger.socket.closed();
    if (!line) return;
    const auto greeting = Signature{options_.token, "rank", stranger.challenge}.verify(*line);
    if (!greeting) {
      // That version speaks first, and knows no token.
      if (options_.token.empty() && line->starts_with("ddp_mnist 0.1.0 job=" + launch_.job + " ")) {
        doubt(-1, bad_input("a rank runs version 0.1.0. Give all ranks the same ddp_mnist."));
      }
      return stranger.socket.send("refused");
    }

    Signature signature{options_.token, "server", ""};
    Link link;
    std::istringstream(*greeting) >> signature.challenge >> link.rank >> link.host;
    if (link.rank < 0 || link.rank >= launch_.size) return;
    if (const auto holder = present_.find(link.rank); holder != present_.end()) {
      stranger.socket.send(
          signature.sign(fmt::format("taken {} {}", link.rank, holder->second.host)));
      return doubt(-1, bad_input("rank {} came twice, and {} not at all. {}", link.rank, absent(),
                                 kDuplicateCure));
    }
    stranger.socket.send(signature.sign(fmt::format("welcome {} {}", launch_.rank, host_)));
    if (link.rank == doubted_rank_) doubt_.reset();
    link.socket = std::move(stranger.socket);
    present_[link.rank] = std::move(link);
  }

  // Ends the meeting soon, unless `rank` comes, or all do.
  void doubt(int rank, const Error& error, double seconds = kGrace) {
    if (doubt_) return;
    doubt_ = error;
    doubted_rank_ = rank;
    doubt_until_ = waited_.seconds() + seconds;
  }

  [[noreturn]] void stop(const Error& error) {
    for (const auto& [rank, link] : present_) {
      link.socket.send(fmt::format("stop {} {}", static_cast<int>(error.status), error.what()));
    }
    throw Error(error);
  }

  Error timed_out() const {
    return failure(
        "{} did not come to {} within {} s. Check that all ranks started and can reach that "
        "port{}; --port and --timeout change it and the wait.",
        absent(), place(), options_.timeout,
        options_.token.empty() ? "" : " and have the same DDP_MNIST_TOKEN");
  }

  std::string place() const {
    return fmt::format(
        "{} port {}{}", launch_.meeting_host, port_of(listener_),
        launch_.meeting_host.starts_with("localhost") || is_loopback(launch_.meeting_host)
            ? " (which no other host can reach by that name)"
            : "");
  }

  std::string absent() const {
    std::vector<int> ranks;
    for (int rank = 0; rank < launch_.size; ++rank) {
      if (!present_.contains(rank)) ranks.push_back(rank);
    }
    std::map<std::string, int> lacking = launch_.tasks_of_node;
    for (const auto& [rank, link] : present_) --lacking[link.host];
    std::vector<std::string> nodes;
    for (const auto& [node, count] : lacking) {
      if (count > 0) nodes.push_back(node);
    }
    return name_ranks(ranks) + (nodes.empty() ? "" : " on " + first_few(nodes));
  }

  Descriptor listener_;
  const Launch& launch_;
  const MeetingOptions& options_;
  std::string host_ = launch_.node.empty() ? host_name() : launch_.node;
  std::map<int, Link> present_;
  std::vector<Stranger> strangers_;
  Stopwatch waited_;
  std::optional<Error> doubt_;
  int doubted_rank_ = -1;
  double doubt_until_ = 0;
};

}  // namespace

std::string name_ranks(const std::vector<int>& ranks) { return "rank " + first_few(ranks); }

Meeting host_meeting(Descriptor listener, const Launch& launch, const MeetingOptions& options) {
  allow_many_descriptors();
  return MeetingServer(std::move(listener), launch, options).run();
}

}  // namespace ddp
