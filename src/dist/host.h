// Names and addresses. An address is in numbers, such as "10.0.0.1" or "::1".
#pragma once

#include <string>
#include <vector>

namespace ddp {

std::string host_name();

// Empty if the name is unknown.
std::vector<std::string> addresses_of(const std::string& host);

// Those by which another host may reach this one.
std::vector<std::string> own_addresses();

bool is_loopback(const std::string& address);
bool is_this_host(const std::string& host);

}  // namespace ddp
