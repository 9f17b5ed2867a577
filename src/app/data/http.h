#pragma once

#include <functional>
#include <map>
#include <string>

namespace ddp {

struct HttpRequest {
  std::string url;
  std::string label;                           // of its progress
  std::function<void(std::string_view)> take;  // without it, only the headers are asked for
  std::string
      token{};  // sent to the url's own scheme, host and port, and after no redirect elsewhere
  long patience = 5;  // seconds of silence
};

struct HttpAnswer {
  long status = 0;
  std::string error{};                           // empty if all of it came; it holds no secret
  std::map<std::string, std::string> headers{};  // of that host alone, by their names in lower case
  bool is_transient = false;                     // the server is busy, or the transfer broke off
};

// Follows redirects, and takes https_proxy, http_proxy and no_proxy from the environment.
HttpAnswer http_get(const HttpRequest& request);

// Repeats an attempt a few times while its failure is transient, and waits as the server asks.
HttpAnswer with_retries(const std::function<HttpAnswer()>& attempt);

// For logs and errors.
std::string shown_url(const std::string& url);

}  // namespace ddp
