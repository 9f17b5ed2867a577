#include "dist/pmi_server.h"

#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <sstream>

#include "util/error.h"

namespace ddp {
namespace {

// A request is words of the form key=value. A value may hold '=' itself.
std::map<std::string, std::string> fields_of(const std::string& request) {
  std::map<std::string, std::string> fields;
  std::istringstream words(request);
  for (std::string word; words >> word;) {
    const size_t equals = word.find('=');
    if (equals != std::string::npos) fields[word.substr(0, equals)] = word.substr(equals + 1);
  }
  return fields;
}

}  // namespace

PmiServer::PmiServer(std::vector<Descriptor> ranks, int own_rank, std::string job,
                     std::function<void(int)> on_lost)
    : own_rank_(own_rank), job_(std::move(job)), on_lost_(std::move(on_lost)) {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    throw failure("cannot make a socket: {}. Raise `ulimit -n`.", errno_text());
  }
  own_socket_ = Descriptor(ends[0]);
  ranks[own_rank] = Descriptor(ends[1]);
  for (Descriptor& socket : ranks) ranks_.emplace_back().socket = std::move(socket);
  thread_ = std::jthread([this](const std::stop_token& stop) { serve(stop); });
}

void PmiServer::finish() {
  finishing_ = true;
  thread_.join();
  // From 4.2 on, MPICH finalizes PMI only as the process exits. Its answer will be waiting, in a
  // socket that stays open until then.
  Descriptor& own = ranks_[own_rank_].socket;
  if (own) send_line(own, "cmd=finalize_ack");
  own.release();
}

void PmiServer::serve(const std::stop_token& stop) {
  while (!stop.stop_requested()) {
    std::vector<int> sockets;
    sockets.reserve(ranks_.size());
    for (const LineSocket& rank : ranks_) sockets.push_back(rank.socket.get());
    const auto others_open = std::ranges::count_if(sockets, [](int fd) { return fd >= 0; }) -
                             (sockets[own_rank_] >= 0 ? 1 : 0);
    if (finishing_ && others_open == 0) return;

    // Once the others have gone, the end is near and should be seen at once.
    for (const size_t index : wait_readable(sockets, others_open == 0 ? 0.001 : 0.1)) {
      const auto rank = static_cast<int>(index);
      if (const auto request = ranks_[rank].read_line()) answer(rank, *request);
      if (ranks_[rank].closed) return on_lost_(rank);
    }
  }
}

void PmiServer::answer(int rank, const std::string& request) {
  std::map<std::string, std::string> fields = fields_of(request);
  const std::string command = fields["cmd"];
  const auto reply = [&](const std::string& line) { send_line(ranks_[rank].socket, line); };
  if (command == "init") {
    reply("cmd=response_to_init pmi_version=1 pmi_subversion=1 rc=0");
  } else if (command == "get_maxes") {
    reply("cmd=maxes kvsname_max=256 keylen_max=64 vallen_max=1024");
  } else if (command == "get_appnum") {
    reply("cmd=appnum appnum=0");
  } else if (command == "get_my_kvsname") {
    reply("cmd=my_kvsname kvsname=ddp_mnist_" + job_);
  } else if (command == "get_universe_size") {
    reply(fmt::format("cmd=universe_size size={}", ranks_.size()));
  } else if (command == "put") {
    store_[fields["key"]] = fields["value"];
    reply("cmd=put_result rc=0");
  } else if (command == "get") {
    const auto found = store_.find(fields["key"]);
    reply(found == store_.end() ? "cmd=get_result rc=-1 msg=not_found"
                                : "cmd=get_result rc=0 value=" + found->second);
  } else if (command == "barrier_in") {
    if (++in_barrier_ < ranks_.size()) return;
    in_barrier_ = 0;
    for (const LineSocket& waiting : ranks_) send_line(waiting.socket, "cmd=barrier_out");
  } else if (command == "finalize") {
    reply("cmd=finalize_ack");
    ranks_[rank].socket = {};
  } else {  // abort, or a request that would wait for ever for its answer
    ranks_[rank].closed = true;
  }
}

}  // namespace ddp
