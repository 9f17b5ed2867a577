#include "app/commands/commands.h"

#include "app/job/engine_config.h"
#include "app/job/inputs.h"
#include "build_info.h"
#include "engine/core/log.h"
#include "engine/train/listing.h"

namespace ddp {
namespace {

// One line for each thing that decides which collectives a rank calls.
std::string collective_settings(const Request& request) {
  std::string text = fmt::format("version {}\nthe command {}", kVersion, name_of(request.command));
  for (const Setting& setting : all_flags()) {
    if (setting.is(kAllOrNoRanks))
      text += fmt::format("\n{}: {}", setting.flag(), setting.has_value(request));
    if (!setting.is(kAllRanks)) continue;
    text += fmt::format("\n{}{} {}", setting.flag(), setting.is_switch() ? ":" : "",
                        setting.text(request));
  }
  return text;
}

}  // namespace

void print_result(std::string_view text) {
  std::fwrite(text.data(), 1, text.size(), stdout);
  if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0)
    throw failure("cannot print the result: {}. Check where stdout leads.", errno_text());
}

// `download` has nothing left to do, since resolving its job has fetched everything.
void run_job(World& world, const Job& job, TimeLimit time_limit) try {
  if (job.only_lists()) {
    Device device = open_device(world, job);
    const std::string listing = list_step(device);
    return world.on_root([&] { print_result(listing + '\n'); });
  }
  if (job.trains()) train(world, job, time_limit);
  if (job.command == Command::tokenize) tokenize(world, job);
  if (job.command == Command::predict) world.on_root([&] { predict(job); });
  if (job.command == Command::eval) {
    const std::string result = eval(world, job);
    world.on_root([&] { print_result(result + '\n'); });
  }
} catch (const std::exception&) {
  rethrow_with_advice_on_memory(job);
}

void run_command(World& world, const Request& request, TimeLimit time_limit) {
  require_same_on_all_ranks(world, collective_settings(request));
  if (request.command == Command::check) return check_cluster(world, request, time_limit);
  Job job(request);
  resolve(world, job);
  run_job(world, job, time_limit);
}

}  // namespace ddp
