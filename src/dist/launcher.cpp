#include "dist/launcher.h"

#include <unistd.h>

#include <charconv>
#include <climits>
#include <cstdint>
#include <optional>

#include "util/error.h"

namespace ddp {
namespace {

// The first of `names` that is set, and its value.
std::optional<std::pair<std::string, std::string>> lookup(
    const Environment& environment, std::initializer_list<const char*> names) {
  for (const char* name : names) {
    const auto found = environment.find(name);
    if (found != environment.end() && !found->second.empty()) return *found;
  }
  return std::nullopt;
}

std::string text(const Environment& environment, std::initializer_list<const char*> names) {
  const auto found = lookup(environment, names);
  return found ? found->second : "";
}

std::optional<int64_t> parse_integer(const std::string& text) {
  int64_t value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size()) return std::nullopt;
  return value;
}

int number(const Environment& environment, std::initializer_list<const char*> names, int lowest,
           int highest = INT_MAX) {
  const auto found = lookup(environment, names);
  const std::optional<int64_t> value = found ? parse_integer(found->second) : std::nullopt;
  if (value && *value >= lowest && *value <= highest) return static_cast<int>(*value);
  throw bad_input(
      "{} is {}, where a number from {} to {} belongs. Leave the launcher's variables as it sets "
      "them.",
      found ? found->first : *names.begin(), found ? "'" + found->second + "'" : "not set", lowest,
      highest);
}

// Batch scripts and salloc shells have no step id, or a reserved one: above this, or negative.
bool in_slurm_step(const Environment& environment) {
  constexpr int64_t kLastRealStep = 0xfffffff0;
  const std::string id = text(environment, {"SLURM_STEP_ID", "SLURM_STEPID"});
  if (id.empty()) return lookup(environment, {"SLURM_STEP_NUM_TASKS"}).has_value();
  const int64_t step = parse_integer(id).value_or(-1);
  return step >= 0 && step <= kLastRealStep;
}

Launch srun_launch(const Environment& environment, int size) {
  Launch launch;
  launch.kind = Launch::srun;
  launch.size = size;
  launch.rank = number(environment, {"SLURM_PROCID"}, 0, size - 1);
  launch.job = text(environment, {"SLURM_JOB_ID", "SLURM_JOBID"}) + "." +
               text(environment, {"SLURM_STEP_ID", "SLURM_STEPID"});
  launch.offers_pmix = environment.contains("PMIX_RANK");
  if (launch.rank == 0 && environment.contains("SLURM_PTY_PORT")) {
    launch.warning = fmt::format(
        "this is one of {} tasks. If you typed it in the shell of `srun --pty`, the others will "
        "never "
        "come: put `srun --overlap` before it, or SLURM_STEP_NUM_TASKS=1 to run alone.",
        size);
  }

  // Rank 0 need not be on the first node (--distribution=arbitrary), so the names decide.
  const std::string nodes = text(environment, {"SLURM_STEP_NODELIST"});
  const std::string node = text(environment, {"SLURMD_NODENAME"});
  launch.meeting_host = nodes.empty() ? "127.0.0.1" : first_host(nodes);
  if (!nodes.empty() && !node.empty() && environment.contains("SLURM_LOCALID")) {
    launch.on_meeting_host = node == launch.meeting_host;
    launch.serves = launch.on_meeting_host && number(environment, {"SLURM_LOCALID"}, 0) == 0;
  } else {
    launch.serves = launch.rank == 0;
  }
  return launch;
}

}  // namespace

Environment current_environment() {
  Environment environment;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view pair = *entry;
    const size_t equals = pair.find('=');
    if (equals != std::string_view::npos) {
      environment.emplace(pair.substr(0, equals), pair.substr(equals + 1));
    }
  }
  return environment;
}

Launch detect_launch(const Environment& environment) {
  Launch launch;
  const bool in_step = in_slurm_step(environment);
  const int tasks = in_step ? number(environment, {"SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"}, 1) : 1;

  // MPI's launchers come first: inside an allocation, the step's variables describe their proxies.
  if (lookup(environment, {"PMI_SIZE", "OMPI_COMM_WORLD_SIZE"})) {
    launch.size = number(environment, {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE"}, 1);
    launch.rank = number(environment, {"OMPI_COMM_WORLD_RANK", "PMI_RANK"}, 0, launch.size - 1);
    launch.kind = launch.size > 1 ? Launch::mpi : Launch::alone;
    return launch;
  }
  if (lookup(environment, {"PMI_PORT"})) {
    launch.kind = Launch::mpi;
    launch.size = 0;
    launch.rank = number(environment, {"PMI_ID"}, 0);
    return launch;
  }

  // Training on would make as many separate models as there are processes.
  const int64_t workers = parse_integer(text(environment, {"WORLD_SIZE"})).value_or(1);
  if (workers > 1 && environment.contains("RANK") &&
      (tasks == 1 || environment.contains("TORCHELASTIC_RUN_ID"))) {
    throw bad_input(
        "RANK and WORLD_SIZE ask for {} ranks, but this version forms a world only under srun and "
        "mpiexec. Use one of those, or unset WORLD_SIZE to train alone.",
        workers);
  }
  if (tasks > 1) return srun_launch(environment, tasks);

  const int64_t allocated = parse_integer(text(environment, {"SLURM_NTASKS"})).value_or(1);
  if (!in_step && allocated > 1) {
    launch.warning = fmt::format(
        "the job has {} tasks, but this process runs alone. Put srun before the command.",
        allocated);
  }
  return launch;
}

std::string first_host(const std::string& node_list) {
  std::string host;
  for (size_t i = 0; i < node_list.size() && node_list[i] != ','; ++i) {
    if (node_list[i] != '[') {
      host += node_list[i];
      continue;
    }
    const size_t digits_end = node_list.find_first_not_of("0123456789", i + 1);
    const size_t close = node_list.find(']', i);
    if (close == std::string::npos || digits_end == i + 1) {
      host.clear();
      break;
    }
    host += node_list.substr(i + 1, digits_end - i - 1);
    i = close;
  }
  if (host.empty()) {
    throw bad_input("SLURM_STEP_NODELIST is '{}', which is no node list. Leave it as srun sets it.",
                    node_list);
  }
  return host;
}

}  // namespace ddp
