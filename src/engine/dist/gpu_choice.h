// Whether a job trains on GPUs. Every rank decides from all ranks' reports, so all decide alike.
#pragma once

#include "engine/launch/environment.h"
#include "engine/ops/gpu.h"

namespace ddp {

struct RankGpus {
  std::string host;
  bool scheduled = false;  // it runs under a scheduler
  std::string grant{};     // the variable that says it was given GPUs, as NAME=value
  GpuReport report{};
  std::string nccl_host_id{};  // NCCL takes ranks with different ones to be on different nodes
};

// Fills in all but the report.
RankGpus gpus_granted(const std::string& host, const Environment& environment);

struct GpuChoice {
  bool use_gpus = false;
  std::string remark;  // why not, or a warning
};

// Falls back to the CPU, unless the caller insists on GPUs or the job was given some: then it
// throws, so that an allocation of GPUs is not wasted.
GpuChoice choose_gpus(const std::vector<RankGpus>& ranks, bool insist);

}  // namespace ddp
