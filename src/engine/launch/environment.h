// A process's variables as a value, so that what is decided from them can be tested from a table.
#pragma once

#include <climits>
#include <cstdint>
#include <map>
#include <optional>
#include <string>

namespace ddp {

using Environment = std::map<std::string, std::string>;

// The largest job that a variable may ask for.
constexpr int kMostRanks = 1 << 20;

// PMI_FD reads "closed" here unless a launcher is still at the other end of it. The variable is
// inherited by programs that the socket is not, such as those that Python or srun start.
// Likewise SLURM_STEP_ID reads "stale" where a job has it from the step that submitted the job.
Environment current_environment();

// Empty if it is not set.
std::string text_of(const Environment& environment, const std::string& name);

// As "NAME=value".
std::string assignment(const Environment& environment, const std::string& name);

bool is_set(const Environment& environment, const std::string& name);

// Empty if it is not set, or no number.
std::optional<int64_t> integer_of(const Environment& environment, const std::string& name);

// Throws unless it is a number in that range.
int number_of(const Environment& environment, const std::string& name, int lowest,
              int highest = INT_MAX);

}  // namespace ddp
