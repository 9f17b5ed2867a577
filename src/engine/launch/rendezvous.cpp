#include "engine/launch/rendezvous.h"

#include <algorithm>
#include <sstream>
#include <thread>

#include "engine/core/log.h"
#include "engine/core/stopwatch.h"
#include "engine/launch/handshake.h"
#include "engine/launch/host.h"
#include "engine/launch/stop.h"

namespace ddp {
namespace {

constexpr double kAnswerSeconds = 2;

// What came of trying every address and port once.
struct Knock {
  std::optional<Link> server;
  std::string cause = "the name is unknown";
  bool silent = false;       // something may be there that did not answer in time
  bool other_token = false;  // this job's server is there, but with another token
};

// Answers the banner of this job's server.
void handshake(LineSocket socket, const std::string& challenge, const Launch& launch,
               const RendezvousOptions& options, Knock& knock) {
  const Signature servers{options.token, "server", random_word()};
  socket.send(Signature{options.token, "rank", challenge}.sign(
      fmt::format("{} {} {} {}", servers.challenge, launch.rank,
                  launch.node.empty() ? host_name() : launch.node, host_name())));
  const std::optional<std::string> line = socket.read(kGrace);
  const std::optional<std::string> answer = line ? servers.verify(*line) : std::nullopt;
  knock.silent |= !line;
  knock.other_token |= line && !answer;
  if (!answer) return;
  std::string word;
  Link link;
  std::istringstream(*answer) >> word >> link.rank >> link.host;
  if (word != "welcome") {
    throw bad_input("a duplicate rank: the job already has a {}. {}", link.name(), kDuplicateFix);
  }
  link.socket = std::move(socket);
  knock.server = std::move(link);
}

// All at once, so that an address that leads nowhere holds up no other.
Knock knock_at(const std::vector<std::string>& addresses, const Launch& launch,
               const RendezvousOptions& options) {
  Knock knock;
  std::vector<LineSocket> doors;
  for (const std::string& address : addresses) {
    for (const int port : rendezvous_ports(launch, options)) {
      Descriptor socket = connect_to(address, port);
      knock.cause = socket ? "no answer" : errno_text();
      if (socket) doors.emplace_back(std::move(socket));
    }
  }
  const std::string expected = banner(launch);
  std::string stranger;
  for (const Stopwatch waited; !doors.empty() && waited.seconds() < kAnswerSeconds;) {
    std::vector<int> watched;
    watched.reserve(doors.size());
    for (const LineSocket& door : doors) watched.push_back(door.descriptor());
    const std::vector<size_t> ready = wait_readable(watched, kAnswerSeconds - waited.seconds());
    if (ready.empty()) continue;
    const auto door = doors.begin() + static_cast<std::ptrdiff_t>(ready[0]);
    const std::optional<std::string> line = door->read();
    if (!line && !door->closed()) continue;
    if (!line) {
      knock.cause = door->cause();
    } else if (line->starts_with(expected)) {
      handshake(std::move(*door), line->substr(expected.size()), launch, options, knock);
      if (knock.server) return knock;
    } else if (line->starts_with("ddp_mnist " + job_word(launch))) {
      stranger = "the server there has another WORLD_SIZE";
    } else if (stranger.empty()) {
      stranger = "another program or job has the port";
    }
    doors.erase(door);
  }
  if (!stranger.empty()) knock.cause = stranger;
  knock.silent |= !doors.empty();
  if (knock.other_token) knock.cause = "the server there has another DDP_MNIST_TOKEN, or none";
  return knock;
}

// Looks for a signal every `tick` seconds.
std::string next_line(LineSocket& server, double seconds, double tick) {
  EarlySignal signal;
  bool told = false;
  for (const Stopwatch waited; waited.seconds() < seconds && !server.closed();) {
    if (auto line = server.read(tick)) return std::move(*line);
    if (pending_stop_signal() != 0 && !std::exchange(told, true)) server.send("signal");
    if (signal.is_due()) throw stopped_early();
  }
  return "";
}

Rendezvous await_start(Link server, const Launch& launch, const RendezvousOptions& options) {
  // The server began before it answered, so its own time-out, with the names, comes first.
  const std::string line =
      next_line(server.socket, options.timeout + 1, std::max(0.1, kTurn * launch.size));
  if (line.starts_with("start ")) {
    std::string address = local_address(server.socket.descriptor());
    if (is_loopback(address)) address = line.substr(6);
    return {std::move(server), {}, {}, launch.size, address};
  }
  if (line.starts_with("stop 75 ")) throw stopped_early();
  if (line.starts_with("stop ") && line.size() > 7) {
    throw Error(line[5] == '2' ? Status::bad_input : Status::failed, line.substr(7));
  }
  if (server.socket.closed()) throw server.lost_early();
  throw failure(
      "{} did not start the job within {} s. It is frozen or cut off, or still waits for others "
      "with a longer --timeout.",
      server.name(), options.timeout);
}

Descriptor listen_on_one_of(const std::vector<int>& ports) {
  for (const int port : ports) {
    if (Descriptor listener = listen_on(port)) return listener;
  }
  throw failure("cannot listen for the other ranks on port {}: {}. Choose a free one with --port.",
                fmt::join(ports, ", "), errno_text());
}

Error no_rendezvous(const std::string& place, const Knock& knock,
                    const RendezvousOptions& options) {
  return failure(
      "found no rendezvous at {} within {} s ({}). The first rank there, usually rank 0, did not "
      "start or cannot be reached; --port and --timeout change the port and the wait.",
      place, options.timeout, knock.cause);
}

void await_turn(const Launch& launch) { std::this_thread::sleep_for(Seconds(kTurn * launch.rank)); }

void pause_after(const Stopwatch& waited, const Launch& launch) {
  const double pause = std::min(0.002 + waited.seconds() / 10, 0.5);
  std::this_thread::sleep_for(Seconds(std::max(pause, kTurn * launch.size)));
}

}  // namespace

std::vector<int> rendezvous_ports(const Launch& launch, const RendezvousOptions& options) {
  if (options.port != 0) return {options.port};
  std::vector<int> ports;
  if (launch.free_port != 0) ports.push_back(launch.free_port);
  // From 20000 to 32767: below the ports that Linux hands to outgoing connections.
  constexpr uint32_t kSpan = 3192;
  uint32_t hash = 0;
  for (const char c : launch.job) hash = (hash * 31 + static_cast<unsigned char>(c)) % kSpan;
  for (uint32_t port = 20000 + hash; port < 32768; port += kSpan) {
    ports.push_back(static_cast<int>(port));
  }
  return ports;
}

Rendezvous run_rendezvous(const Launch& launch, const RendezvousOptions& options) {
  const std::vector<int> ports = rendezvous_ports(launch, options);
  const std::string place =
      fmt::format("{} port {}", launch.rendezvous_host, fmt::join(ports, ", "));
  // Several agents on one host each have a local rank 0. The one that gets this name serves.
  const std::string name = "ddp_mnist " + proof(options.token, banner(launch));
  await_turn(launch);
  const Stopwatch waited;
  Stopwatch shut_out;
  EarlySignal signal;
  for (bool may_serve = launch.may_serve && launch.rank == 0, told = false;;
       pause_after(waited, launch)) {
    const bool here = launch.on_rendezvous_host || is_this_host(launch.rendezvous_host);
    if (Descriptor claimed = here && may_serve ? claim(name) : Descriptor()) {
      Rendezvous rendezvous = host_rendezvous(listen_on_one_of(ports), launch, options);
      rendezvous.claims.push_back(std::move(claimed));
      rendezvous.claims.push_back(claim(name + " has met"));
      return rendezvous;
    }
    Knock knock =
        knock_at(addresses_of(here ? "127.0.0.1" : launch.rendezvous_host), launch, options);
    if (knock.server) return await_start(std::move(*knock.server), launch, options);
    may_serve = launch.may_serve && (launch.rank == 0 || !knock.other_token);

    if (signal.is_due()) throw stopped_early();
    const bool is_over = here && !knock.silent && is_claimed(name + " has met");
    if (!is_over && !knock.other_token) shut_out = {};
    if (shut_out.seconds() > kGrace && is_over) {
      throw bad_input("a duplicate rank: the job has started with another rank {}. {}", launch.rank,
                      kDuplicateFix);
    }
    if (shut_out.seconds() > kGrace) {
      throw bad_input("refused at {}: {}. Give all ranks the same.", place, knock.cause);
    }
    if (waited.seconds() > options.timeout) throw no_rendezvous(place, knock, options);
    if (waited.seconds() > kQuietWait && !std::exchange(told, true)) {
      note("rank {} is waiting for the rendezvous at {} ({})", launch.rank, place, knock.cause);
    }
  }
}

Rendezvous join_rendezvous(const std::vector<std::string>& addresses, const Launch& launch,
                           const RendezvousOptions& options) {
  await_turn(launch);
  for (const Stopwatch waited;; pause_after(waited, launch)) {
    Knock knock = knock_at(addresses, launch, options);
    if (knock.server) return await_start(std::move(*knock.server), launch, options);
    if (waited.seconds() > options.timeout)
      throw no_rendezvous(launch.rendezvous_host, knock, options);
  }
}

}  // namespace ddp
