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

// A scheduler, and the names of the variables that it sets.
struct Scheduler {
  const char* name;
  const char* rank;
  const char* size = "";
  const char* job = "";
  bool serves_mpi = false;
  const char* hosts = "";  // rank 0's comes first
  int first_rank = 0;
};
constexpr bool kServesMpi = true;

// Those that start ranks come before those that start nodes, within which they may run.
constexpr auto kSchedulers = std::to_array<Scheduler>({
    {"horovod", "HOROVOD_RANK", "HOROVOD_SIZE", "HOROVOD_GLOO_RENDEZVOUS_PORT"},
    {"flux", "FLUX_TASK_RANK", "FLUX_JOB_SIZE", "FLUX_JOB_ID", kServesMpi},
    {"jsrun", "JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE", "LSB_JOBID", kServesMpi},
    {"mvapich", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "", kServesMpi},
    {"pals", "PALS_RANKID", "PMI_SIZE", "PBS_JOBID", kServesMpi},
    {"aprun", "ALPS_APP_PE", "", "PBS_JOBID", kServesMpi},
    {"poe", "MP_CHILD", "", "", kServesMpi},
    {"pmix", "PMIX_RANK", "PMI_SIZE", "PMIX_NAMESPACE", kServesMpi},
    {.name = "blaunch", .rank = "LSF_PM_TASKID", .job = "LSB_JOBID", .first_rank = 1},
    {.name = "pbsdsh", .rank = "PBS_VNODENUM", .job = "PBS_JOBID"},
    {"htcondor", "_CONDOR_PROCNO", "_CONDOR_NPROCS"},
    {.name = "kubeflow", .rank = "PET_NODE_RANK", .size = "PET_NNODES", .hosts = "PET_MASTER_ADDR"},
    {.name = "skypilot",
     .rank = "SKYPILOT_NODE_RANK",
     .size = "SKYPILOT_NUM_NODES",
     .hosts = "SKYPILOT_NODE_IPS"},
    {.name = "aws-batch",
     .rank = "AWS_BATCH_JOB_NODE_INDEX",
     .size = "AWS_BATCH_JOB_NUM_NODES",
     .hosts = "AWS_BATCH_JOB_MAIN_NODE_PRIVATE_IPV4_ADDRESS"},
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
  // Some schedulers number a plain batch script as task 0.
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
    throw bad_input("SM_HOSTS names {} hosts, and SM_CURRENT_HOST is none of them.", hosts.size())
        .with(advice::kOrRunAlone, "Leave both as SageMaker sets them");
  }
  return SchedulerTask{.scheduler = "sagemaker",
                       .evidence = assignment(environment, "SM_HOSTS"),
                       .rank = static_cast<int>(own - hosts.begin()),
                       .size = static_cast<int>(hosts.size()),
                       .first_host = hosts[0]};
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
