#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "engine/core/text.h"

namespace ddp {

// Which ranks share a host, as PMI_process_mapping has it: "(vector,(0,2,4))" is 2 hosts from host
// 0 on, with 4 ranks each. The list repeats until all ranks are placed.
std::string process_mapping(const std::vector<std::string>& host_of_rank);

// What mpiexec is to MPICH: a key-value store with a barrier, through which ranks learn each
// other's addresses. It speaks PMI-1.
//
// The ranks of each host read all the addresses between them, one request at a time, so requests
// would grow as ranks times hosts. The answer to a `get` therefore comes after lines of the form
// "ahead <key> <value>", with what that rank will ask for next. Its PmiCache answers from those.
class PmiServer {
 public:
  PmiServer(const std::vector<std::string>& host_of_rank, std::string name);

  struct Answer {
    enum To { asker, nobody, all, abort };
    To to;
    std::string line;  // for an abort, the cause
  };
  Answer answer(const std::string& request);

 private:
  std::string get(const std::string& key) const;

  size_t ranks_;
  size_t hosts_;
  std::string name_;
  std::map<std::string, std::string, decltype(&in_natural_order)> store_{in_natural_order};
  size_t in_barrier_ = 0;
};

// Stands between one rank's MPICH and the server.
class PmiCache {
 public:
  // Takes a line of the server's, if it is meant for the cache.
  void keep(const std::string& line);

  // Empty if the request is for the server.
  std::optional<std::string> answer(const std::string& request);

 private:
  std::map<std::string, std::string> values_;
};

}  // namespace ddp
