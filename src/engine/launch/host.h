// Names and addresses. An address is numeric, such as "10.0.0.1" or "::1".
#pragma once

#include <set>
#include <string>
#include <vector>

namespace ddp {

std::string host_name();

// Empty if the name is unknown.
std::vector<std::string> addresses_of(const std::string& host);

// The addresses by which another host may reach this one.
std::vector<std::string> own_addresses();

// The address of this end of a connection. Empty if it is not over IP.
std::string local_address(int socket);

// The address that a connection to that host would come from. Nothing is sent. Empty without a
// route.
std::string address_towards(const std::string& host);

// The network interface that has this address, as "eth0". Empty for none and for the loopback.
std::string interface_of(const std::string& address);

// The interfaces that are running and have an address by which another host may reach this one.
std::set<std::string> own_interfaces();

// `text` without blanks and brackets around it. Throws if it cannot be a host; `source` is where
// the user wrote it.
std::string host_in(const std::string& text, const std::string& source);

bool is_loopback(const std::string& address);
bool is_this_host(const std::string& host);

}  // namespace ddp
