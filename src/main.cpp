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

Status run_in_world(const Launch& launch, const Options& options) {
  World world(launch, options.meeting, [&](const std::string& why) {
    leave_alone(launch, {Status::failed, why});
  });
  Status status = Status::done;
  try {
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
  Launch launch;
  try {
    launch = detect_launch(current_environment());
    const Options options = parse_options(arguments);
    if (options.command == Command::help) {
      if (launch.rank == 0) print_line(stdout, options.help);
      return Status::done;
    }
    if (!launch.warning.empty() && options.command != Command::download) {
      note("warning: {}", launch.warning);
    }
    return run_in_world(launch, options);
  } catch (const std::exception& exception) {
    // Bad flags are bad on every rank, and one message is enough.
    const Error error = as_error(exception);
    if (error.status != Status::bad_input) leave_alone(launch, error);
    if (launch.rank == 0) note("error: {}", error.what());
    return error.status;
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
