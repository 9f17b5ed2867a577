// The handshake between a rank and the rendezvous server, a line each:
//
//   server: <protocol> <job> <size> <challenge>    a rank of another job says nothing
//   rank:   <proof> <challenge> <rank> <host> <hostname>     anything else is dropped
//   server: <proof> welcome <rank> <host>          or: <proof> taken <rank> <host of its holder>
//   server: start <address>                        when all have come; or: stop <status> <why>
//
// The address is the one at which other hosts have reached the server.
// A challenge is a random number. A proof is the HMAC of the other side's challenge and the rest of
// the line, keyed with the job's token, which thus never travels.
#pragma once

#include <optional>
#include <string>

#include "engine/launch/launcher.h"

namespace ddp {

// The same for every program on the engine. The job and its token keep programs apart.
constexpr const char* kProtocolName = "ddp_mnist";

std::string random_word();

// The server's first line, up to the job's size, and up to its challenge.
std::string banner_of_job(const Launch& launch);
std::string banner(const Launch& launch);

std::string proof(const std::string& token, const std::string& text);

// Signs the lines of one side, and checks them on the other.
struct Signer {
  std::string token;
  std::string speaker;  // so that neither side's line can pass for the other's
  std::string challenge;

  std::string sign(const std::string& text) const;
  std::optional<std::string> verify(const std::string& line) const;
};

}  // namespace ddp
