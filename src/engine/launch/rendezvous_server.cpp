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

// Beside one for each rank that is still to come.
constexpr size_t kMostStrangers = 256;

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
    present_[launch_.rank] = {launch_.rank, host_, LineSocket(std::move(servers_end)), host_name()};
    poller_.watch(listener_.get(), kListener);
    for (bool told = false; std::ssize(present_) < launch_.size;) {
      if (pending_stop_signal() != 0) doubt(-1, stopped_early(), kSignalPatience);
      if (doubt_ && waited_.seconds() > doubt_until_) stop(*doubt_);
      if (waited_.seconds() > options_.timeout) stop(doubt_.value_or(timed_out()));
      if (waited_.seconds() > kQuietWait && !std::exchange(told, true)) {
        note("waiting at {} for {}", place(), absent());
      }
      listen();
    }
    Rendezvous rendezvous{
        {launch_.rank, host_, LineSocket(std::move(own_end))}, {}, {}, launch_.size, address_};
    for (auto& [rank, link] : present_) {
      if (rank != launch_.rank) link.socket.send("start " + address_);
      rendezvous.ranks.push_back(std::move(link));
    }
    return rendezvous;
  }

 private:
  struct Stranger {
    LineSocket socket;
    std::string challenge;
  };

  // The poller knows a rank by its number, and strangers by higher ones, in the order of arrival.
  static constexpr int64_t kListener = -1;

  void listen() {
    for (const int64_t id : poller_.wait(0.1)) {
      if (id == kListener) {
        accept_strangers();
      } else if (id < launch_.size) {
        hear_rank(static_cast<int>(id));
      } else if (const auto stranger = strangers_.find(id); stranger != strangers_.end()) {
        const std::optional<std::string> line = stranger->second.socket.read();
        if (line) handshake(stranger->second, *line);
        if (line || stranger->second.socket.closed()) strangers_.erase(stranger);
      }
    }
  }

  // Several at a time, to keep the backlog short; not all, or a flood would keep ranks unheard.
  void accept_strangers() {
    for (int i = 0; i < 64; ++i) {
      Descriptor socket = accept_from(listener_);
      const bool is_full =
          socket ? strangers_.size() + present_.size() >= kMostStrangers + launch_.size
                 : errno == EMFILE;
      if (is_full && !strangers_.empty()) strangers_.erase(strangers_.begin());
      if (!socket) return;
      poller_.watch(socket.get(), next_id_);
      const Stranger& stranger =
          strangers_[next_id_++] = {LineSocket(std::move(socket)), random_word()};
      stranger.socket.send(banner_ + stranger.challenge);
    }
  }

  // A rank that gave up on a slow answer, or was restarted, may come again.
  void hear_rank(int rank) {
    const auto found = present_.find(rank);
    if (found == present_.end()) return;
    Link& link = found->second;
    if (link.socket.read() == "signal") doubt(-1, stopped_early(), kSignalPatience);
    if (!link.socket.closed()) return;
    doubt(rank, link.lost_early());
    present_.erase(found);
  }

  void handshake(Stranger& stranger, const std::string& line) {
    const auto request = Signature{options_.token, "rank", stranger.challenge}.verify(line);
    if (!request) return stranger.socket.send("refused");

    Signature signature{options_.token, "server", ""};
    Link link;
    std::istringstream(*request) >> signature.challenge >> link.rank >> link.host >> link.hostname;
    if (link.rank < 0 || link.rank >= launch_.size) return;
    hear_rank(link.rank);  // its earlier connection may have closed just now
    if (const auto holder = present_.find(link.rank); holder != present_.end()) {
      stranger.socket.send(
          signature.sign(fmt::format("taken {} {}", link.rank, holder->second.host)));
      return doubt(-1, bad_input("rank {} came twice, and {} not at all. {}", link.rank, absent(),
                                 kDuplicateFix));
    }
    stranger.socket.send(signature.sign(fmt::format("welcome {} {}", launch_.rank, host_)));
    if (link.rank == doubted_rank_) doubt_.reset();
    link.socket = std::move(stranger.socket);
    poller_.watch(link.socket.descriptor(), link.rank);
    const std::string address = local_address(link.socket.descriptor());
    if (!is_loopback(address)) address_ = address;
    const int rank = link.rank;
    present_[rank] = std::move(link);
    hear_rank(rank);  // it may have given up on this one already
  }

  // Ends the rendezvous soon, unless `rank` comes, or all do.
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
        "{} did not come to {} within {} s. Check that all ranks started the same ddp_mnist and "
        "can reach that port{}; --port and --timeout change it and the wait.",
        absent(), place(), options_.timeout,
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
  const RendezvousOptions& options_;
  std::string host_ = launch_.node.empty() ? host_name() : launch_.node;
  std::map<int, Link> present_;
  std::map<int64_t, Stranger> strangers_;
  int64_t next_id_ = launch_.size;
  std::string banner_ = banner(launch_);
  std::string address_;
  Poller poller_;
  Stopwatch waited_;
  std::optional<Error> doubt_;
  int doubted_rank_ = -1;
  double doubt_until_ = 0;
};

}  // namespace

std::string name_ranks(const std::vector<int>& ranks) { return "rank " + first_few(ranks); }

Rendezvous host_rendezvous(Descriptor listener, const Launch& launch,
                           const RendezvousOptions& options) {
  reserve_connections(launch.size);
  return RendezvousServer(std::move(listener), launch, options).run();
}

}  // namespace ddp
