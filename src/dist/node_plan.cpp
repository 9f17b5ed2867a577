#include "dist/node_plan.h"

#include <algorithm>

#include "dist/slurm.h"
#include "util/error.h"

namespace ddp {
namespace {

constexpr int kTorchrunPort = 29500;

struct SlurmNodes {
  std::vector<std::string> hosts;
  std::string id;
};

// The step's nodes; or the job's, where each node is a step of its own.
SlurmNodes slurm_nodes(const Environment& environment, int wanted) {
  SlurmNodes step;
  if (slurm_tasks(environment) > 0) {
    step = {slurm_hosts(environment, "SLURM_STEP_NODELIST"), slurm_step(environment)};
  }
  if (wanted == 0 || wanted == std::ssize(step.hosts)) return step;
  const SlurmNodes job{slurm_hosts(environment, "SLURM_JOB_NODELIST"), slurm_job(environment)};
  return wanted == std::ssize(job.hosts) ? job : SlurmNodes();
}

void fill_in(LaunchOptions& options, const SlurmNodes& slurm, const Environment& environment) {
  const auto& hosts = slurm.hosts;
  if (options.nodes == 0) options.nodes = std::max(1, static_cast<int>(hosts.size()));
  if (options.node_rank < 0) {
    const auto own = std::ranges::find(hosts, text_of(environment, "SLURMD_NODENAME"));
    if (options.nodes > 1 && hosts.empty()) {
      throw bad_input(
          "--nnodes {0} needs a --node-rank from 0 to {1}, or a SLURM job of {0} nodes.",
          options.nodes, options.nodes - 1);
    }
    options.node_rank = options.nodes == 1   ? 0
                        : own != hosts.end() ? static_cast<int>(own - hosts.begin())
                                             : number_of(environment, "SLURM_NODEID", 0);
    if (slurm_tasks(environment) > options.nodes) {
      throw bad_input("srun started `launch` {} times for --nnodes {}. Add --ntasks-per-node=1.",
                      slurm_tasks(environment), options.nodes);
    }
  }
  if (options.node_rank >= options.nodes) {
    throw bad_input("--node-rank {} is not below --nnodes {}.", options.node_rank, options.nodes);
  }
  if (options.master_addr.empty()) {
    if (options.nodes > 1 && hosts.empty()) {
      throw bad_input("--nnodes {} needs --master-addr, the name of node 0.", options.nodes);
    }
    options.master_addr = options.nodes == 1 ? "127.0.0.1" : hosts[0];
  }
}

}  // namespace

NodePlan plan_node(const LaunchOptions& options, Environment environment,
                   const std::string& unique) {
  NodePlan plan;
  const SlurmNodes slurm = slurm_nodes(environment, options.nodes);
  LaunchOptions node = options;
  fill_in(node, slurm, environment);
  if (options.nodes == 0 && slurm.hosts.empty() &&
      integer_of(environment, "SLURM_JOB_NUM_NODES") > 1) {
    plan.warning = "the job has several nodes, but this runs on one. Put srun before the command.";
  }

  // What is meant for this process must not be taken for the ranks' own.
  std::erase_if(environment, [](const auto& variable) {
    const std::string& name = variable.first;
    return name.starts_with("PMI_") || name.starts_with("PMIX_") ||
           name.starts_with("OMPI_COMM_WORLD_");
  });
  // Where no port tells jobs apart, the run's id does.
  environment["DDP_MNIST_RUN_ID"] = node.nodes == 1         ? unique
                                    : node.master_port == 0 ? slurm.id
                                                            : "";
  environment["MASTER_ADDR"] = node.master_addr;
  const auto set = [&](const char* name, int64_t value) {
    environment[name] = std::to_string(value);
  };
  set("MASTER_PORT", node.master_port == 0 ? kTorchrunPort : node.master_port);
  set("WORLD_SIZE", int64_t{node.nodes} * node.ranks_per_node);
  set("LOCAL_WORLD_SIZE", node.ranks_per_node);
  set("NODE_RANK", node.node_rank);
  for (int local_rank = 0; local_rank < node.ranks_per_node; ++local_rank) {
    set("LOCAL_RANK", local_rank);
    set("RANK", int64_t{node.node_rank} * node.ranks_per_node + local_rank);
    plan.ranks.push_back(environment);
  }
  return plan;
}

}  // namespace ddp
