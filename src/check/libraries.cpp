#include "check/libraries.h"

#include <sys/mman.h>

#include <fstream>
#include <sstream>

#include "util/error.h"

namespace ddp {
namespace {

std::string word_after(const std::string& text, const std::string& label) {
  std::string word;
  const size_t at = text.find(label);
  if (at != std::string::npos) std::istringstream(text.substr(at + label.size())) >> word;
  return word;
}

std::string path_of(const Descriptor& file) { return fmt::format("/proc/self/fd/{}", file.get()); }

}  // namespace

std::string mpi_version(const std::string& library) {
  if (library.starts_with("MPICH Version:")) return "MPICH " + word_after(library, ":");
  return library.substr(0, library.find_first_of(",\n"));
}

std::string mpi_device(const std::string& library) { return word_after(library, "Device:"); }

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

NcclLog::NcclLog(const Environment& settings) {
  if (settings.contains("NCCL_DEBUG")) return;
  file_ = Descriptor(memfd_create("nccl.log", MFD_CLOEXEC));
  if (!file_) return;
  setenv("NCCL_DEBUG", "INFO", 1);
  setenv("NCCL_DEBUG_FILE", path_of(file_).c_str(), 1);
}

// The lines read like "NCCL INFO Channel 03/0 : 15[7] -> 6[6] [send] via NET/IB/3/GDRDMA".
std::set<std::string> NcclLog::transports() const {
  std::set<std::string> transports;
  std::ifstream log(path_of(file_));
  for (std::string line; std::getline(log, line);) {
    const std::string word = word_after(line, "] via ");
    if (!word.empty()) transports.insert(word);
  }
  return transports;
}

}  // namespace ddp
