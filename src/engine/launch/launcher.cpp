// Launchers pass on what they inherit, so a process may carry the variables of several.
#include "engine/launch/launcher.h"

#include <algorithm>

#include "engine/core/text.h"
#include "engine/launch/host.h"
#include "engine/launch/schedulers.h"
#include "engine/launch/slurm.h"

namespace ddp {
namespace {

bool has_pmi_socket(const Environment& environment) {
  return integer_of(environment, "PMI_FD").has_value();
}

// A size that is no number counts too, so that it is refused rather than passed over.
bool asks_for_peers(const Environment& environment, const std::string& size) {
  return is_set(environment, size) && integer_of(environment, size) != 1;
}

std::string innermost_launcher(const Environment& environment) {
  const int tasks = slurm_tasks(environment);
  // Within a step the socket is srun's own, unless a variable of Hydra or Flux is set.
  const bool by_hydra_or_flux =
      is_set(environment, "MPI_LOCALNRANKS") || is_set(environment, "FLUX_TASK_RANK");
  if (has_pmi_socket(environment) && (tasks == 0 || by_hydra_or_flux)) return "mpi";
  if (is_set(environment, "TORCHELASTIC_RUN_ID") && is_set(environment, "RANK")) return "torchrun";

  // Within an allocation, MPI's launchers make a step of one proxy for each node.
  const bool may_be_proxies = tasks <= integer_of(environment, "SLURM_STEP_NUM_NODES").value_or(1);
  const int64_t open_mpi_size = integer_of(environment, "OMPI_COMM_WORLD_SIZE").value_or(-1);
  if (may_be_proxies && (is_set(environment, "PMI_PORT") || open_mpi_size >= tasks)) return "mpi";

  if (tasks > 1) return "srun";
  if (text_of(environment, "SUBMITIT_EXECUTOR") == "local" &&
      asks_for_peers(environment, "SUBMITIT_LOCAL_NTASKS")) {
    return "submitit";
  }
  if (is_set(environment, "RANK") && asks_for_peers(environment, "WORLD_SIZE")) return "env";
  // `srun -n1 --mpi=pmix` looks like a launcher that tells no size.
  const std::optional<SchedulerTask> task = scheduled_task(environment);
  if (task && (tasks == 0 || task->size > 1 || task->rank > 0)) return "scheduler";
  if (tasks == 1) return "srun";
  return is_set(environment, "PMI_SIZE") ? "mpi" : "none";
}

Launch numbered_by(const Environment& environment, const char* rank, int size, Launch::Kind kind) {
  if (size == 1) return {};
  return {.kind = kind, .rank = number_of(environment, rank, 0, size - 1), .size = size};
}

Launch under_mpi(const Environment& environment) {
  const auto numbered = [&](const char* rank, const char* size) {
    return numbered_by(environment, rank, number_of(environment, size, 1), Launch::mpi);
  };
  if (has_pmi_socket(environment)) return numbered("PMI_RANK", "PMI_SIZE");
  if (is_set(environment, "OMPI_COMM_WORLD_SIZE")) {
    return numbered("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE");
  }
  if (!is_set(environment, "PMI_PORT") && is_set(environment, "PMI_SIZE")) {
    Launch launch = numbered("PMI_RANK", "PMI_SIZE");
    if (launch.size == 1 || !is_set(environment, "PMI_FD")) return launch;
    throw bad_input(
        "mpiexec started {} ranks, but its socket is closed. It serves one MPI program, and does "
        "not pass through Python.",
        launch.size)
        .with(advice::kOrRunAlone, "Give each command its own mpiexec");
  }
  Launch launch{.kind = Launch::mpi, .size = 0};
  for (const char* rank : {"PMIX_RANK", "PMI_ID"}) {
    if (is_set(environment, rank)) launch.rank = number_of(environment, rank, 0);
  }
  return launch;
}

Launch under_srun(const Environment& environment, const Wording& wording) {
  const int tasks = slurm_tasks(environment);
  if (tasks == 0) {
    throw bad_input("").with(advice::kWrongLauncher, "srun",
                             "this is no step. Put srun before it.");
  }
  const bool pmi2 = has_pmi_socket(environment) && integer_of(environment, "PMI_SIZE") == tasks;
  Launch launch =
      numbered_by(environment, "SLURM_PROCID", tasks, pmi2 ? Launch::mpi : Launch::rendezvous);
  if (tasks == 1) return launch;
  if (launch.rank == 0 && is_set(environment, "SLURM_PTY_PORT")) {
    launch.warnings.push_back(fmt::format(
        "this is one of {} tasks. If you typed it in the shell of `srun --pty`, the others will "
        "never come: {}",
        tasks, wording.say(advice::kOverlapStep)));
  }

  const std::vector<std::string> nodes = slurm_hosts(environment, "SLURM_STEP_NODELIST");
  const std::vector<int> counts = slurm_tasks_per_node(environment);
  launch.job = slurm_step(environment);
  launch.offers_pmix = is_set(environment, "PMIX_RANK");
  launch.node = text_of(environment, "SLURMD_NODENAME");
  launch.rendezvous_host = nodes.empty() ? "127.0.0.1" : nodes[0];
  if (nodes.empty() || launch.node.empty() || !is_set(environment, "SLURM_LOCALID")) {
    launch.may_serve = launch.on_rendezvous_host = launch.rank == 0;
    return launch;
  }
  // Rank 0 need not be on the first node (--distribution=arbitrary), so the names decide.
  launch.on_rendezvous_host = launch.node == launch.rendezvous_host;
  launch.may_serve = number_of(environment, "SLURM_LOCALID", 0) == 0;
  for (size_t i = 0; counts.size() == nodes.size() && i < nodes.size(); ++i) {
    launch.tasks_of_node[nodes[i]] = counts[i];
  }
  return launch;
}

// PyTorch's variables, whoever sets them.
Launch under_variables(const Environment& environment, const std::string& launcher) {
  const int size = number_of(environment, "WORLD_SIZE", 1, kMostRanks);
  Launch launch = numbered_by(environment, "RANK", size, Launch::rendezvous);
  if (size == 1) return launch;

  std::string host = text_of(environment, "MASTER_ADDR");
  if (!host.empty()) host = host_in(host, "MASTER_ADDR");
  if (host.empty() && integer_of(environment, "LOCAL_WORLD_SIZE") == size) host = "127.0.0.1";
  if (host.empty()) {
    throw bad_input("RANK and WORLD_SIZE ask for {} ranks, but MASTER_ADDR is not set.", size)
        .with(advice::kOrRunAlone, "Set it to rank 0's host");
  }
  launch.rendezvous_host = host;
  launch.may_serve = launch.rank == 0 || integer_of(environment, "LOCAL_RANK") == 0;

  // No step id, since each node may be a step of its own; and no restart count, which differs
  // between nodes.
  const int port = number_of(environment, "MASTER_PORT", 1, 65535);
  const bool by_agent = launcher == "torchrun";
  launch.job = fmt::format(
      "{}/{}", port, text_of(environment, by_agent ? "TORCHELASTIC_RUN_ID" : "DDP_MNIST_RUN_ID"));
  if (!by_agent) launch.free_port = port;  // an agent may listen there
  return launch;
}

Launch under_submitit(const Environment& environment) {
  const int tasks = number_of(environment, "SUBMITIT_LOCAL_NTASKS", 1, kMostRanks);
  Launch launch = numbered_by(environment, "SUBMITIT_LOCAL_GLOBALID", tasks, Launch::rendezvous);
  launch.job = "submitit/" + text_of(environment, "SUBMITIT_LOCAL_JOB_ID");
  launch.rendezvous_host = "127.0.0.1";
  launch.may_serve = launch.rank == 0;
  return launch;
}

Launch under_scheduler(const Environment& environment) {
  const std::optional<SchedulerTask> task = scheduled_task(environment);
  if (!task) {
    throw bad_input("").with(advice::kWrongLauncher, "scheduler",
                             "none has started several tasks here.");
  }
  if (task->size == 0 && !task->serves_mpi) {
    // Tasks that are told no size are often meant to be separate runs.
    const std::string warning = fmt::format(
        "this is one of several tasks ({}), and each trains a model of its own. To train one, set "
        "WORLD_SIZE, and MASTER_ADDR to the first task's host.",
        task->evidence);
    return {.warnings = {warning}};
  }
  Launch launch{.launcher = task->scheduler, .rank = task->rank, .size = task->size};
  launch.kind = task->size > 1 && !task->first_host.empty() ? Launch::rendezvous : Launch::mpi;
  if (launch.kind == Launch::mpi && !task->serves_mpi) {
    throw bad_input("{} started {} ranks ({}), but does not tell where.", task->scheduler,
                    task->size, task->evidence)
        .with(advice::kOrRunAlone, "Set MASTER_ADDR to rank 0's host");
  }
  // The scheduler's port is left alone, since a service of its own may listen there.
  launch.job = fmt::format("{}/{}/{}", task->scheduler, task->job,
                           trimmed(text_of(environment, "MASTER_PORT")));
  launch.rendezvous_host = task->first_host;
  launch.may_serve = launch.on_rendezvous_host = task->rank == 0;
  launch.offers_pmix = task->serves_mpi;
  return launch;
}

void warn_of_stale_variables(const Environment& environment, Launch& launch,
                             const Wording& wording) {
  const std::string& used = launch.launcher;
  std::vector<std::string> stale;
  const auto collect = [&](bool in_use, const char* rank, const char* size) {
    const auto agrees = [&](const char* name, int value) {
      return !is_set(environment, name) || integer_of(environment, name) == value;
    };
    // Values that agree with the launch are not stale. Rank 0 warns, or else rank 1, if a stale
    // rank of 0 happened to agree on rank 0.
    const bool fits_rank_0 = agrees(rank, 0) && agrees(size, launch.size);
    const bool warns =
        launch.rank == 0 ? !fits_rank_0 : launch.rank == 1 && fits_rank_0 && !agrees(rank, 1);
    for (const char* name : {rank, size}) {
      if (!in_use && warns && is_set(environment, name))
        stale.push_back(assignment(environment, name));
    }
  };
  const bool by_mpi = used == "mpi" || has_pmi_socket(environment);
  collect(used == "torchrun" || used == "launch" || used == "env", "RANK", "WORLD_SIZE");
  collect(by_mpi, "PMI_RANK", "PMI_SIZE");
  collect(by_mpi, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE");
  collect(used == "submitit" || !asks_for_peers(environment, "SUBMITIT_LOCAL_NTASKS"), "",
          "SUBMITIT_LOCAL_NTASKS");
  if (stale.empty()) return;
  launch.warnings.push_back(
      wording.say(advice::kStaleVariables, fmt::format("{}", fmt::join(stale, " "))));
}

void warn_of_unused_tasks(const Environment& environment, Launch& launch) {
  if (launch.launcher != "none" || !launch.warnings.empty()) return;
  if (const int64_t allocated = integer_of(environment, "SLURM_NTASKS").value_or(1);
      allocated > 1) {
    launch.warnings.push_back(fmt::format(
        "the job has {} tasks, but this process runs alone. Put srun before the command.",
        allocated));
  } else if (const std::string evidence = several_hosts(environment); !evidence.empty()) {
    launch.warnings.push_back(fmt::format(
        "the job has several hosts ({}), but this process runs alone. Start it with mpiexec.",
        evidence));
  }
}

void warn_of_misplaced_agents(const Environment& environment, Launch& launch) {
  if (launch.launcher != "torchrun" || integer_of(environment, "LOCAL_RANK") != 0) return;
  int started = slurm_tasks(environment);
  const bool crowded = started > integer_of(environment, "SLURM_STEP_NUM_NODES").value_or(started);
  if (started > 1 &&
      (integer_of(environment, "SLURM_LOCALID") == 1 || (crowded && launch.rank == 0))) {
    launch.warnings.push_back(
        fmt::format("several torchrun agents share a node. For one task a node, give srun {}.",
                    one_task_a_node(environment)));
    return;
  }
  std::optional<SchedulerTask> task;
  try {
    if (started == 0) task = scheduled_task(environment);
  } catch (const Error&) {
    return;  // torchrun accepts values that we do not, such as PET_NNODES=1:2
  }
  if (task) started = std::max(task->size, task->rank + 1);
  if (launch.rank == 0 && integer_of(environment, "GROUP_WORLD_SIZE").value_or(started) < started) {
    launch.warnings.push_back(
        fmt::format("{} started {} torchrun agents, and not all train this model. Check --nnodes.",
                    task ? task->scheduler : "srun", started));
  }
}

// Empty if the step has no other host, or SLURM does not tell.
std::string other_host_of_step(const Environment& environment) {
  if (slurm_tasks(environment) == 0) return "";
  for (const std::string& host : slurm_hosts(environment, "SLURM_STEP_NODELIST")) {
    if (host != text_of(environment, "SLURMD_NODENAME")) return host;
  }
  return "";
}

Launch under(const Environment& environment, const std::string& launcher, const Wording& wording) {
  if (launcher == "none") return {};
  if (launcher == "mpi") return under_mpi(environment);
  if (launcher == "srun") return under_srun(environment, wording);
  if (launcher == "submitit") return under_submitit(environment);
  if (launcher == "scheduler") return under_scheduler(environment);
  return under_variables(environment, launcher);
}

}  // namespace

std::vector<std::string> launcher_names() {
  return {"auto", "none", "srun", "mpi", "torchrun", "env", "submitit", "launch", "scheduler"};
}

Launch detect_launch(const Environment& environment, const std::string& launcher,
                     const Wording& wording) {
  const std::string chosen = launcher == "auto" ? innermost_launcher(environment) : launcher;
  Launch launch = under(environment, chosen, wording);
  if (chosen != "scheduler") launch.launcher = chosen;
  if (launch.size != 1) launch.other_host = other_host_of_step(environment);
  if (launcher == "none") return launch;
  launch.within_srun = chosen != "srun" && slurm_tasks(environment) > 0;
  warn_of_stale_variables(environment, launch, wording);
  warn_of_unused_tasks(environment, launch);
  warn_of_misplaced_agents(environment, launch);
  return launch;
}

bool is_first_process(const Environment& environment) {
  try {
    return detect_launch(environment).rank == 0;
  } catch (const Error&) {
    return true;
  }
}

}  // namespace ddp
