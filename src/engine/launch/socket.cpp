#include "engine/launch/socket.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/epoll.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <memory>

#include "engine/core/error.h"
#include "engine/core/stopwatch.h"

namespace ddp {
namespace {

constexpr size_t kLongestLine = 4096;
constexpr int kStream = SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK;

void set_option(const Descriptor& socket, int level, int name, int value) {
  setsockopt(socket.get(), level, name, &value, sizeof value);
}

// Short lines go out at once.
Descriptor without_delay(int fd) {
  Descriptor socket(fd);
  if (socket) set_option(socket, IPPROTO_TCP, TCP_NODELAY, 1);
  return socket;
}

int milliseconds(double seconds) {
  return static_cast<int>(std::ceil(1000 * std::clamp(seconds, 0.0, 1e6)));
}

template <class Address>
Descriptor listen_at(Descriptor socket, const Address& address) {
  set_option(socket, SOL_SOCKET, SO_REUSEADDR, 1);
  set_option(socket, SOL_SOCKET, SO_SNDBUF,
             2 * LineSocket::kLongestBurst);  // connections inherit it
  const bool listening =
      bind(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0 &&
      listen(socket.get(), SOMAXCONN) == 0;
  return listening ? std::move(socket) : Descriptor();
}

// A name that starts with a zero byte is no file. Like a port, it belongs to the host's network.
template <class Call>
Descriptor at_name(const std::string& name, const Call& bind_or_connect) {
  sockaddr_un address{};
  address.sun_family = AF_UNIX;
  name.copy(address.sun_path + 1, sizeof address.sun_path - 1);
  Descriptor local(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  const auto* generic = reinterpret_cast<const sockaddr*>(&address);
  return bind_or_connect(local.get(), generic, sizeof address) == 0 ? std::move(local)
                                                                    : Descriptor();
}

}  // namespace

Descriptor listen_on(int port) {
  if (Descriptor both_families{socket(AF_INET6, kStream, 0)}) {
    set_option(both_families, IPPROTO_IPV6, IPV6_V6ONLY, 0);
    sockaddr_in6 any{};
    any.sin6_family = AF_INET6;
    any.sin6_port = htons(port);
    return listen_at(std::move(both_families), any);
  }
  sockaddr_in any{};
  any.sin_family = AF_INET;
  any.sin_port = htons(port);
  return listen_at(Descriptor(socket(AF_INET, kStream, 0)), any);
}

int port_of(const Descriptor& listener) {
  sockaddr_in6 address{};  // the port lies at the same offset in both families
  socklen_t size = sizeof address;
  getsockname(listener.get(), reinterpret_cast<sockaddr*>(&address), &size);
  return ntohs(address.sin6_port);
}

Descriptor accept_from(const Descriptor& listener) {
  return without_delay(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC));
}

Descriptor connect_to(const std::string& address, int port) {
  addrinfo hints{};
  hints.ai_flags = AI_NUMERICHOST;
  addrinfo* found = nullptr;
  if (getaddrinfo(address.c_str(), std::to_string(port).c_str(), &hints, &found) != 0) return {};
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owner(found, freeaddrinfo);
  Descriptor peer = without_delay(socket(found->ai_family, kStream, 0));
  // Linux may give this end the very port that it calls, which the server must still be able to
  // take.
  if (peer) set_option(peer, SOL_SOCKET, SO_REUSEADDR, 1);
  const bool started =
      peer && (connect(peer.get(), found->ai_addr, found->ai_addrlen) == 0 || errno == EINPROGRESS);
  return started ? std::move(peer) : Descriptor();
}

std::pair<Descriptor, Descriptor> socket_pair() {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    throw failure("cannot make a socket: {}. Raise `ulimit -n`.", errno_text());
  }
  return {Descriptor(ends[0]), Descriptor(ends[1])};
}

bool is_connected(int descriptor) {
  char next = 0;
  const ssize_t got = recv(descriptor, &next, 1, MSG_PEEK | MSG_DONTWAIT);
  return got > 0 || (got < 0 && errno == EAGAIN);
}

Descriptor claim(const std::string& name) { return at_name(name, bind); }

bool is_claimed(const std::string& name) { return static_cast<bool>(at_name(name, connect)); }

std::vector<size_t> wait_readable(const std::vector<int>& descriptors, double seconds) {
  std::vector<pollfd> polled;
  polled.reserve(descriptors.size());
  for (const int fd : descriptors) polled.push_back({.fd = fd, .events = POLLIN, .revents = 0});
  poll(polled.data(), polled.size(), milliseconds(seconds));
  std::vector<size_t> ready;
  for (size_t i = 0; i < polled.size(); ++i) {
    if (polled[i].revents != 0) ready.push_back(i);
  }
  return ready;
}

Poller::Poller() : epoll_(epoll_create1(EPOLL_CLOEXEC)) {
  if (!epoll_) throw failure("cannot watch sockets: {}. Raise `ulimit -n`.", errno_text());
}

void Poller::watch(int descriptor, int64_t id) {
  epoll_event event{.events = EPOLLIN, .data = {.u64 = static_cast<uint64_t>(id)}};
  if (epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, descriptor, &event) != 0) {
    epoll_ctl(epoll_.get(), EPOLL_CTL_MOD, descriptor, &event);
  }
}

std::vector<int64_t> Poller::wait(double seconds) {
  std::array<epoll_event, 64> events{};
  std::vector<int64_t> ids(
      std::max(0, epoll_wait(epoll_.get(), events.data(), events.size(), milliseconds(seconds))));
  for (size_t i = 0; i < ids.size(); ++i) ids[i] = static_cast<int64_t>(events[i].data.u64);
  return ids;
}

void reserve_connections(int count) {
  constexpr rlim_t kOwnFiles = 48;  // about half of them are MPI's
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
  if (limit.rlim_max >= kOwnFiles + count) return;
  throw bad_input(
      "a rank of this job needs {} open files, and `ulimit -Hn` allows {}. Have that limit raised, "
      "or start fewer ranks.",
      kOwnFiles + count, limit.rlim_max);
}

void LineSocket::send(const std::string& line) const {
  const std::string bytes = line + '\n';
  ::send(socket_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
}

std::optional<std::string> LineSocket::read(double seconds) {
  for (const Stopwatch waited; unread_.find('\n') == std::string::npos;) {
    if (closed()) return std::nullopt;
    std::array<char, 1024> bytes{};
    const ssize_t got = recv(socket_.get(), bytes.data(), bytes.size(), MSG_DONTWAIT);
    if (got > 0) {
      unread_.append(bytes.data(), got);
      if (unread_.size() > kLongestLine) cause_ = "another program has the port";
    } else if (got == 0 || (errno != EAGAIN && errno != EINTR)) {
      cause_ = got == 0 ? "the connection was closed" : errno_text();
    } else if (waited.seconds() >= seconds) {
      return std::nullopt;
    } else {
      wait_readable({socket_.get()}, seconds - waited.seconds());
    }
  }
  std::string line = unread_.substr(0, unread_.find('\n'));
  unread_.erase(0, line.size() + 1);
  return line;
}

}  // namespace ddp
