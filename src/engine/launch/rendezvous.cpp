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

// The result of trying every address and port once.
struct Attempt {
  std::optional<Link> server;
  std::string cause = "the name is unknown";
  bool silent = false;       // something may be there that did not answer in time
  bool other_token = false;  // this job's server is there, but with another token
};

// The rank's side of the handshake. If the server welcomes it, `attempt` gets the connection.
void answer_banner(LineSocket socket, const std::string& challenge, const Launch& launch,
                   const RendezvousOptions& options, Attempt& attempt) {
  const Signer of_server{options.token, "server", random_word()};
  const Signer of_rank{options.token, "rank", challenge};
  const std::string host = launch.node.empty() ? host_name() : launch.node;
  socket.send(of_rank.sign(
      fmt::format("{} {} {} {}", of_server.challenge, launch.rank, host, host_name())));
  const std::optional<std::string> line = socket.read(kGrace);
  const std::optional<std::string> answer = line ? of_server.verify(*line) : std::nullopt;
  attempt.silent |= !line;
  attempt.other_token |= line && !answer;
  if (!answer) return;
  std::string word;
  Link link;
  std::istringstream(*answer) >> word >> link.rank >> link.host;
  if (word != "welcome") {
    throw bad_input("a duplicate rank: the job already has a {}.", link.name())
        .with(advice::kDistinctRanks);
  }
  link.socket = std::move(socket);
  attempt.server = std::move(link);
}

// All at once, so that an address that leads nowhere holds up no other.
Attempt try_addresses(const std::vector<std::string>& addresses, const Launch& launch,
                      const RendezvousOptions& options) {
  Attempt attempt;
  std::vector<LineSocket> connections;
  for (const std::string& address : addresses) {
    for (const int port : rendezvous_ports(launch, options)) {
      Descriptor socket = connect_to(address, port);
      attempt.cause = socket ? "no answer" : errno_text();
      if (socket) connections.emplace_back(std::move(socket));
    }
  }
  const std::string expected = banner(launch);
  std::string mismatch;
  for (const Stopwatch waited; !connections.empty() && waited.seconds() < kAnswerSeconds;) {
    std::vector<int> watched;
    watched.reserve(connections.size());
    for (const LineSocket& connection : connections) watched.push_back(connection.descriptor());
    const std::vector<size_t> ready = wait_readable(watched, kAnswerSeconds - waited.seconds());
    if (ready.empty()) continue;
    const auto connection = connections.begin() + static_cast<std::ptrdiff_t>(ready[0]);
    const std::optional<std::string> line = connection->read();
    if (!line && !connection->closed()) continue;
    if (!line) {
      attempt.cause = connection->cause();
    } else if (line->starts_with(expected)) {
      answer_banner(std::move(*connection), line->substr(expected.size()), launch, options,
                    attempt);
      if (attempt.server) return attempt;
    } else if (line->starts_with(banner_of_job(launch))) {
      mismatch = "the server there has another WORLD_SIZE";
    } else if (mismatch.empty()) {
      mismatch = "another program or job has the port";
    }
    connections.erase(connection);
  }
  if (!mismatch.empty()) attempt.cause = mismatch;
  attempt.silent |= !connections.empty();
  if (attempt.other_token) attempt.cause = "the server there has another DDP_MNIST_TOKEN, or none";
  return attempt;
}

// Empty if none comes in time. Meanwhile it checks for a stop signal every `tick` seconds.
std::string next_line(LineSocket& server, double seconds, double tick) {
  EarlySignal signal;
  bool told = false;
  for (const Stopwatch waited; waited.seconds() < seconds && !server.closed();) {
    if (auto line = server.read(tick)) return std::move(*line);
    if (pending_stop_signal() != 0 && !told) {
      server.send("signal");
      told = true;
    }
    if (signal.is_due()) throw stopped_early();
  }
  return "";
}

