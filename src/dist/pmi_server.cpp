#include "dist/pmi_server.h"

#include <sstream>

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

PmiServer::Answer PmiServer::answer(const std::string& request) {
  std::map<std::string, std::string> fields = fields_of(request);
  const std::string command = fields["cmd"];
  const auto reply = [](const std::string& line) { return Answer{Answer::asker, "cmd=" + line}; };
  if (command == "init") return reply("response_to_init pmi_version=1 pmi_subversion=1 rc=0");
  if (command == "get_maxes") return reply("maxes kvsname_max=256 keylen_max=64 vallen_max=1024");
  if (command == "get_appnum") return reply("appnum appnum=0");
  if (command == "get_my_kvsname") return reply("my_kvsname kvsname=" + name_);
  if (command == "get_universe_size") return reply("universe_size size=" + std::to_string(ranks_));
  if (command == "finalize") return reply("finalize_ack");
  if (command == "put") {
    store_[fields["key"]] = fields["value"];
    return reply("put_result rc=0");
  }
  if (command == "get") {
    const auto found = store_.find(fields["key"]);
    return reply(found == store_.end() ? "get_result rc=-1 msg=not_found"
                                       : "get_result rc=0 value=" + found->second);
  }
  if (command == "barrier_in") {
    in_barrier_ = (in_barrier_ + 1) % ranks_;
    return {in_barrier_ == 0 ? Answer::all : Answer::nobody, "cmd=barrier_out"};
  }
  // An abort, or a request that would wait for ever for its answer.
  return {Answer::abort, ""};
}

}  // namespace ddp
