// TCP, as much as the meeting needs. A call that fails returns an empty Descriptor, or false.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "util/descriptor.h"

namespace ddp {

// On every address, IPv6 and IPv4: a node's own name may resolve to a loopback address.
Descriptor listen_on(int port);
Descriptor accept_from(const Descriptor& listener);

// Sets `cause` if it fails.
Descriptor connect_to(const std::string& host, int port, std::string& cause);

bool send_line(const Descriptor& socket, const std::string& line);

// The indices of the descriptors that have something to read, or have closed, within the time.
std::vector<size_t> wait_readable(const std::vector<int>& descriptors, double seconds);

// A socket that carries lines of text. It reads no further than a line's end, so that the socket
// can change hands between two lines.
struct LineSocket {
  Descriptor socket;
  std::string partial;
  bool closed = false;  // by the peer, or for a line that has no end

  // The next line, if it is whole within the time.
  std::optional<std::string> read_line(double seconds = 0);
};

}  // namespace ddp
