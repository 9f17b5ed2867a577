// Tells a restart of the job that wrote a checkpoint from another job in the same folder.
#pragma once

#include "engine/core/safetensors.h"
#include "engine/dist/world.h"

namespace ddp {

struct JobIdentity {
  // All ranks make one together.
  explicit JobIdentity(World& world);

  bool is_restart() const { return requeued || restarted; }

  // Whether this job wrote the checkpoint with that metadata. `finished` tells whether its run has
  // ended.
  bool wrote(const Metadata& checkpoint, bool finished) const;

  std::string job;         // SLURM's id, or else torchrun's
  std::string agents;      // a word for each of torchrun's, which outlive the ranks' restarts
  bool requeued = false;   // by SLURM
  bool restarted = false;  // by torchrun after a failure. It does not count a change of nodes
};

}  // namespace ddp
