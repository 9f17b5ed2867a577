#pragma once

#include <functional>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "engine/core/descriptor.h"

namespace ddp {

// HTTP on a free loopback port, to stand in for a mirror or a proxy.
class WebServer {
 public:
  // From a request's target to the whole response. An empty response means silence.
  using Handler = std::function<std::string(const std::string&)>;

  explicit WebServer(Handler handler);

  int port() const { return port_; }
  std::string url() const { return "http://127.0.0.1:" + std::to_string(port_); }

  // Each as method and target: "GET /file", and " by Bearer X" with such a header.
  std::vector<std::string> requests() const;

 private:
  void serve(const std::stop_token& stop);

  Handler handler_;
  Descriptor listener_;
  int port_ = 0;
  mutable std::mutex mutex_;
  std::vector<std::string> requests_;
  std::jthread thread_;
};

std::string http_response(int status, const std::string& body, const std::string& headers = "");

// Gives every request the same response.
WebServer::Handler always(const std::string& response);

}  // namespace ddp
