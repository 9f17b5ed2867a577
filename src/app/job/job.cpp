#include "app/job/job.h"

#include "app/settings/toml.h"
#include "app/util/wording.h"

namespace ddp {
namespace {

Error with_advice_on_memory(const Error& error, const Settings& settings) {
  std::string flags = size_flags_of(settings.description);
  if (error.advice == advice::kMoreMemory.plain) {
    flags = settings.command == Command::tokenize   ? "--threads"
            : settings.command == Command::download ? "--image-size"
                                                    : "--batch_size, " + flags;
  } else if (error.advice != advice::kSmallerBatch.plain) {
    return error;
  }
  return {error.status, fmt::format("{} Or lower {}.", flag_wording().apply(error).what(), flags)};
}

}  // namespace

std::string recipe_text(const Job& job, int ranks) {
  Settings recorded = job;
  recorded.init = job.record.init;
  recorded.vocab_file = job.record.vocab_file;
  for (const Setting& setting : all_flags()) {
    const auto size = job.record.teacher_sizes.find(setting.flag());
    if (size != job.record.teacher_sizes.end()) setting.set(recorded, size->second);
  }
  return config_text(recorded, job.record.derived, ranks);
}

void rethrow_with_advice_on_memory(const Settings& settings) try {
  throw;
} catch (const SharedError& error) {
  throw SharedError(with_advice_on_memory(error, settings));
} catch (const std::exception& exception) {
  throw with_advice_on_memory(as_error(exception), settings);
}

}  // namespace ddp
