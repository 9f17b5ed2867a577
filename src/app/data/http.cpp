#include "app/data/http.h"

#include <curl/curl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <memory>
#include <regex>
#include <set>
#include <thread>

#include "app/util/strings.h"
#include "engine/core/log.h"
#include "engine/core/progress.h"
#include "engine/core/text.h"

namespace ddp {
namespace {

// Compute nodes often have no way out, and their users should hear so at once.
constexpr long kConnectSeconds = 5;
constexpr long kSlowestBytesPerSecond = 1000;

struct Transfer {
  const HttpRequest& request;
  CURL* curl;
  Progress progress{request.label};
  HttpResponse response{};
  bool is_same_origin = true;
  std::exception_ptr error{};  // from a callback, since none may pass through libcurl

  static size_t receive_body(const char* data, size_t /*size*/, size_t count,
                             Transfer* self) noexcept try {
    curl_easy_getinfo(self->curl, CURLINFO_RESPONSE_CODE, &self->response.status);
    if (self->response.status < 300) self->request.on_body({data, count});
    return count;
  } catch (...) {
    self->error = std::current_exception();
    return 0;
  }

  static size_t receive_header(const char* data, size_t /*size*/, size_t count,
                               Transfer* self) noexcept {
    const std::string_view line(data, count);
    const std::string_view value = trimmed(line.substr(line.find(':') + 1));
    if (self->is_same_origin && !value.empty())
      self->response.headers[lower_case(line.substr(0, line.find(':')))] = value;
    return count;
  }

  static int show(Transfer* self, curl_off_t total, curl_off_t done, curl_off_t /*upload_total*/,
                  curl_off_t /*upload_done*/) noexcept {
    self->progress.show(done, total);
    return 0;
  }
};

std::string origin_of(const std::string& url) {
  return lower_case(url.substr(0, url.find('/', url.find("//") + 2)));
}

// A host that cannot be reached, or that never answers, is not worth a second wait.
bool is_transient(CURLcode code, long status) {
  if (code == CURLE_HTTP_RETURNED_ERROR)
    return std::set<long>{408, 429, 500, 502, 503, 504}.contains(status);
  if (code == CURLE_OPERATION_TIMEDOUT) return status == 200;
  return std::set{CURLE_PARTIAL_FILE, CURLE_GOT_NOTHING, CURLE_RECV_ERROR,
                  CURLE_SEND_ERROR,   CURLE_HTTP2,       CURLE_HTTP2_STREAM}
      .contains(code);
}

}  // namespace

HttpResponse http_get(const HttpRequest& request) {
  const std::unique_ptr<CURL, decltype(&curl_easy_cleanup)> handle(curl_easy_init(),
                                                                   curl_easy_cleanup);
  CURL* curl = handle.get();
  Transfer transfer{request, curl};
  std::array<char, CURL_ERROR_SIZE> cause{};
  curl_easy_setopt(curl, CURLOPT_USERAGENT, "ddp_mnist");
  // A packaged libcurl looks where the system that built it had its certificates.
  for (const char* bundle : {"/etc/ssl/ca-bundle.pem", "/etc/pki/tls/certs/ca-bundle.crt",
                             "/etc/ssl/certs/ca-certificates.crt"}) {
    if (access(bundle, R_OK) == 0) curl_easy_setopt(curl, CURLOPT_CAINFO, bundle);
  }
  if (const char* bundle = std::getenv("SSL_CERT_FILE"))
    curl_easy_setopt(curl, CURLOPT_CAINFO, bundle);
  curl_easy_setopt(curl, CURLOPT_FAILONERROR, 1L);
  curl_easy_setopt(curl, CURLOPT_NOBODY, request.on_body ? 0L : 1L);
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, kConnectSeconds);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, request.stall_seconds);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, kSlowestBytesPerSecond);
  curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, cause.data());
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, Transfer::receive_body);
  curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, Transfer::receive_header);
  curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, Transfer::show);
  for (const CURLoption data : {CURLOPT_WRITEDATA, CURLOPT_HEADERDATA, CURLOPT_XFERINFODATA})
    curl_easy_setopt(curl, data, &transfer);
  curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);

  const std::unique_ptr<curl_slist, decltype(&curl_slist_free_all)> authorization(
      request.token.empty()
          ? nullptr
          : curl_slist_append(nullptr, ("Authorization: Bearer " + request.token).c_str()),
      curl_slist_free_all);
  HttpResponse& response = transfer.response;
  std::string url = request.url;
  for (int redirects = 0; redirects <= 10; ++redirects) {
    transfer.is_same_origin = origin_of(url) == origin_of(request.url);
    curl_easy_setopt(curl, CURLOPT_URL, url.c_str());
    curl_easy_setopt(curl, CURLOPT_HTTPHEADER,
                     transfer.is_same_origin ? authorization.get() : nullptr);
    const CURLcode code = curl_easy_perform(curl);
    if (transfer.error) std::rethrow_exception(transfer.error);
    curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &response.status);
    // libcurl's message may quote a proxy's URL, with its password.
    if (code != CURLE_OK)
      response.error = without_secrets(cause[0] != 0 ? cause.data() : curl_easy_strerror(code));
    response.is_transient = is_transient(code, response.status);
    const char* next = nullptr;
    curl_easy_getinfo(curl, CURLINFO_REDIRECT_URL, &next);
    if (code != CURLE_OK || next == nullptr) return response;
    url = next;
    if (!request.on_body && origin_of(url) != origin_of(request.url)) return response;
    if (!url.starts_with("http://") && !url.starts_with("https://"))
      return {.error = "it redirects away from the web"};
  }
  return {.error = "it redirects more than 10 times"};
}

HttpResponse with_retries(const std::function<HttpResponse()>& attempt) {
  constexpr int kRetries = 3;
  constexpr double kLongestWait = 60;
  HttpResponse response = attempt();
  for (int retry = 0; retry < kRetries && response.is_transient; ++retry) {
    const std::string asked = response.headers["retry-after"];
    const bool is_seconds = !asked.empty() && std::isdigit(static_cast<uint8_t>(asked[0])) != 0;
    const double seconds =
        is_seconds ? std::min(std::atof(asked.c_str()), kLongestWait) : 0.5 * (1 << retry);
    note("trying again in {} s: {}", seconds, printable(response.error));
    std::this_thread::sleep_for(std::chrono::duration<double>(seconds));
    response = attempt();
  }
  return response;
}

std::string shown_url(const std::string& url) {
  return printable(without_secrets(std::regex_replace(url, std::regex(R"(\s)"), "%20")));
}

}  // namespace ddp