Rendezvous await_start(Link server, const Launch& launch, const RendezvousOptions& options) {
  // This waits longer than the server does, whose time-out names the ranks that are missing.
  const std::string line =
      next_line(server.socket, options.timeout + 1, std::max(0.1, kStagger * launch.size));
  if (line.starts_with("start ")) {
    std::string address = local_address(server.socket.descriptor());
    if (is_loopback(address)) address = line.substr(6);
    return {.to_server = std::move(server), .size = launch.size, .address = address};
  }
  if (line.starts_with("stop 75 ")) throw stopped_early();
  if (line.starts_with("stop ") && line.size() > 7) {
    throw Error(line[5] == '2' ? Status::bad_input : Status::failed, line.substr(7));
  }
  if (server.socket.closed()) throw server.lost_early();
  throw failure(
      "{} did not start the job within {} s. It is frozen or cut off, or still waits for others "
      "with {}.",
      server.name(), options.timeout, options.wording.say(advice::kLongerTimeout));
}

Descriptor listen_on_one_of(const std::vector<int>& ports) {
  for (const int port : ports) {
    if (Descriptor listener = listen_on(port)) return listener;
  }
  throw failure("cannot listen for the other ranks on port {}: {}.", fmt::join(ports, ", "),
                errno_text())
      .with(advice::kFreePort);
}

Error no_rendezvous(const std::string& place, const Attempt& attempt,
                    const RendezvousOptions& options) {
  return failure("found no rendezvous at {} within {} s ({}).", place, options.timeout,
                 attempt.cause)
      .with(advice::kNoServer);
}

void stagger_start(const Launch& launch) {
  std::this_thread::sleep_for(Seconds(kStagger * launch.rank));
}

void back_off(const Stopwatch& waited, const Launch& launch) {
  const double pause = std::min(0.002 + waited.seconds() / 10, 0.5);
  std::this_thread::sleep_for(Seconds(std::max(pause, kStagger * launch.size)));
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
  const std::string name =
      fmt::format("{} {}", kProtocolName, proof(options.token, banner(launch)));
  stagger_start(launch);
  const Stopwatch waited;
  Stopwatch since_refused;
  EarlySignal signal;
  bool may_serve = launch.may_serve && launch.rank == 0;  // the others first look for a server
  bool told = false;
  for (;; back_off(waited, launch)) {
    const bool here = launch.on_rendezvous_host || is_this_host(launch.rendezvous_host);
    if (Descriptor claimed = here && may_serve ? claim(name) : Descriptor()) {
      Rendezvous rendezvous = host_rendezvous(listen_on_one_of(ports), launch, options);
      rendezvous.claims.push_back(std::move(claimed));
      rendezvous.claims.push_back(claim(name + " has met"));
      return rendezvous;
    }
    Attempt attempt =
        try_addresses(addresses_of(here ? "127.0.0.1" : launch.rendezvous_host), launch, options);
    if (attempt.server) return await_start(std::move(*attempt.server), launch, options);
    may_serve = launch.may_serve && (launch.rank == 0 || !attempt.other_token);

    if (signal.is_due()) throw stopped_early();
    const bool has_started = here && !attempt.silent && is_claimed(name + " has met");
    if (!has_started && !attempt.other_token) since_refused = {};
    if (since_refused.seconds() > kGrace && has_started) {
      throw bad_input("a duplicate rank: the job has started with another rank {}.", launch.rank)
          .with(advice::kDistinctRanks);
    }
    if (since_refused.seconds() > kGrace) {
      throw bad_input("refused at {}: {}. Give all ranks the same.", place, attempt.cause);
    }
    if (waited.seconds() > options.timeout) throw no_rendezvous(place, attempt, options);
    if (waited.seconds() > kQuietWait && !told) {
      told = true;
      note("rank {} is waiting for the rendezvous at {} ({})", launch.rank, place, attempt.cause);
    }
  }
}

Rendezvous join_rendezvous(const std::vector<std::string>& addresses, const Launch& launch,
                           const RendezvousOptions& options) {
  stagger_start(launch);
  for (const Stopwatch waited;; back_off(waited, launch)) {
    Attempt attempt = try_addresses(addresses, launch, options);
    if (attempt.server) return await_start(std::move(*attempt.server), launch, options);
    if (waited.seconds() > options.timeout)
      throw no_rendezvous(launch.rendezvous_host, attempt, options);
  }
}

}  // namespace ddp
