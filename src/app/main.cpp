#include <fcntl.h>

#include <csignal>
#include <cstdlib>

#include "app/commands/commands.h"
#include "app/settings/command_line.h"
#include "app/util/wording.h"
#include "engine/core/log.h"
#include "engine/core/text.h"
#include "engine/dist/cores.h"

namespace ddp {
namespace {

// The other ranks are gone or will never answer, so nothing may run on the way out, not even MPI's
// exit handlers.
[[noreturn]] void leave(Status status) { std::_Exit(static_cast<int>(status)); }

[[noreturn]] void leave_alone(const Launch& launch, const Error& error) {
  if (error.status == Status::stopped) {
    note("rank {}: {}", launch.rank, error.what());
  } else {
    note("error{}: {}", launch.size == 1 ? "" : fmt::format(" on rank {}", launch.rank),
         without_secrets(flag_wording().apply(error).what()));
  }
  leave(error.status);
}

// Before the rendezvous, since it may explain why that fails.
void announce(const Launch& launch) {
  if (launch.rank == 0) {
    note("launcher: {}{}", launch.launcher,
         launch.within_srun ? ", within srun, whose SLURM_PROCID is ignored" : "");
  }
  for (const std::string& warning : launch.warnings) note("warning: {}", warning);
}

// Even bad flags are reported from within the world. A rank that left by itself could get rank 0
// killed by the launcher before it has said why.
Status run_in_world(const Launch& launch, const Options& options, const Environment& environment,
                    const std::optional<Error>& bad_flags) {
  const TimeLimit time_limit(options.time_limit, environment);
  World world(
      launch,
      {options.timeout, options.port, text_of(environment, "DDP_MNIST_TOKEN"), flag_wording()},
      leave);
  Status status = Status::done;
  try {
    world.together([&] {
      if (bad_flags) throw Error(*bad_flags);
    });
    run_command(world, options, time_limit);
  } catch (const SharedError& error) {
    if (world.is_root())
      note("{}{}", error.status == Status::stopped ? "" : "error: ",
           without_secrets(flag_wording().apply(error).what()));
    status = error.status;
  } catch (const std::exception& exception) {
    world.fail(as_error(exception));
    leave_alone(launch, as_error(exception));
  }
  world.finish(status);
  return status;
}

int run(const std::vector<std::string>& arguments) {
  const Environment environment = current_environment();
  Options options;
  std::optional<Error> bad_flags;
  try {
    options = parse_options(arguments);
  } catch (const Error& error) {
    bad_flags = error;
    options = parse_rendezvous_flags(arguments);
  }
  if (options.command != Command::train && options.command != Command::launch) {
    const sigset_t signals = stop_signals();  // with nothing to save, they may just end it
    sigprocmask(SIG_UNBLOCK, &signals, nullptr);
  }

  Launch launch;
  try {
    if (options.command == Command::launch) return launch_ranks(options, environment);
    if (options.command == Command::help) {
      if (is_first_process(environment)) print_line(stdout, options.help);
      return 0;
    }
    launch = detect_launch(environment, options.launcher, flag_wording());
    const bool needs_no_ranks = options.command == Command::download ||
                                options.command == Command::predict ||
                                options.command == Command::tokenize;
    if (!bad_flags && !(needs_no_ranks && launch.size == 1)) announce(launch);
    return static_cast<int>(run_in_world(launch, options, environment, bad_flags));
  } catch (const std::exception& exception) {
    Error error = bad_flags.value_or(as_error(exception));
    if (options.command == Command::check) error.status = Status::failed;
    leave_alone(launch, error);
  }
}

// Runs before any library opens a file or starts a thread, so all threads block the stop signals.
void before_libraries(int /*argc*/, char** /*argv*/, char** /*environment*/) {
  // The next socket or file would take the place of a closed stream, and get what is printed. One
  // that is open for reading keeps the place, and writing still fails.
  for (const int stream : {0, 1, 2}) {
    if (fcntl(stream, F_GETFD) < 0) open("/dev/null", O_RDONLY);
  }
  sigset_t blocked = stop_signals();
  // UCX, which MPI may bring in, takes SIGHUP for itself as it loads, and the ranks would outlive
  // their terminal. main() gives it back, but can no longer see whether nohup had it ignored.
  if (std::signal(SIGHUP, SIG_IGN) == SIG_IGN) sigaddset(&blocked, SIGHUP);
  sigprocmask(SIG_BLOCK, &blocked, nullptr);
}
[[gnu::used, gnu::section(".preinit_array")]] constexpr auto kFirstOfAll = before_libraries;

}  // namespace
}  // namespace ddp

int main(int argc, char** argv) {
  std::signal(SIGHUP, SIG_DFL);
  // A closed pipe or a file size limit must fail that one write, and not end the run unsaved.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  ddp::unpin_main_thread();
  return ddp::run({argv + 1, argv + argc});
}
