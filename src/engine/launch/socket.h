// Sockets, as much as the rendezvous and the watchdog need. Nothing here blocks, but for looking up
// a name. A call that fails returns an empty Descriptor.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "engine/core/descriptor.h"

namespace ddp {

// On every address, IPv6 and IPv4: a node's own name may resolve to a loopback address. Port 0 is
// any that is free.
Descriptor listen_on(int port);
int port_of(const Descriptor& listener);
Descriptor accept_from(const Descriptor& listener);

// Starts a connection to a numeric address. One that fails reads as closed.
Descriptor connect_to(const std::string& address, int port);

std::pair<Descriptor, Descriptor> socket_pair();
bool is_connected(int descriptor);

// Takes a name that only one process of this host can hold, for as long as the socket is open.
Descriptor claim(const std::string& name);
bool is_claimed(const std::string& name);

// The indices of the descriptors that have something to read, or have closed, within the time.
std::vector<size_t> wait_readable(const std::vector<int>& descriptors, double seconds);

// The same for thousands of descriptors: a wait costs only as much as there are ready ones.
class Poller {
 public:
  Poller();

  // wait() returns `id` for the descriptor, until that is closed or watched under another id.
  void watch(int descriptor, int64_t id);
  std::vector<int64_t> wait(double seconds);

 private:
  Descriptor epoll_;
};

// Raises the limit of open files as far as it goes. Throws if that leaves no room for so many
// connections beside what every rank needs.
void reserve_connections(int count);

// A socket that carries lines of text.
class LineSocket {
 public:
  LineSocket() = default;
  explicit LineSocket(Descriptor socket) : socket_(std::move(socket)) {}

  int descriptor() const { return socket_.get(); }

  // So many bytes can be sent at once to a peer that has read all that came before.
  static constexpr size_t kLongestBurst = 1 << 16;

  // If the peer has gone, the line is lost, and reading will tell.
  void send(const std::string& line) const;

  // The next line, if it is whole within the time. More may have come with it, so read until there
  // is none before waiting on the descriptor.
  std::optional<std::string> read(double seconds = 0);

  // Whether the peer has closed it, or has sent a line that is too long.
  bool closed() const { return !cause_.empty(); }
  const std::string& cause() const { return cause_; }

 private:
  Descriptor socket_;
  std::string unread_;
  std::string cause_;
};

}  // namespace ddp
