// What SLURM's variables say.
#pragma once

#include <vector>

#include "engine/launch/environment.h"

namespace ddp {

// The tasks of the step that this process is in: 0 in a batch script, in salloc's shell, and
// outside SLURM.
int slurm_tasks(const Environment& environment);

// sbatch and salloc pass on the variables of the step in which they are called, and those look
// like a live step's. The processes above this one show the difference.
bool has_stale_step(const Environment& environment);

// What to give srun so that it starts one task a node. --ntasks-per-node=1 is not enough: in SLURM
// 22.05 the job's number of tasks overrides it.
std::string one_task_a_node(const Environment& environment);

std::string slurm_job(const Environment& environment);

// As "job.step".
std::string slurm_step(const Environment& environment);

// The hosts in the variable `name`, which reads like "gpu[01-03,07],login".
std::vector<std::string> slurm_hosts(const Environment& environment, const std::string& name);

// The step's tasks on each of its nodes, from the likes of "2(x3),1". Empty where SLURM is silent.
std::vector<int> slurm_tasks_per_node(const Environment& environment);

}  // namespace ddp
