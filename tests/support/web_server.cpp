#include "support/web_server.h"

#include <netinet/in.h>
#include <sys/socket.h>

#include "engine/core/error.h"
#include "engine/launch/socket.h"

namespace ddp {

WebServer::WebServer(Handler handler)
    : handler_(std::move(handler)), listener_(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)) {
  sockaddr_in loopback{};
  loopback.sin_family = AF_INET;
  loopback.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  auto* address = reinterpret_cast<sockaddr*>(&loopback);
  socklen_t size = sizeof loopback;
  if (bind(listener_.get(), address, size) != 0 || listen(listener_.get(), SOMAXCONN) != 0 ||
      getsockname(listener_.get(), address, &size) != 0) {
    throw failure("cannot listen on loopback: {}", errno_text());
  }
  port_ = ntohs(loopback.sin_port);
  thread_ = std::jthread([this](const std::stop_token& stop) { serve(stop); });
}

std::vector<std::string> WebServer::requests() const {
  const std::lock_guard lock(mutex_);
  return requests_;
}

void WebServer::serve(const std::stop_token& stop) {
  std::vector<LineSocket> kept_waiting;
  while (!stop.stop_requested()) {
    if (wait_readable({listener_.get()}, 0.01).empty()) continue;
    LineSocket client(accept_from(listener_));
    std::string request = client.read(5).value_or("");
    request = request.substr(0, request.rfind(' '));
    const std::string target = request.substr(request.find(' ') + 1);
    for (std::string line; (line = client.read(5).value_or("\r")) != "\r";) {
      if (line.starts_with("Authorization: "))
        request += " by " + line.substr(15, line.size() - 16);
    }
    {
      const std::lock_guard lock(mutex_);
      requests_.push_back(request);
    }
    const std::string response = handler_(target);
    send(client.descriptor(), response.data(), response.size(), MSG_NOSIGNAL);
    if (response.empty()) kept_waiting.push_back(std::move(client));
  }
}

std::string http_response(int status, const std::string& body, const std::string& headers) {
  return fmt::format("HTTP/1.1 {} X\r\nConnection: close\r\nContent-Length: {}\r\n{}\r\n{}", status,
                     body.size(), headers, body);
}

WebServer::Handler always(const std::string& response) {
  return [response](const std::string& /*target*/) { return response; };
}

}  // namespace ddp
