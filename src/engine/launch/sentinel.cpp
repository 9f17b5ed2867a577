#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <csignal>

#include "engine/launch/watchdog.h"

namespace ddp {
namespace {

// The rank has threads, so its child may make only system calls.
[[noreturn]] void keep_watch(pid_t rank, std::vector<pollfd>& connections) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  prctl(PR_SET_NAME, "ddp_sentinel");
  setpgid(0, 0);  // what stops the rank's group must not stop this
  while (getppid() == rank && poll(connections.data(), connections.size(), -1) < 0 &&
         errno == EINTR)
    continue;
  // In short naps, so that the time for which both are suspended does not count.
  for (int nap = 0; nap < 10 * kGrace && getppid() == rank; ++nap) poll(nullptr, 0, 100);
  if (getppid() == rank) kill(rank, SIGKILL);
  _exit(0);
}

}  // namespace

Sentinel::Sentinel(const Rendezvous& rendezvous) {
  std::vector<pollfd> connections{{rendezvous.to_server.socket.descriptor(), POLLRDHUP, 0}};
  for (const Link& link : rendezvous.ranks) {
    connections.push_back({link.socket.descriptor(), POLLRDHUP, 0});
  }
  const pid_t rank = getpid();
  child_ = fork();
  if (child_ == 0) keep_watch(rank, connections);
}

Sentinel::~Sentinel() {
  if (child_ < 0) return;  // at the limit of processes, the job does without
  kill(child_, SIGKILL);
  waitpid(child_, nullptr, 0);
}

}  // namespace ddp
