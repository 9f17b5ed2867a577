// Finds a rank whose memory or arithmetic has gone wrong.
#pragma once

#include "engine/nn/optimizer.h"
#include "engine/train/replica.h"
#include "engine/train/run_folder.h"
#include "engine/train/snapshot.h"

namespace ddp {

// What a rank computes on.
struct Machine {
  std::string device;  // for the user
  std::string kind;    // all that its rounding depends on, but for its threads
  int threads = 1;
};

// The ranks whose `values` are not those of most ranks of their kind. Of two that differ, both.
std::vector<int> outvoted_ranks(const std::vector<std::string>& kinds,
                                const std::vector<std::string>& values);

// Ranks of one kind get the same bits, so no tolerance is needed, and none can be too tight. All
// ranks make these calls together.
class Verifier {
 public:
  Verifier(Replica replica, const Optimizer& optimizer, const Machine& machine, RunFolder* folder);

  // While a step's samples are loaded: all copy one rank's micro-batch, and next time another's.
  void copy_samples(const Samples& samples, const StepState& state, int global_batch_size);

  // Compares the weights and the moments, and the gradients that each rank gets from those samples.
  // Throws, naming the suspects.
  void find_suspects(int64_t step);

  // The same, once a step, and that step then counts as verified.
  void verify(int64_t step);

  // For rank 0, right after verify(). The check throws if the state, or else that snapshot of it,
  // is no longer the verified one.
  std::function<void()> check_for_saving(const Snapshot* snapshot) const;

  std::string last_verified() const;  // as a sentence

  // Called on all ranks before a fault is described, with the checkpoint to go on from.
  std::function<void()> before_failing = [] {};

 private:
  Arrays compared_arrays() const;
  std::string digest_of_work(int64_t step);
  Error fault_of(int64_t step, const std::vector<int>& suspects, const char* fault) const;

  Replica replica_;
  World& world_ = replica_.world;
  const Optimizer& optimizer_;
  RunFolder* folder_;
  std::vector<std::string> hosts_, devices_, kinds_,
      kernels_;  // by rank. The last is the kind with the threads
  bool has_peer_ = false;
  Digester digester_{replica_.backend};
  std::shared_ptr<uint8_t> inputs_;
  std::shared_ptr<int32_t> labels_, order_;
  std::shared_ptr<StepState> state_;
  Samples samples_;
  std::map<int, std::function<void(int64_t)>> recordings_;  // of the work, by its samples
  bool has_fresh_samples_ = false;
  int copies_ = 0;
  int64_t verified_step_ = -1;
  std::string compared_state_;
  std::string own_state_;  // rank 0's running statistics, of which there is no second copy
};

}  // namespace ddp
