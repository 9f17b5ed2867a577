#include "data/download.h"

#include <openssl/evp.h>

#include <algorithm>
#include <array>

#include "data/http.h"
#include "data/unpack.h"
#include "util/error.h"
#include "util/log.h"

namespace ddp {
namespace {

std::string fetch(const std::string& url, const std::string& label) {
  constexpr size_t kLargestFile = size_t{256} << 20;
  std::string body;
  const auto take = [&](std::string_view bytes) {
    if (body.size() + bytes.size() > kLargestFile)
      throw bad_input("it sent more than {} bytes", kLargestFile);
    body += bytes;
  };
  const HttpAnswer answer = http_get({url, label, take});
  if (!answer.error.empty()) throw bad_input("{}", answer.error);
  return body;
}

// Moves the mirror that served to the front, so that a dead one is waited for only once.
std::string fetch_verified(const CatalogueEntry& entry, const std::string& name,
                           std::vector<std::string>& mirrors) {
  std::string failures;
  for (auto mirror = mirrors.begin(); mirror != mirrors.end(); ++mirror) {
    const std::string url = *mirror + (mirror->ends_with('/') ? "" : "/") + name;
    try {
      note("downloading {}", url);
      std::string body = fetch(url, name);
      if (is_web_page(body)) throw bad_input("it sent a web page");
      if (hex_digest(entry.digest, body) != entry.files.at(name)) {
        throw bad_input("its {} bytes have the wrong checksum", body.size());
      }
      std::rotate(mirrors.begin(), mirror, mirror + 1);
      return body;
    } catch (const Error& error) {
      failures += fmt::format("\n  {}: {}", url, error.what());
    }
  }
  throw bad_input("no mirror has {}:{}", name, failures);
}

}  // namespace

Digest::Digest(const std::string& algorithm) : context_(EVP_MD_CTX_new(), EVP_MD_CTX_free) {
  if (EVP_DigestInit(context_.get(), EVP_get_digestbyname(algorithm.c_str())) != 1) {
    throw failure("this system's OpenSSL does not offer {}", algorithm);
  }
}

Digest& Digest::add(std::string_view bytes) {
  EVP_DigestUpdate(context_.get(), bytes.data(), bytes.size());
  return *this;
}

std::string Digest::hex() {
  std::array<unsigned char, EVP_MAX_MD_SIZE> digest{};
  unsigned size = 0;
  EVP_DigestFinal(context_.get(), digest.data(), &size);
  return fmt::format("{:02x}", fmt::join(digest.begin(), digest.begin() + size, ""));
}

void download(const CatalogueEntry& entry, const std::vector<std::string>& names,
              const fs::path& folder) {
  std::vector<std::string> mirrors = entry.mirrors;
  for (const std::string& name : names) {
    write_file(folder / name, fetch_verified(entry, name, mirrors));
  }
}

}  // namespace ddp
