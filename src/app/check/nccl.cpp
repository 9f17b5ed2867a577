#include <sys/mman.h>

#include <fstream>

#include "app/check/probes.h"
#include "engine/core/text.h"

namespace ddp {
namespace {

std::string path_of(const Descriptor& file) { return fmt::format("/proc/self/fd/{}", file.get()); }

}  // namespace

Environment nccl_settings(const Environment& environment) {
  Environment settings = environment;
  std::string own_file = text_of(environment, "NCCL_CONF_FILE");
  if (own_file.empty()) own_file = text_of(environment, "HOME") + "/.nccl.conf";
  for (const std::string& path : {own_file, std::string("/etc/nccl.conf")}) {
    std::ifstream file(path);
    for (std::string line; std::getline(file, line);) {
      const size_t equals = line.find('=');
      if (equals != std::string::npos)
        settings.emplace(line.substr(0, equals), line.substr(equals + 1));
    }
  }
  std::erase_if(settings, [](const auto& setting) { return !setting.first.starts_with("NCCL_"); });
  return settings;
}

Descriptor catch_nccl_log(const Environment& settings) {
  Descriptor log(settings.contains("NCCL_DEBUG") ? -1 : memfd_create("nccl.log", MFD_CLOEXEC));
  if (!log) return log;
  setenv("NCCL_DEBUG", "INFO", 1);
  setenv("NCCL_DEBUG_FILE", path_of(log).c_str(), 1);
  return log;
}

// The lines read like "NCCL INFO Channel 03/0 : 15[7] -> 6[6] [send] via NET/IB/3/GDRDMA".
std::set<std::string> nccl_transports(const Descriptor& log) {
  std::set<std::string> transports;
  std::ifstream lines(path_of(log));
  for (std::string line; std::getline(lines, line);) {
    const std::string word = word_after(line, "] via ");
    if (!word.empty()) transports.insert(word);
  }
  return transports;
}

}  // namespace ddp
