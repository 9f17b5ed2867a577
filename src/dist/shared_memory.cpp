#include "dist/shared_memory.h"

#include <fcntl.h>
#include <sys/mman.h>

#include <sstream>

#include "dist/greeting.h"
#include "dist/host.h"
#include "dist/world.h"
#include "util/files.h"

namespace ddp {

// Rank 0 makes a file in memory, and the others open it through /proc. It is in no folder, so
// nothing is left when they die, and a container's small /dev/shm does not limit it.
std::shared_ptr<void> share_memory(World& world, size_t bytes) {
  if (world.size() == 1) return nullptr;
  std::string name = random_word();
  Descriptor made(world.is_root() ? memfd_create(name.c_str(), MFD_CLOEXEC) : -1);
  if (made && ftruncate(made.get(), static_cast<off_t>(bytes)) != 0) made = {};
  std::string offer = fmt::format("{} /proc/{}/fd/{} {}", name, getpid(), made.get(), host_name());
  world.broadcast(offer);
  std::string path;
  std::string host;
  std::istringstream(offer) >> name >> path >> host;

  // In another container, that path may lead to anything.
  std::error_code elsewhere;
  const bool found = host == host_name() &&
                     fs::read_symlink(path, elsewhere).string().starts_with("/memfd:" + name);
  const Descriptor file(found ? open(path.c_str(), O_RDWR | O_CLOEXEC) : -1);
  std::shared_ptr<void> memory;
  void* mapped = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  if (mapped != MAP_FAILED) memory.reset(mapped, [bytes](void* start) { munmap(start, bytes); });
  return world.max(memory ? 0 : 1) == 0 ? memory : nullptr;
}

}  // namespace ddp
