#include "dist/host.h"

#include <ifaddrs.h>
#include <netdb.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <memory>

namespace ddp {
namespace {

// Empty for what is no internet address.
std::string in_numbers(const sockaddr* address) {
  std::array<char, NI_MAXHOST> text{};
  if (address != nullptr && (address->sa_family == AF_INET || address->sa_family == AF_INET6)) {
    const socklen_t size =
        address->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
    getnameinfo(address, size, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
  }
  return text.data();
}

std::vector<std::string> interface_addresses() {
  std::vector<std::string> addresses;
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) return addresses;
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> owner(first, freeifaddrs);
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    addresses.push_back(in_numbers(entry->ifa_addr));
  }
  return addresses;
}

}  // namespace

std::string host_name() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

std::vector<std::string> addresses_of(const std::string& host) {
  std::vector<std::string> addresses;
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* first = nullptr;
  if (getaddrinfo(host.c_str(), nullptr, &hints, &first) != 0) return addresses;
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owner(first, freeaddrinfo);
  for (const addrinfo* entry = first; entry != nullptr; entry = entry->ai_next) {
    addresses.push_back(in_numbers(entry->ai_addr));
  }
  return addresses;
}

std::vector<std::string> own_addresses() {
  std::vector<std::string> addresses = interface_addresses();
  std::erase_if(addresses, [](const std::string& address) {
    return address.empty() || is_loopback(address) || address.starts_with("fe80:");
  });
  return addresses;
}

bool is_loopback(const std::string& address) {
  return address.starts_with("127.") || address == "::1" || address == "0.0.0.0" || address == "::";
}

bool is_this_host(const std::string& host) {
  if (host == host_name()) return true;
  const std::vector<std::string> own = interface_addresses();
  return std::ranges::any_of(addresses_of(host), [&](const std::string& address) {
    return is_loopback(address) || std::ranges::count(own, address) > 0;
  });
}

}  // namespace ddp
