#include <csignal>
#include <cstdlib>

#include "cli/commands.h"
#include "util/log.h"

namespace ddp {
namespace {

// The other ranks are gone or will never answer, so nothing may run on the way out, not even MPI's
// exit handlers.
[[noreturn]] void leave_alone(const Launch& launch, const Error& error) {
  note("error{}: {}", launch.size == 1 ? "" : fmt::format(" on rank {}", launch.rank),
       error.what());
  std::_Exit(static_cast<int>(error.status));
}

// Even bad flags are reported from within the world. A rank that left by itself could get rank 0
// killed by the launcher before it has said why.
Status run_in_world(const Launch& launch, const Options& options,
                    const std::optional<Error>& bad_flags) {
  World world(launch, options.meeting, [&](const std::string& why) {
    leave_alone(launch, bad_flags.value_or(Error(Status::failed, why)));
  });
  Status status = Status::done;
  try {
    world.together([&] {
      if (bad_flags) throw Error(*bad_flags);
    });
    run_command(world, options);
  } catch (const SharedError& error) {
    if (world.is_root()) note("error: {}", error.what());
    status = error.status;
  } catch (const std::exception& exception) {
    leave_alone(launch, as_error(exception));
  }
  world.finish();
  return status;
}

Status run(const std::vector<std::string>& arguments) {
  Options options;
  std::optional<Error> bad_flags;
  try {
    options = parse_options(arguments);
  } catch (const Error& error) {
    bad_flags = error;
    options.meeting.timeout = kQuietWait;
  }

  Launch launch;
  try {
    launch = detect_launch(current_environment());
    if (options.command == Command::help) {
      if (launch.rank == 0) print_line(stdout, options.help);
      return Status::done;
    }
    const bool lone_download = launch.size == 1 && options.command == Command::download;
    if (!launch.warning.empty() && !lone_download) note("warning: {}", launch.warning);
    return run_in_world(launch, options, bad_flags);
  } catch (const std::exception& exception) {
    leave_alone(launch, bad_flags.value_or(as_error(exception)));
  }
}

}  // namespace
}  // namespace ddp

int main(int argc, char** argv) {
  // A closed pipe or a file size limit must fail that one write, and not end the run unsaved.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  return static_cast<int>(ddp::run({argv + 1, argv + argc}));
}
