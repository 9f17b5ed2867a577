#pragma once

#include <functional>
#include <map>
#include <string>

namespace ddp {

struct HttpRequest {
  std::string url;
  std::string label;                                // for the progress bar
  std::function<void(std::string_view)> on_body{};  // without it, the request is a HEAD
  std::string token{};     // sent only to the url's own origin, whatever the redirects
  long stall_seconds = 5;  // of silence, after which the transfer fails
};

struct HttpResponse {
  long status = 0;
  std::string error{};                           // empty if all of it came; it holds no secret
  std::map<std::string, std::string> headers{};  // from the url's origin; names in lower case
  bool is_transient = false;                     // the server is busy, or the transfer broke off
};

// Follows redirects, and takes https_proxy, http_proxy and no_proxy from the environment.
HttpResponse http_get(const HttpRequest& request);

// Repeats an attempt a few times while its failure is transient, and waits as the server asks.
HttpResponse with_retries(const std::function<HttpResponse()>& attempt);

// For logs and errors.
std::string shown_url(const std::string& url);

}  // namespace ddp
