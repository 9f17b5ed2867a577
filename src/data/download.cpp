#include "data/download.h"

#include <curl/curl.h>
#include <openssl/evp.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <memory>

#include "data/unpack.h"
#include "util/error.h"
#include "util/log.h"
#include "util/progress.h"

namespace ddp {
namespace {

// Compute nodes often have no way out, and their users should hear so at once.
constexpr long kPatienceSeconds = 5;
constexpr long kSlowestBytesPerSecond = 1000;
constexpr size_t kLargestFile = size_t{256} << 20;

size_t append(const char* data, size_t /*size*/, size_t count, void* body) noexcept {
  auto& bytes = *static_cast<std::string*>(body);
  if (bytes.size() + count > kLargestFile) return 0;
  bytes.append(data, count);
  return count;
}

int show(void* progress, curl_off_t total, curl_off_t done, curl_off_t /*upload_total*/,
         curl_off_t /*upload_done*/) noexcept {
  static_cast<Progress*>(progress)->show(done, total);
  return 0;
}

// libcurl takes https_proxy, http_proxy and no_proxy from the environment.
std::string fetch(const std::string& url, const std::string& label) {
  const std::unique_ptr<CURL, decltype(&curl_easy_cleanup)> handle(curl_easy_init(),
                                                                   curl_easy_cleanup);
  CURL* curl = handle.get();
  std::string body;
  std::array<char, CURL_ERROR_SIZE> cause{};
  Progress progress(label);
  curl_easy_setopt(curl, CURLOPT_URL, url.c_str());
  curl_easy_setopt(curl, CURLOPT_USERAGENT, "ddp_mnist");
  // A packaged libcurl looks where the system that built it had its certificates.
  for (const char* bundle : {"/etc/ssl/ca-bundle.pem", "/etc/pki/tls/certs/ca-bundle.crt",
                             "/etc/ssl/certs/ca-certificates.crt"}) {
    if (access(bundle, R_OK) == 0) curl_easy_setopt(curl, CURLOPT_CAINFO, bundle);
  }
  if (const char* bundle = std::getenv("SSL_CERT_FILE"))
    curl_easy_setopt(curl, CURLOPT_CAINFO, bundle);
  curl_easy_setopt(curl, CURLOPT_FOLLOWLOCATION, 1L);
  curl_easy_setopt(curl, CURLOPT_MAXREDIRS, 10L);
  curl_easy_setopt(curl, CURLOPT_FAILONERROR, 1L);
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, kPatienceSeconds);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, kPatienceSeconds);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, kSlowestBytesPerSecond);
  curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, cause.data());
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, append);
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, &body);
  curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, show);
  curl_easy_setopt(curl, CURLOPT_XFERINFODATA, &progress);
  curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
  const CURLcode code = curl_easy_perform(curl);
  if (code == CURLE_WRITE_ERROR) throw bad_input("it sent more than {} bytes", kLargestFile);
  if (code != CURLE_OK) {
    throw bad_input("{}", cause[0] != 0 ? cause.data() : curl_easy_strerror(code));
  }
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

std::string hex_digest(const std::string& algorithm, std::string_view bytes) {
  std::array<unsigned char, EVP_MAX_MD_SIZE> digest{};
  unsigned size = 0;
  const EVP_MD* method = EVP_get_digestbyname(algorithm.c_str());
  if (EVP_Digest(bytes.data(), bytes.size(), digest.data(), &size, method, nullptr) != 1) {
    throw failure("this system's OpenSSL does not offer {}", algorithm);
  }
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
