#include <algorithm>
#include <sstream>

#include "engine/core/log.h"
#include "engine/core/stopwatch.h"
#include "engine/launch/handshake.h"
#include "engine/launch/host.h"
#include "engine/launch/rendezvous.h"
#include "engine/launch/stop.h"

namespace ddp {
namespace {

// Connections that may be open before their handshake, beside one for each rank still to come.
constexpr size_t kMostUnknownPeers = 256;

template <class T>
std::string first_few(const std::vector<T>& items) {
  const size_t named = std::min(items.size(), kMostNamed);
  return fmt::format("{}{}", fmt::join(items.data(), items.data() + named, ", "),
                     named < items.size() ? fmt::format(" and {} more", items.size() - named) : "");
}

class RendezvousServer {
 public:
  RendezvousServer(Descriptor listener, const Launch& launch, const RendezvousOptions& options)
      : listener_(std::move(listener)), launch_(launch), options_(options) {}

  Rendezvous run() {
    auto [own_end, servers_end] = socket_pair();
    present_[launch_.rank] = {.rank = launch_.rank,
                              .host = host_,
                              .socket = LineSocket(std::move(servers_end)),
                              .hostname = host_name()};
    poller_.watch(listener_.get(), kListener);
    for (bool told = false; std::ssize(present_) < launch_.size;) {
      if (pending_stop_signal() != 0) fail_soon(kNoRank, stopped_early(), kSignalPatience);
      if (pending_error_ && waited_.seconds() > error_due_at_) stop(*pending_error_);
      if (waited_.seconds() > options_.timeout) stop(pending_error_.value_or(timed_out()));
      if (waited_.seconds() > kQuietWait && !told) {
        told = true;
        note("waiting at {} for {}", place(), absent());
      }
      listen();
    }
    Rendezvous rendezvous{.to_server = {launch_.rank, host_, LineSocket(std::move(own_end))},
                          .size = launch_.size,
                          .address = address_};
    for (auto& [rank, link] : present_) {
      if (rank != launch_.rank) link.socket.send("start " + address_);
      rendezvous.ranks.push_back(std::move(link));
    }
    return rendezvous;
  }

 private:
  struct UnknownPeer {
    LineSocket socket;
    std::string challenge;
  };

  // The poller knows a rank by its number, and unknown peers by higher ones, in the order of
  // arrival.
  static constexpr int64_t kListener = -1;
  static constexpr int kNoRank = -1;

  void listen() {
    for (const int64_t id : poller_.wait(0.1)) {
      if (id == kListener) {
        accept_peers();
      } else if (id < launch_.size) {
        hear_rank(static_cast<int>(id));
      } else if (const auto peer = unknown_.find(id); peer != unknown_.end()) {
        const std::optional<std::string> line = peer->second.socket.read();
        if (line) handshake(peer->second, *line);
        if (line || peer->second.socket.closed()) unknown_.erase(peer);
      }
    }
  }

  // Several at a time, to keep the backlog short; not all, or a flood would keep ranks unheard.
  void accept_peers() {
    for (int i = 0; i < 64; ++i) {
      Descriptor socket = accept_from(listener_);
      const bool is_full =
          socket ? unknown_.size() + present_.size() >= kMostUnknownPeers + launch_.size
                 : errno == EMFILE;
      if (is_full && !unknown_.empty()) unknown_.erase(unknown_.begin());
      if (!socket) return;
      poller_.watch(socket.get(), next_id_);
      UnknownPeer peer{LineSocket(std::move(socket)), random_word()};
      peer.socket.send(banner_ + peer.challenge);
      unknown_[next_id_] = std::move(peer);
      ++next_id_;
    }
  }

  // A rank that gave up on a slow answer, or was restarted, may come again.
  void hear_rank(int rank) {
    const auto found = present_.find(rank);
    if (found == present_.end()) return;
    Link& link = found->second;
    if (link.socket.read() == "signal") fail_soon(kNoRank, stopped_early(), kSignalPatience);
    if (!link.socket.closed()) return;
    fail_soon(rank, link.lost_early());
    present_.erase(found);
  }

