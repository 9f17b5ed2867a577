#include "dist/socket.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <memory>

#include "util/error.h"
#include "util/stopwatch.h"

namespace ddp {
namespace {

constexpr size_t kLongestLine = 4096;

template <class T>
void set_option(const Descriptor& socket, int level, int name, T value) {
  setsockopt(socket.get(), level, name, &value, sizeof value);
}

// Short lines go out at once, and neither connect() nor send() blocks for long.
Descriptor tuned(int fd) {
  Descriptor socket(fd);
  if (socket) {
    set_option(socket, IPPROTO_TCP, TCP_NODELAY, 1);
    set_option(socket, SOL_SOCKET, SO_SNDTIMEO, timeval{.tv_sec = 2, .tv_usec = 0});
  }
  return socket;
}

template <class Address>
Descriptor listen_at(Descriptor socket, const Address& address) {
  set_option(socket, SOL_SOCKET, SO_REUSEADDR, 1);
  const bool listening =
      bind(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0 &&
      listen(socket.get(), SOMAXCONN) == 0;
  return listening ? std::move(socket) : Descriptor();
}

}  // namespace

Descriptor listen_on(int port) {
  constexpr int kType = SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK;
  if (Descriptor both_families{socket(AF_INET6, kType, 0)}) {
    set_option(both_families, IPPROTO_IPV6, IPV6_V6ONLY, 0);
    sockaddr_in6 any{};
    any.sin6_family = AF_INET6;
    any.sin6_port = htons(port);
    return listen_at(std::move(both_families), any);
  }
  sockaddr_in any{};
  any.sin_family = AF_INET;
  any.sin_port = htons(port);
  return listen_at(Descriptor(socket(AF_INET, kType, 0)), any);
}

Descriptor accept_from(const Descriptor& listener) {
  return tuned(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC));
}

Descriptor connect_to(const std::string& host, int port, std::string& cause) {
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found)) {
    cause = gai_strerror(error);
    return {};
  }
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> addresses(found, freeaddrinfo);
  for (const addrinfo* address = found; address != nullptr; address = address->ai_next) {
    Descriptor peer = tuned(socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
    if (peer && connect(peer.get(), address->ai_addr, address->ai_addrlen) == 0) return peer;
    cause = errno == EINPROGRESS ? "no answer" : errno_text();
  }
  return {};
}

bool send_line(const Descriptor& socket, const std::string& line) {
  const std::string bytes = line + '\n';
  return send(socket.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL) == std::ssize(bytes);
}

std::vector<size_t> wait_readable(const std::vector<int>& descriptors, double seconds) {
  std::vector<pollfd> polled;
  polled.reserve(descriptors.size());
  for (const int fd : descriptors) polled.push_back({.fd = fd, .events = POLLIN, .revents = 0});
  poll(polled.data(), polled.size(), static_cast<int>(1000 * std::clamp(seconds, 0.0, 1e6)));
  std::vector<size_t> ready;
  for (size_t i = 0; i < polled.size(); ++i) {
    if (polled[i].revents != 0) ready.push_back(i);
  }
  return ready;
}

std::optional<std::string> LineSocket::read_line(double seconds) {
  const Stopwatch waited;
  while (!closed) {
    char c = 0;
    const ssize_t got = recv(socket.get(), &c, 1, MSG_DONTWAIT);
    if (got == 1 && c == '\n') return std::exchange(partial, {});
    if (got == 1) {
      partial += c;
      closed = partial.size() > kLongestLine;
    } else if (got == 0 || (errno != EAGAIN && errno != EINTR)) {
      closed = true;
    } else if (waited.seconds() >= seconds) {
      break;
    } else {
      wait_readable({socket.get()}, seconds - waited.seconds());
    }
  }
  return std::nullopt;
}

}  // namespace ddp
