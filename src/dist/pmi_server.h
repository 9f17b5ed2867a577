#pragma once

#include <map>
#include <string>

namespace ddp {

// What mpiexec is to MPICH: a key-value store with a barrier, through which ranks learn each
// other's addresses. It speaks PMI-1.
class PmiServer {
 public:
  PmiServer(int ranks, std::string name) : ranks_(ranks), name_(std::move(name)) {}

  struct Answer {
    enum To { asker, nobody, all, abort };
    To to;
    std::string line;
  };
  Answer answer(const std::string& request);

 private:
  int ranks_;
  std::string name_;
  std::map<std::string, std::string> store_;
  int in_barrier_ = 0;
};

}  // namespace ddp
