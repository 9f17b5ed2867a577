// The rendezvous, at which ranks find each other. One process listens on a port that follows from
// the job's identity, and every other connects to it. handshake.h has the protocol.
#pragma once

#include <vector>

#include "engine/core/error.h"
#include "engine/launch/launcher.h"
#include "engine/launch/socket.h"

namespace ddp {

struct RendezvousOptions {
  double timeout = 300;  // seconds
  int port = 0;          // 0: the first that is free of the job's own
  std::string token{};   // a secret that keeps out whoever lacks it
  Wording wording{};
};

// After this many seconds, a wait says what it is for.
constexpr double kQuietWait = 10;

// A fault that may still clear up, such as a duplicate rank, is given these seconds to do so.
constexpr double kGrace = 5;

// Ranks call the server so many seconds apart. Were all to call at once, most would overflow its
// listen backlog, and TCP would try again only after seconds.
constexpr double kStagger = 250e-6;

// A connection, and the rank at its other end.
struct Link {
  int rank = 0;
  std::string host;  // by SLURM's name for it, where there is one
  LineSocket socket;
  std::string hostname{};  // a container may have its own

  std::string name() const { return fmt::format("rank {} on {}", rank, host); }
  Error lost_early() const {
    return failure(
        "lost {}: it ended before all ranks had come. Its log or the launcher's says why.", name());
  }
};

struct Rendezvous {
  Link to_server;                    // the server has one to itself
  std::vector<Link> ranks{};         // on the server alone
  std::vector<Descriptor> claims{};  // keep this job from getting a second server, or late ranks
  int size = 1;
  std::string address{};  // this host's, on the network that joins the ranks; empty if none does
};

// Hosts the rendezvous or joins it, whichever is this process's part.
Rendezvous run_rendezvous(const Launch& launch, const RendezvousOptions& options);

std::vector<int> rendezvous_ports(const Launch& launch, const RendezvousOptions& options);

// The server's side. The port closes once all have come.
Rendezvous host_rendezvous(Descriptor listener, const Launch& launch,
                           const RendezvousOptions& options);

// The other side, for a server that is known to listen at one of these addresses.
Rendezvous join_rendezvous(const std::vector<std::string>& addresses, const Launch& launch,
                           const RendezvousOptions& options);

// As "rank 1, 2, 5", cut short if they are many.
constexpr size_t kMostNamed = 8;
std::string name_ranks(const std::vector<int>& ranks);

}  // namespace ddp
