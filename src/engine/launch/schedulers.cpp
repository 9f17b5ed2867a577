#include "engine/launch/schedulers.h"

#include <algorithm>
#include <array>
#include <fstream>
#include <iterator>
#include <set>
#include <sstream>
#include <vector>

#include "engine/core/error.h"
#include "engine/launch/host.h"

namespace ddp {
namespace {

// The names of its variables.
struct Scheduler {
  const char* name;
  const char* rank;
  const char* size = "";
  const char* job = "";
  const char* hosts = "";  // rank 0's comes first
  bool serves_mpi = false;
  int first_rank = 0;
};

// Those that start ranks come before those that start nodes, within which they may run.
constexpr auto kSchedulers = std::to_array<Scheduler>({
    {"horovod", "HOROVOD_RANK", "HOROVOD_SIZE", "HOROVOD_GLOO_RENDEZVOUS_PORT"},
    {"flux", "FLUX_TASK_RANK", "FLUX_JOB_SIZE", "FLUX_JOB_ID", "", true},
    {"jsrun", "JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE", "LSB_JOBID", "", true},
    {"mvapich", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "", "", true},
    {"pals", "PALS_RANKID", "PMI_SIZE", "PBS_JOBID", "", true},
    {"aprun", "ALPS_APP_PE", "", "PBS_JOBID", "", true},
    {"poe", "MP_CHILD", "", "", "", true},
    {"pmix", "PMIX_RANK", "PMI_SIZE", "PMIX_NAMESPACE", "", true},
    {"blaunch", "LSF_PM_TASKID", "", "LSB_JOBID", "", false, 1},
    {"pbsdsh", "PBS_VNODENUM", "", "PBS_JOBID"},
    {"htcondor", "_CONDOR_PROCNO", "_CONDOR_NPROCS"},
    {"kubeflow", "PET_NODE_RANK", "PET_NNODES", "", "PET_MASTER_ADDR"},
    {"skypilot", "SKYPILOT_NODE_RANK", "SKYPILOT_NUM_NODES", "", "SKYPILOT_NODE_IPS"},
    {"aws-batch", "AWS_BATCH_JOB_NODE_INDEX", "AWS_BATCH_JOB_NUM_NODES", "",
     "AWS_BATCH_JOB_MAIN_NODE_PRIVATE_IPV4_ADDRESS"},
    {"kubernetes", "JOB_COMPLETION_INDEX"},
});

// From "a b" or ["a","b"].
std::vector<std::string> words_in(std::string list) {
  std::ranges::replace_if(
      list, [](char c) { return c == '[' || c == ']' || c == '"' || c == ','; }, ' ');
  std::istringstream words(list);
  return {std::istream_iterator<std::string>(words), {}};
}

std::optional<SchedulerTask> task_of(const Scheduler& scheduler, const Environment& environment) {
  if (!is_set(environment, scheduler.rank)) return std::nullopt;
  SchedulerTask task;
  task.scheduler = scheduler.name;
  task.evidence = assignment(environment, scheduler.rank);
  task.job = text_of(environment, scheduler.job);
  task.serves_mpi = scheduler.serves_mpi;
  const char* size = is_set(environment, scheduler.size) ? scheduler.size : "WORLD_SIZE";
  if (is_set(environment, size)) {
    if (integer_of(environment, size) == 1) return std::nullopt;
    task.size = number_of(environment, size, 1, kMostRanks);
    task.evidence += " " + assignment(environment, size);
  }
  const int first = scheduler.first_rank;
  const int last = first + (task.size == 0 ? kMostRanks : task.size) - 1;
  task.rank = number_of(environment, scheduler.rank, first, last) - first;
  // A plain batch script passes for the first task of some.
  if (task.size == 0 && task.rank == 0 && !task.serves_mpi) return std::nullopt;

  const std::vector<std::string> hosts = words_in(text_of(environment, scheduler.hosts));
  if (!hosts.empty()) task.first_host = hosts[0];
  // AWS Batch tells the main node's address to all but that node.
  if (hosts.empty() && *scheduler.hosts != 0 && task.rank == 0) task.first_host = host_name();
  return task;
}

std::optional<SchedulerTask> sagemaker_task(const Environment& environment) {
  const std::vector<std::string> hosts = words_in(text_of(environment, "SM_HOSTS"));
  if (hosts.size() < 2) return std::nullopt;
  const auto own = std::ranges::find(hosts, text_of(environment, "SM_CURRENT_HOST"));
  if (own == hosts.end()) {
    throw bad_input(
        "SM_HOSTS names {} hosts, and SM_CURRENT_HOST is none of them. Leave both as SageMaker "
        "sets them, or run alone with --launcher none.",
        hosts.size());
  }
  return SchedulerTask{"sagemaker",
                       assignment(environment, "SM_HOSTS"),
                       static_cast<int>(own - hosts.begin()),
                       static_cast<int>(hosts.size()),
                       hosts[0],
                       ""};
}

}  // namespace

std::optional<SchedulerTask> scheduled_task(const Environment& environment) {
  std::optional<SchedulerTask> task;
  for (const Scheduler& scheduler : kSchedulers) {
    if (!task) task = task_of(scheduler, environment);
  }
  if (!task) task = sagemaker_task(environment);
  if (task && task->first_host.empty() && is_set(environment, "MASTER_ADDR")) {
    task->first_host = host_in(environment.at("MASTER_ADDR"), "MASTER_ADDR");
  }
  return task;
}

std::string several_hosts(const Environment& environment) {
  for (const char* count : {"NHOSTS", "PBS_NUM_NODES"}) {  // Grid Engine, Torque
    if (integer_of(environment, count) > 1) return assignment(environment, count);
  }
  for (const char* list : {"PBS_NODEFILE", "LSB_DJOB_HOSTFILE"}) {
    std::ifstream file(text_of(environment, list));
    const std::set<std::string> hosts{std::istream_iterator<std::string>(file), {}};
    if (hosts.size() > 1) return assignment(environment, list);
  }
  return "";
}

}  // namespace ddp
