// How the ranks of a plain srun find each other. One process listens on a port that follows from
// the job's id, and every other connects to it:
//   rank:   ddp_mnist <version> job=<job> size=<size> rank=<rank>
//   server: welcome    at once; any other greeting is dropped
//   server: start      when all have come, and the port closes
#pragma once

#include <vector>

#include "dist/launcher.h"
#include "util/descriptor.h"

namespace ddp {

struct MeetingOptions {
  double timeout = 300;  // seconds
  int port = 0;          // 0: the first that is free of the job's own
};

// After this many seconds, a wait says what it is for.
constexpr double kQuietWait = 10;

std::vector<int> meeting_ports(const Launch& launch, const MeetingOptions& options);

// Returns a socket for each rank; the server's own place is empty.
std::vector<Descriptor> host_meeting(const Launch& launch, const MeetingOptions& options);

// Returns the socket to the server.
Descriptor join_meeting(const Launch& launch, const MeetingOptions& options);

}  // namespace ddp
