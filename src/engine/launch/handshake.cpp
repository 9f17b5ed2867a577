#include "engine/launch/handshake.h"

#include <openssl/crypto.h>
#include <openssl/hmac.h>
#include <sys/random.h>

#include <array>

#include "engine/core/error.h"

namespace ddp {

std::string random_word() {
  std::array<uint64_t, 2> random{};
  if (getrandom(random.data(), sizeof random, 0) < 0) {
    throw failure("the system gives no random numbers: {}.", errno_text());
  }
  return fmt::format("{:016x}{:016x}", random[0], random[1]);
}

std::string banner_of_job(const Launch& launch) {
  return fmt::format("{} {}", kProtocolName, proof("", launch.job).substr(0, 16));
}

std::string banner(const Launch& launch) {
  return fmt::format("{} {} ", banner_of_job(launch), launch.size);
}

std::string proof(const std::string& token, const std::string& text) {
  // The prefix makes the key as long as FIPS asks, whatever the token.
  const std::string key = fmt::format("{} token {}", kProtocolName, token);
  std::array<unsigned char, 32> digest{};
  if (HMAC(EVP_sha256(), key.data(), static_cast<int>(key.size()),
           reinterpret_cast<const unsigned char*>(text.data()), text.size(), digest.data(),
           nullptr) == nullptr) {
    throw failure("OpenSSL offers no HMAC-SHA256. Check OPENSSL_CONF.");
  }
  return fmt::format("{:02x}", fmt::join(digest, ""));
}

std::string Signer::sign(const std::string& text) const {
  return proof(token, fmt::format("{} {} {}", speaker, challenge, text)) + " " + text;
}

std::optional<std::string> Signer::verify(const std::string& line) const {
  const std::string text = line.substr(line.find(' ') + 1);
  const std::string expected = sign(text);
  const bool right = line.size() == expected.size() &&
                     CRYPTO_memcmp(line.data(), expected.data(), line.size()) == 0;
  return right ? std::optional(text) : std::nullopt;
}

}  // namespace ddp
