#include "engine/launch/pmi_server.h"

#include <algorithm>
#include <set>

#include "engine/core/error.h"
#include "engine/launch/socket.h"

namespace ddp {
namespace {

constexpr size_t kLongestValue = 1024;
constexpr std::string_view kAhead = "ahead ";
constexpr const char* kFound = "cmd=get_result rc=0 value=";

// A request is words of the form name=value. A value may hold '=' itself.
std::string field(const std::string& request, const std::string& name) {
  const size_t at = (" " + request).find(" " + name + "=");
  if (at == std::string::npos) return "";
  const size_t first = at + name.size() + 1;
  return request.substr(first, request.find(' ', first) - first);
}

// The shortest start of the list that gives the whole when it is repeated.
size_t period_of(const std::vector<size_t>& list) {
  size_t period = 1;
  while (!std::equal(list.begin() + std::ptrdiff_t(period), list.end(), list.begin())) ++period;
  return period;
}

}  // namespace

std::string process_mapping(const std::vector<std::string>& host_of_rank) {
  std::map<std::string, size_t> numbers;
  std::vector<size_t> hosts;
  hosts.reserve(host_of_rank.size());
  for (const std::string& host : host_of_rank) {
    hosts.push_back(numbers.try_emplace(host, numbers.size()).first->second);
  }
  hosts.resize(period_of(hosts));
  const auto run_at = [&](size_t begin) {
    size_t end = begin;
    while (end < hosts.size() && hosts[end] == hosts[begin]) ++end;
    return end - begin;
  };
  std::string mapping = "(vector";
  for (size_t rank = 0; rank < hosts.size();) {
    const size_t first = hosts[rank];
    const size_t each = run_at(rank);
    size_t count = 0;
    for (; run_at(rank) == each && hosts[rank] == first + count; rank += each) ++count;
    mapping += fmt::format(",({},{},{})", first, count, each);
  }
  return mapping + ")";
}

PmiServer::PmiServer(const std::vector<std::string>& host_of_rank, std::string name)
    : ranks_(host_of_rank.size()),
      hosts_(std::set(host_of_rank.begin(), host_of_rank.end()).size()),
      name_(std::move(name)) {
  // Without it, each rank asks for every other's host. A line has to fit MPICH's buffer.
  const std::string mapping = process_mapping(host_of_rank);
  if ((kFound + mapping).size() < kLongestValue - 2) store_["PMI_process_mapping"] = mapping;
}

std::string PmiServer::get(const std::string& key) const {
  const auto found = store_.find(key);
  if (found == store_.end()) return "cmd=get_result rc=-1 msg=not_found";
  // Keys end in a rank's number, and a rank reads a stretch of those that start alike.
  const std::string stem = key.substr(0, key.find_last_of("-[") + 1);
  std::string lines;
  size_t to_send_ahead =
      stem.starts_with("-bcast") || stem.empty() ? 0 : store_.size() * hosts_ / ranks_;
  for (auto next = std::next(found); to_send_ahead > 0 && next != store_.end();
       ++next, --to_send_ahead) {
    if (!next->first.starts_with(stem) ||
        lines.size() > LineSocket::kLongestBurst - 4 * kLongestValue)
      break;
    lines += fmt::format("{}{} {}\n", kAhead, next->first, next->second);
  }
  return lines + kFound + found->second;
}

PmiServer::Answer PmiServer::answer(const std::string& request) {
  const std::string command = field(request, "cmd");
  const auto reply = [](const std::string& line) { return Answer{Answer::asker, "cmd=" + line}; };
  if (command == "init" && field(request, "pmi_version") != "1") {
    return {Answer::abort,
            "It asks for PMI-2. Start it with `srun --mpi=pmi2`, or its own mpiexec."};
  }
  if (command == "init") return reply("response_to_init pmi_version=1 pmi_subversion=1 rc=0");
  if (command == "get_maxes") return reply("maxes kvsname_max=256 keylen_max=64 vallen_max=1024");
  if (command == "get_appnum") return reply("appnum appnum=0");
  if (command == "get_my_kvsname") return reply("my_kvsname kvsname=" + name_);
  if (command == "get_universe_size") return reply("universe_size size=" + std::to_string(ranks_));
  if (command == "finalize") return reply("finalize_ack");
  if (command == "put") {
    store_[field(request, "key")] = field(request, "value");
    return reply("put_result rc=0");
  }
  if (command == "get") return {Answer::asker, get(field(request, "key"))};
  if (command == "barrier_in") {
    in_barrier_ = (in_barrier_ + 1) % ranks_;
    return {in_barrier_ == 0 ? Answer::all : Answer::nobody, "cmd=barrier_out"};
  }
  // An abort, or a request that would wait for ever for its answer.
  return {Answer::abort, "Its log says why."};
}

void PmiCache::keep(const std::string& line) {
  if (!line.starts_with(kAhead)) return;
  const size_t gap = line.find(' ', kAhead.size());
  values_[line.substr(kAhead.size(), gap - kAhead.size())] = line.substr(gap + 1);
}

std::optional<std::string> PmiCache::answer(const std::string& request) {
  if (!request.starts_with("cmd=get ")) {
    values_.clear();  // after a put or a barrier, a key may have another value
    return std::nullopt;
  }
  const auto kept = values_.extract(field(request, "key"));
  return kept ? std::optional(kFound + kept.mapped()) : std::nullopt;
}

}  // namespace ddp