  void handshake(UnknownPeer& peer, const std::string& line) {
    const auto request = Signer{options_.token, "rank", peer.challenge}.verify(line);
    if (!request) return peer.socket.send("refused");

    Signer signature{options_.token, "server", ""};
    Link link;
    std::istringstream(*request) >> signature.challenge >> link.rank >> link.host >> link.hostname;
    if (link.rank < 0 || link.rank >= launch_.size) return;
    hear_rank(link.rank);  // its earlier connection may have closed just now
    if (const auto holder = present_.find(link.rank); holder != present_.end()) {
      peer.socket.send(signature.sign(fmt::format("taken {} {}", link.rank, holder->second.host)));
      return fail_soon(kNoRank,
                       bad_input("rank {} came twice, and {} not at all.", link.rank, absent())
                           .with(advice::kDistinctRanks));
    }
    peer.socket.send(signature.sign(fmt::format("welcome {} {}", launch_.rank, host_)));
    if (link.rank == awaited_rank_) pending_error_.reset();
    link.socket = std::move(peer.socket);
    poller_.watch(link.socket.descriptor(), link.rank);
    const std::string address = local_address(link.socket.descriptor());
    if (!is_loopback(address)) address_ = address;
    const int rank = link.rank;
    present_[rank] = std::move(link);
    hear_rank(rank);  // it may have given up on this one already
  }

  // Ends the rendezvous with `error` after `seconds`, unless `rank` comes back or all ranks come.
  void fail_soon(int rank, const Error& error, double seconds = kGrace) {
    if (pending_error_) return;
    pending_error_ = error;
    awaited_rank_ = rank;
    error_due_at_ = waited_.seconds() + seconds;
  }

  [[noreturn]] void stop(const Error& cause) {
    const Error error = options_.wording.apply(cause);
    for (const auto& [rank, link] : present_) {
      link.socket.send(fmt::format("stop {} {}", static_cast<int>(error.status), error.what()));
    }
    throw Error(error);
  }

  Error timed_out() const {
    return failure("{} did not come to {} within {} s.", absent(), place(), options_.timeout)
        .with(advice::kMissingRanks,
              options_.token.empty() ? "" : " and have the same DDP_MNIST_TOKEN");
  }

  std::string place() const {
    return fmt::format(
        "{} port {}{}", launch_.rendezvous_host, port_of(listener_),
        launch_.rendezvous_host.starts_with("localhost") || is_loopback(launch_.rendezvous_host)
            ? " (which no other host can reach by that name)"
            : "");
  }

  std::string absent() const {
    std::vector<int> ranks;
    for (int rank = 0; rank < launch_.size; ++rank) {
      if (!present_.contains(rank)) ranks.push_back(rank);
    }
    std::map<std::string, int> missing_tasks = launch_.tasks_of_node;
    for (const auto& [rank, link] : present_) --missing_tasks[link.host];
    std::vector<std::string> nodes;
    for (const auto& [node, count] : missing_tasks) {
      if (count > 0) nodes.push_back(node);
    }
    return name_ranks(ranks) + (nodes.empty() ? "" : " on " + first_few(nodes));
  }

  Descriptor listener_;
  const Launch& launch_;
  const RendezvousOptions& options_;
  std::string host_ = launch_.node.empty() ? host_name() : launch_.node;
  std::map<int, Link> present_;
  std::map<int64_t, UnknownPeer> unknown_;
  int64_t next_id_ = launch_.size;
  std::string banner_ = banner(launch_);
  std::string address_;
  Poller poller_;
  Stopwatch waited_;
  std::optional<Error> pending_error_;
  int awaited_rank_ = kNoRank;
  double error_due_at_ = 0;
};

}  // namespace

std::string name_ranks(const std::vector<int>& ranks) { return "rank " + first_few(ranks); }

Rendezvous host_rendezvous(Descriptor listener, const Launch& launch,
                           const RendezvousOptions& options) {
  reserve_connections(launch.size);
  return RendezvousServer(std::move(listener), launch, options).run();
}

}  // namespace ddp
