#include "app/job/job_identity.h"

#include <unistd.h>

#include <set>
#include <sstream>

#include "engine/launch/environment.h"
#include "engine/launch/host.h"

namespace ddp {
namespace {

// torchrun's run id is "none" unless the user gives one, who may give the same every time. But
// each agent makes a folder with a random name, for the error files of all its attempts.
std::string own_agent(const Environment& environment) {
  if (!environment.contains("TORCHELASTIC_RUN_ID")) return "";
  const std::string file = text_of(environment, "TORCHELASTIC_ERROR_FILE");
  const std::string agent =
      file.empty() ? std::to_string(getppid()) : file.substr(0, file.rfind("/attempt_"));
  return fmt::format("{:x}", std::hash<std::string>()(host_name() + agent));
}

}  // namespace

JobIdentity::JobIdentity(World& world) {
  const Environment environment = current_environment();
  // The agents of one torchrun job can differ in their counts.
  const auto is_counted = [&](const char* name) {
    return world.max(static_cast<double>(integer_of(environment, name).value_or(0))) > 0;
  };
  requeued = is_counted("SLURM_RESTART_COUNT");
  restarted = is_counted("TORCHELASTIC_RESTART_COUNT");
  job = text_of(environment, "SLURM_JOB_ID");
  if (job.empty()) job = text_of(environment, "TORCHELASTIC_RUN_ID");
  const std::vector<std::string> all = world.gather(own_agent(environment));
  agents = fmt::format("{}", fmt::join(std::set(all.begin(), all.end()), " "));
}

bool JobIdentity::wrote(const Metadata& checkpoint, bool finished) const {
  if (!checkpoint.contains("job")) return is_restart();  // the first releases did not say
  const bool same_id = checkpoint.at("job") == job && job != "none";
  if (requeued && same_id) return true;
  if (agents.empty() || !checkpoint.contains("agents")) return restarted && same_id;
  // One script of the agent's may start run after run.
  if (checkpoint.at("agents") == agents) return restarted || !finished;
  std::istringstream writers(checkpoint.at("agents"));
  for (std::string agent; writers >> agent;) {
    if (agents.find(agent) != std::string::npos) return true;
  }
  return false;
}

}  // namespace ddp
