// The proofs that a job's kernels still owe. A subject is a kernel with the types and widths that
// it gets, and needs one proof.
#pragma once

#include <map>
#include <set>

#include "engine/core/error.h"
#include "engine/ops/backend.h"

namespace ddp::cuda {

class ProofQueue {
 public:
  bool is_new(const std::string& subject) const {
    return proven_.count(subject) + pending_.count(subject) == 0;
  }

  // Takes a Proof or an OperationProof, in the place of any that the subject has.
  template <class AnyProof>
  void add(const std::string& subject, const char* kernel, const AnyProof& proof) {
    const auto fault_on = [proof](Backend& gpu, Backend& host) {
      return proof.fault_on(gpu, host);
    };
    pending_[subject] = {kernel, fault_on};
  }

  void drop(const std::string& subject) { pending_.erase(subject); }
  void drop_all() { pending_.clear(); }

  // Stops at the first fault. On a GPU that is too old, each kernel has one, with no reason.
  std::optional<KernelFault> run(Backend& gpu, Backend& host, bool is_too_old) {
    while (!pending_.empty()) {
      const auto [subject, proof] = *pending_.begin();
      drop(subject);
      if (is_too_old) return KernelFault{proof.kernel, ""};
      try {
        const std::string fault = proof.fault_on(gpu, host);
        if (!fault.empty()) return KernelFault{proof.kernel, fault};
      } catch (const Error& error) {
        const bool has_ended_cuda = error.advice == advice::kAfterKernelFault.plain;
        if (has_ended_cuda) throw;
        return KernelFault{proof.kernel, error.what()};
      }
      proven_.insert(subject);
    }
    return std::nullopt;
  }

 private:
  struct Pending {
    std::string kernel;
    std::function<std::string(Backend& gpu, Backend& host)> fault_on;
  };

  std::map<std::string, Pending> pending_;  // by their subjects
  std::set<std::string> proven_;
};

}  // namespace ddp::cuda
