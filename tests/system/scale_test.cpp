// Thousands of ranks against the real rendezvous, PMI server and heartbeats. A rank is two threads:
// its watchdog, and one that plays MPICH's part in MPI_Init.
#include <gtest/gtest.h>
#include <net/if.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include <fstream>
#include <future>

#include "engine/core/log.h"
#include "engine/core/stopwatch.h"
#include "engine/launch/handshake.h"
#include "engine/launch/watchdog.h"

namespace ddp {
namespace {

constexpr int kRanksPerHost = 8;
constexpr double kPatience = 250;

// As long as UCX's.
std::string address_of(int rank) { return fmt::format("{:0400}", rank); }

// Its requests are in the order of src/util/mpir_pmi.c. From 4.1 on, only the first rank of each
// host publishes its address.
//
// MPICH asks for one address at a time. A rank's own watchdog answers all but the first, and here
// two cores would have to switch threads for every host of the cluster. So with `roots_only`, which
// is for the large worlds, those requests go out together.
void play_mpich(LineSocket& pmi, int rank, int ranks, bool roots_only) {
  const auto ask = [&](const std::string& request) {
    pmi.send("cmd=" + request);
    return pmi.read(kPatience).value_or("no answer");
  };
  const auto expect_values = [&](const std::vector<std::pair<std::string, std::string>>& entries) {
    std::vector<std::string> requests;
    requests.reserve(entries.size());
    for (const auto& [key, value] : entries) requests.push_back("cmd=get kvsname=k key=" + key);
    pmi.send(fmt::format("{}", fmt::join(requests, "\n")));
    for (const auto& [key, value] : entries) {
      const std::string answer = pmi.read(kPatience).value_or("no answer");
      if (answer != "cmd=get_result rc=0 value=" + value) throw failure("{}: {}", key, answer);
    }
  };
  for (const char* request : {"init pmi_version=1", "get_maxes", "get_appnum", "get_my_kvsname"}) {
    ask(request);
  }
  const int hosts = ranks / kRanksPerHost;
  expect_values({{"PMI_process_mapping", fmt::format("(vector,(0,{},{}))", hosts, kRanksPerHost)}});

  const int local_rank = rank % kRanksPerHost;
  const std::string segment = fmt::format("-bcast-1-{}", rank - local_rank);
  if (local_rank == 0) ask("put kvsname=k key=" + segment + " value=name");
  ask("barrier_in");
  if (local_rank != 0) expect_values({{segment, "name"}});

  const int stride = roots_only ? kRanksPerHost : 1;
  const auto key_of = [](int owner) { return fmt::format("-allgather-shm-1-{}", owner); };
  if (rank % stride == 0) ask("put kvsname=k key=" + key_of(rank) + " value=" + address_of(rank));
  ask("barrier_in");
  const int share = ranks / stride / kRanksPerHost;
  std::vector<std::pair<std::string, std::string>> wanted;
  for (int i = 0; i < share; ++i) {
    const int owner = (local_rank * share + i) * stride;
    wanted.emplace_back(key_of(owner), address_of(owner));
    if (!roots_only || i == 0 || i == share - 1) expect_values(std::exchange(wanted, {}));
  }
}

// For this thread and those that it starts: a loopback with a listen backlog of 128.
bool enter_own_network() {
  if (unshare(CLONE_NEWNET) != 0) return false;
  ifreq loopback{{"lo"}, {}};
  loopback.ifr_flags = IFF_UP;
  const Descriptor control(socket(AF_INET, SOCK_DGRAM, 0));
  return ioctl(control.get(), SIOCSIFFLAGS, &loopback) == 0 &&
         !(std::ofstream("/proc/sys/net/core/somaxconn") << 128 << std::flush).fail();
}

class Simulation {
 public:
  Simulation(int ranks, bool roots_only) : ranks_(ranks), roots_only_(roots_only) {}

  void run() {
    proof("", "");  // OpenSSL sets itself up under a lock, which only simulated ranks share
    std::vector<std::jthread> threads;
    threads.reserve(ranks_);
    for (int rank = 0; rank < ranks_; ++rank)
      threads.emplace_back(&Simulation::run_rank, this, rank);
    const Stopwatch stopwatch;
    gun_.set_value();
    all_started_.wait();
    const double seconds = stopwatch.seconds();
    threads.clear();
    print_line(stdout,
               fmt::format("{} ranks started in {:.2f} s, with {} requests to the PMI server",
                           ranks_, seconds, requests_));
    EXPECT_EQ(finished_, ranks_);
    EXPECT_EQ(lost_, 0);
    // Nine a rank, and another where it reads more addresses than one answer brings.
    const int addresses = ranks_ / kRanksPerHost / (roots_only_ ? kRanksPerHost : 1);
    EXPECT_LE(requests_, ranks_ * (10 + addresses / 128));
  }

 private:
  void run_rank(int rank) {
    Launch launch;
    launch.rank = rank;
    launch.size = ranks_;
    launch.job = "simulated";
    launch.rendezvous_host = "127.0.0.1";
    launch.on_rendezvous_host = true;
    launch.may_serve = rank == 0;
    fired_.wait();
    std::optional<Watchdog> watchdog;
    try {
      Rendezvous rendezvous = run_rendezvous(launch, {.timeout = kPatience});
      for (Link& link : rendezvous.ranks) link.hostname = std::to_string(link.rank / kRanksPerHost);
      watchdog.emplace(std::move(rendezvous), rank, kPatience, [this](Status) { ++lost_; });
      LineSocket pmi{Descriptor(watchdog->take_pmi_socket())};
      play_mpich(pmi, rank, ranks_, roots_only_);
    } catch (const Error& error) {
      ADD_FAILURE() << "rank " << rank << ": " << error.what();
      watchdog.reset();
    }
    if (++started_ == ranks_) last_started_.set_value();
    all_started_.wait();
    if (!watchdog) return;
    if (rank == 0) {
      requests_ = watchdog->monitor()->pmi_requests();
      std::this_thread::sleep_for(Seconds(beat_period(ranks_)));  // all send another heartbeat
    }
    watchdog->finish();
    ++finished_;
  }

  int ranks_;
  bool roots_only_;
  std::promise<void> gun_;
  std::shared_future<void> fired_ = gun_.get_future();
  std::promise<void> last_started_;
  std::shared_future<void> all_started_ = last_started_.get_future();
  std::atomic<int> started_ = 0;
  size_t requests_ = 0;
  std::atomic<int> finished_ = 0;
  std::atomic<int> lost_ = 0;
};

// RANKS, a multiple of 64 up to 8,192, overrides their number.
void simulate(int ranks, bool roots_only) {
  ranks = static_cast<int>(integer_of(current_environment(), "RANKS").value_or(ranks));
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  if (files.rlim_max < 4UL * ranks + 3000) GTEST_SKIP() << "`ulimit -Hn` is too low";
  reserve_connections(ranks);
  std::jthread([&] {
    if (!enter_own_network()) GTEST_SKIP() << "a network namespace needs root";
    Simulation(ranks, roots_only).run();
  });
}

TEST(Scale, RanksStartWithFewRequestsAndNoneIsLost) { simulate(4096, /*roots_only=*/true); }

TEST(Scale, AlsoWhereEveryRankPublishesItsAddress) { simulate(512, /*roots_only=*/false); }

}  // namespace
}  // namespace ddp
