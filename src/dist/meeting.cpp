#include "dist/meeting.h"

#include <sys/resource.h>

#include <algorithm>
#include <charconv>
#include <thread>

#include "build_info.h"
#include "dist/socket.h"
#include "util/error.h"
#include "util/log.h"
#include "util/stopwatch.h"

namespace ddp {
namespace {

constexpr size_t kMostStrangers = 256;

std::string greeting_up_to_rank(const Launch& launch) {
  return fmt::format("ddp_mnist {} job={} size={} rank=", kVersion, launch.job, launch.size);
}

std::optional<int> rank_in(const std::string& greeting, const Launch& launch) {
  const std::string expected = greeting_up_to_rank(launch);
  if (!greeting.starts_with(expected)) return std::nullopt;
  int rank = -1;
  std::from_chars(greeting.data() + expected.size(), greeting.data() + greeting.size(), rank);
  if (rank < 0 || rank >= launch.size || rank == launch.rank) return std::nullopt;
  return rank;
}

// The server holds a socket for each rank, and the usual soft limit is 1024.
void allow_many_descriptors() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

std::pair<Descriptor, int> listen_on_one_of(const std::vector<int>& ports) {
  for (const int port : ports) {
    if (Descriptor listener = listen_on(port)) return {std::move(listener), port};
  }
  throw failure("cannot listen for the other ranks on port {}: {}. Choose a free one with --port.",
                fmt::join(ports, ", "), errno_text());
}

std::string name_absent(const std::vector<Descriptor>& ranks, int own_rank) {
  constexpr size_t kMostNamed = 8;
  std::vector<int> absent;
  for (int rank = 0; rank < std::ssize(ranks); ++rank) {
    if (!ranks[rank] && rank != own_rank) absent.push_back(rank);
  }
  const size_t named = std::min(absent.size(), kMostNamed);
  return fmt::format(
      "rank {}{}", fmt::join(absent.data(), absent.data() + named, ", "),
      named < absent.size() ? fmt::format(" and {} more", absent.size() - named) : "");
}

// One try at each port. Returns a closed socket, and the cause, if no server of this job answers.
LineSocket knock(const Launch& launch, const std::vector<int>& ports, std::string& cause) {
  for (const int port : ports) {
    LineSocket server;
    server.socket =
        connect_to(launch.on_meeting_host ? "127.0.0.1" : launch.meeting_host, port, cause);
    if (!server.socket) continue;
    send_line(server.socket, greeting_up_to_rank(launch) + std::to_string(launch.rank));
    if (server.read_line(/*seconds=*/2) == "welcome") return server;
    cause = "another program or job has the port";
  }
  return {};
}

}  // namespace

std::vector<int> meeting_ports(const Launch& launch, const MeetingOptions& options) {
  if (options.port != 0) return {options.port};
  // From 20000 to 32767: below the ports that Linux hands to outgoing connections.
  constexpr uint32_t kSpan = 3192;
  uint32_t hash = 0;
  for (const char c : launch.job) hash = (hash * 31 + static_cast<unsigned char>(c)) % kSpan;
  std::vector<int> ports;
  for (uint32_t port = 20000 + hash; port < 32768; port += kSpan) {
    ports.push_back(static_cast<int>(port));
  }
  return ports;
}

std::vector<Descriptor> host_meeting(const Launch& launch, const MeetingOptions& options) {
  allow_many_descriptors();
  const auto [listener, port] = listen_on_one_of(meeting_ports(launch, options));
  std::vector<Descriptor> ranks(launch.size);
  std::vector<LineSocket> strangers;
  const Stopwatch waited;
  bool told = false;
  for (int present = 1; present < launch.size;) {
    if (waited.seconds() > options.timeout) {
      throw failure(
          "{} did not come to {} port {} within {} s. Check that all tasks started and can reach "
          "that port; --port and --timeout change it and the wait.",
          name_absent(ranks, launch.rank), launch.meeting_host, port, options.timeout);
    }
    if (waited.seconds() > kQuietWait && !std::exchange(told, true)) {
      note("waiting on {} port {} for {}", launch.meeting_host, port,
           name_absent(ranks, launch.rank));
    }

    std::vector<int> watched{listener.get()};
    for (const LineSocket& stranger : strangers) watched.push_back(stranger.socket.get());
    wait_readable(watched, 0.1);
    if (Descriptor newcomer = accept_from(listener)) {
      if (strangers.size() == kMostStrangers) strangers.erase(strangers.begin());
      strangers.emplace_back().socket = std::move(newcomer);
    }
    for (LineSocket& stranger : strangers) {
      const std::optional<std::string> greeting = stranger.read_line();
      if (!greeting) continue;
      stranger.closed = true;
      const std::optional<int> rank = rank_in(*greeting, launch);
      // A rank that gave up on a slow answer has hung up, and may come again.
      if (!rank || !wait_readable({stranger.socket.get()}, 0).empty()) continue;
      if (ranks[*rank] && wait_readable({ranks[*rank].get()}, 0).empty()) continue;
      present += ranks[*rank] ? 0 : 1;
      ranks[*rank] = std::move(stranger.socket);
      send_line(ranks[*rank], "welcome");
    }
    std::erase_if(strangers, [](const LineSocket& stranger) { return stranger.closed; });
  }
  for (const Descriptor& rank : ranks) {
    if (rank) send_line(rank, "start");
  }
  return ranks;
}

Descriptor join_meeting(const Launch& launch, const MeetingOptions& options) {
  const std::vector<int> ports = meeting_ports(launch, options);
  const std::string place = fmt::format("{} port {}", launch.meeting_host, fmt::join(ports, ", "));
  const Stopwatch waited;
  bool told = false;
  std::string cause;
  LineSocket server;
  while (!(server = knock(launch, ports, cause)).socket) {
    if (waited.seconds() > options.timeout) {
      throw failure(
          "found no meeting at {} within {} s ({}). Check that all tasks started and can reach "
          "that host; --port and --timeout change the port and the wait.",
          place, options.timeout, cause);
    }
    if (waited.seconds() > kQuietWait && !std::exchange(told, true)) {
      note("rank {} is waiting for the meeting at {} ({})", launch.rank, place, cause);
    }
    std::this_thread::sleep_for(Seconds(std::min(0.005 + waited.seconds() / 10, 0.5)));
  }
  // The server began before it answered, so its own time-out, with the names, comes first.
  if (server.read_line(options.timeout + 1) != "start") {
    throw failure(
        "the meeting on {} ended before all ranks had come. Its server's message says why.",
        launch.meeting_host);
  }
  return std::move(server.socket);
}

}  // namespace ddp
