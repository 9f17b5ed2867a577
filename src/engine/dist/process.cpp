#include "engine/dist/process.h"

#include <cstdlib>

#include "engine/core/log.h"
#include "engine/core/text.h"

namespace ddp {
namespace {

// The other ranks are gone or will never answer, so nothing may run on the way out, not even MPI's
// exit handlers.
[[noreturn]] void leave_at_once(Status status) { std::_Exit(static_cast<int>(status)); }

// This comes before the rendezvous, since it may explain why that fails.
void announce_launcher(const Launch& launch) {
  if (launch.rank == 0) {
    note("launcher: {}{}", launch.launcher,
         launch.within_srun ? ", within srun, whose SLURM_PROCID is ignored" : "");
  }
  for (const std::string& warning : launch.warnings) note("warning: {}", warning);
}

Status run_in_world(World& world, const Launch& launch, const std::function<void()>& work) {
  Status status = Status::done;
  try {
    work();
  } catch (const SharedError& error) {
    if (world.is_root()) {
      note("{}{}", error.status == Status::stopped ? "" : "error: ",
           without_secrets(world.wording().apply(error).what()));
    }
    status = error.status;
  } catch (const std::exception& exception) {
    const Error error = world.wording().apply(as_error(exception));
    world.fail(error);
    report_error(error, launch);
    leave_at_once(error.status);
  }
  world.finish(status);
  return status;
}

}  // namespace

int run_rank(const ProcessConfig& config, const std::function<void(World&, TimeLimit)>& work) {
  const Environment environment = current_environment();
  RendezvousOptions rendezvous = config.rendezvous;
  rendezvous.token = text_of(environment, "DDP_MNIST_TOKEN");
  Launch launch;
  try {
    launch = detect_launch(environment, config.launcher, rendezvous.wording);
    if (!config.usage_error && (config.names_lone_launcher || launch.size != 1))
      announce_launcher(launch);
    const TimeLimit time_limit(config.time_limit, environment);
    World world(launch, rendezvous, leave_at_once);
    return static_cast<int>(run_in_world(world, launch, [&] {
      world.together([&] {
        if (config.usage_error) throw Error(*config.usage_error);
      });
      work(world, time_limit);
    }));
  } catch (const std::exception& exception) {
    Error error = rendezvous.wording.apply(config.usage_error.value_or(as_error(exception)));
    error.status = config.status_without_world.value_or(error.status);
    report_error(error, launch);
    leave_at_once(error.status);
  }
}

int report_error(const Error& error, const Launch& launch) {
  if (error.status == Status::stopped) {
    note("rank {}: {}", launch.rank, error.what());
  } else {
    note("error{}: {}", launch.size == 1 ? "" : fmt::format(" on rank {}", launch.rank),
         without_secrets(error.what()));
  }
  return static_cast<int>(error.status);
}

}  // namespace ddp
