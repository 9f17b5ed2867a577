#include "engine/launch/host.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <memory>

#include "engine/core/descriptor.h"
#include "engine/core/error.h"
#include "engine/core/text.h"

namespace ddp {
namespace {

// Empty for what is no internet address.
std::string numeric_address(const sockaddr* address) {
  std::array<char, NI_MAXHOST> text{};
  if (address != nullptr && (address->sa_family == AF_INET || address->sa_family == AF_INET6)) {
    const socklen_t size =
        address->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
    getnameinfo(address, size, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
  }
  return text.data();
}

struct Interface {
  std::string name;
  std::string address;
  bool is_external;  // it is running, and not the loopback
};

// An interface is listed once for each of its addresses.
std::vector<Interface> interfaces() {
  std::vector<Interface> all;
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) return all;
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> owner(first, freeifaddrs);
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    const std::string label = entry->ifa_name;  // "eth0:1" is a second address of eth0
    const std::string address = numeric_address(entry->ifa_addr);
    if (address.empty()) continue;
    all.push_back({label.substr(0, label.find(':')), address,
                   (entry->ifa_flags & (IFF_RUNNING | IFF_LOOPBACK)) == IFF_RUNNING});
  }
  return all;
}

bool is_for_other_hosts(const std::string& address) {
  return !is_loopback(address) && !address.starts_with("fe80:");
}

using AddressList = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;

AddressList look_up(const std::string& host, int flags = 0) {
  addrinfo hints{};
  hints.ai_flags = flags;
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* first = nullptr;
  return {getaddrinfo(host.c_str(), "9", &hints, &first) == 0 ? first : nullptr, freeaddrinfo};
}

}  // namespace

std::string host_name() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

std::vector<std::string> addresses_of(const std::string& host) {
  std::vector<std::string> addresses;
  const AddressList found = look_up(host);
  for (const addrinfo* entry = found.get(); entry != nullptr; entry = entry->ai_next) {
    addresses.push_back(numeric_address(entry->ai_addr));
  }
  return addresses;
}

std::vector<std::string> own_addresses() {
  std::vector<std::string> addresses;
  for (const Interface& interface : interfaces()) {
    if (is_for_other_hosts(interface.address)) addresses.push_back(interface.address);
  }
  return addresses;
}

std::string local_address(int socket) {
  sockaddr_storage address{};
  socklen_t size = sizeof address;
  getsockname(socket, reinterpret_cast<sockaddr*>(&address), &size);
  const std::string text = numeric_address(reinterpret_cast<sockaddr*>(&address));
  constexpr std::string_view kIpv4InIpv6 = "::ffff:";
  return text.starts_with(kIpv4InIpv6) ? text.substr(kIpv4InIpv6.size()) : text;
}

std::string address_towards(const std::string& host) {
  const AddressList found = look_up(host);
  if (!found) return "";
  const Descriptor probe(socket(found->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  return connect(probe.get(), found->ai_addr, found->ai_addrlen) == 0 ? local_address(probe.get())
                                                                      : "";
}

std::string interface_of(const std::string& address) {
  for (const Interface& interface : interfaces()) {
    if (interface.is_external && interface.address == address) return interface.name;
  }
  return "";
}

std::set<std::string> own_interfaces() {
  std::set<std::string> names;
  for (const Interface& interface : interfaces()) {
    if (interface.is_external && is_for_other_hosts(interface.address))
      names.insert(interface.name);
  }
  return names;
}

std::string host_in(const std::string& text, const std::string& source) {
  std::string host(trimmed(text));
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  const bool is_name = !host.empty() && std::ranges::all_of(host, [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '.' || c == '-' || c == '_';
  });
  if (is_name || look_up(host, AI_NUMERICHOST)) return host;
  throw bad_input(
      "{} is {:?}, which cannot be a host. Give one name or address, that of rank 0's host, "
      "without a port.",
      source, text);
}

bool is_loopback(const std::string& address) {
  return address.starts_with("127.") || address == "::1" || address == "0.0.0.0" || address == "::";
}

bool is_this_host(const std::string& host) {
  if (host == host_name()) return true;
  const std::vector<Interface> own = interfaces();
  return std::ranges::any_of(addresses_of(host), [&](const std::string& address) {
    return is_loopback(address) || std::ranges::count(own, address, &Interface::address) > 0;
  });
}

}  // namespace ddp
