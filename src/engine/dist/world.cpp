#include "engine/dist/world.h"

#include <mpi.h>

#include <algorithm>
#include <climits>
#include <condition_variable>
#include <future>
#include <sstream>

#include "engine/core/log.h"
#include "engine/core/stopwatch.h"
#include "engine/launch/handshake.h"
#include "engine/launch/host.h"
#include "engine/launch/mpi_library.h"
#include "engine/launch/mpi_settings.h"
#include "engine/launch/stop.h"

namespace ddp {
namespace {

// MPI counts in ints, so a long array goes in pieces.
constexpr size_t kLargestMessage = INT_MAX / 8;

void check_mpi(int code) {
  if (code == MPI_SUCCESS) return;
  std::string text(MPI_MAX_ERROR_STRING, '\0');
  int length = 0;
  MPI_Error_string(code, text.data(), &length);
  throw failure("MPI failed; `ddp_mnist check` tests the network. It says: {}", text.c_str());
}

// Calls the non-blocking start(arguments..., communicator, request), and waits for its end.
// MPI_Wait would spin without yielding, which starves the very rank it waits for when ranks
// outnumber cores.
template <class Start, class... Arguments>
void complete(World& world, const char* what, Start start, Arguments... arguments) {
  MPI_Request request = MPI_REQUEST_NULL;
  check_mpi(start(arguments..., MPI_COMM_WORLD, &request));
  const auto done = [&request] {
    int flag = 0;
    check_mpi(MPI_Test(&request, &flag, MPI_STATUS_IGNORE));
    return flag != 0;
  };
  world.wait_until(done, what);
}

void mpi_all_reduce(World& world, void* values, size_t count, MPI_Datatype type, MPI_Op op) {
  if (world.size() == 1) return;
  complete(world, "an all-reduce", MPI_Iallreduce, MPI_IN_PLACE, values, count, type, op);
}

// Returns whether it slept the whole time.
bool sleep_unless(const std::stop_token& stop, double seconds) {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any().wait_for(lock, stop, Seconds(seconds), [] { return false; });
  return !stop.stop_requested();
}

}  // namespace

World::World(const Launch& launch, RendezvousOptions options, Watchdog::Leave leave)
    : options_(std::move(options)), leave_(std::move(leave)), rank_(launch.rank) {
  if (launch.kind == Launch::alone) {
    if (leave_) watch_for_signal();
    return;
  }
  const bool own_pmi = launch.kind == Launch::rendezvous && !mpi_library().starts_with("Open MPI");
  reserve_connections(own_pmi ? launch.size : 0);  // on all ranks, so none waits for the server
  if (own_pmi) {
    rendezvous_for_mpi(launch);
  } else if (launch.kind == Launch::rendezvous && !launch.offers_pmix) {
    throw bad_input(
        "this build uses Open MPI, which only mpirun and `srun --mpi=pmix` can start, and the "
        "launcher is {}. Use one of those, or build against MPICH.",
        launch.launcher);
  } else {
    const std::string& other = launch.other_host;
    prepare_transports(other.empty() ? "" : address_towards(other), launch);
    watchdog_.emplace(Watchdog::lone_rendezvous(rank_), rank_, options_.timeout, leave_);
  }
  guarded("starting MPI", [] {
    int provided = 0;
    MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &provided);
  });
  MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
  MPI_Comm_size(MPI_COMM_WORLD, &size_);
  require_launchers_size(launch);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank_);
  if (!own_pmi && size_ > 1) rendezvous_through_mpi();
}

// An MPI that does not know the launcher makes each process a world of one, without a word.
void World::require_launchers_size(const Launch& launch) {
  constexpr const char* kFix =
      "Use the mpiexec of the MPI that this was built with; or set RANK, WORLD_SIZE and "
      "MASTER_ADDR, and add --launcher env. docs/troubleshooting.md has the other causes.";
  if (launch.size == 0 && launch.rank == 0 && size_ == 1 && launch.launcher != "mpi") {
    note("warning: MPI sees 1 rank, and {} does not tell how many it started. If more: {}",
         launch.launcher, kFix);
  }
  if (launch.size == 0 ? launch.rank < size_ : launch.size == size_) return;
  finish(Status::bad_input);
  throw bad_input("the launcher started {}{} ranks, but MPI sees {}. {}",
                  launch.size == 0 ? "at least " : "", std::max(launch.size, launch.rank + 1),
                  size_, kFix);
}

void World::prepare_transports(const std::string& address, const Launch& launch) const {
  const std::string interfaces = prepare_mpi(address, std::max(launch.size, launch.rank + 1));
  if (is_root() && !interfaces.empty()) note("MPI between nodes uses {}", interfaces);
}

void World::start_heartbeats(Rendezvous rendezvous) {
  watchdog_.reset();  // first, or the sentinel would keep its sockets open
  sentinel_.emplace(rendezvous);
  watchdog_.emplace(std::move(rendezvous), rank_, options_.timeout, leave_);
}

void World::watch_for_signal() {
  signal_watch_ = std::jthread([this](const std::stop_token& deferred) {
    for (EarlySignal signal; !signal.is_due();) {
      if (!sleep_unless(deferred, 0.1)) return;
    }
    note("{}", stopped_early().what());
    leave_(Status::stopped);
  });
}

void World::defer_signals() {
  signal_watch_ = {};
  if (watchdog_) watchdog_->defer_signals();
}

// Does for MPICH what mpiexec would: gives it a socket to a PMI server, a rank and a size.
void World::rendezvous_for_mpi(const Launch& launch) {
  Rendezvous rendezvous = run_rendezvous(launch, options_);
  prepare_transports(rendezvous.address.empty() ? "127.0.0.1" : rendezvous.address, launch);
  start_heartbeats(std::move(rendezvous));
  setenv("PMI_FD", std::to_string(watchdog_->take_pmi_socket()).c_str(), 1);
  setenv("PMI_RANK", std::to_string(launch.rank).c_str(), 1);
  setenv("PMI_SIZE", std::to_string(launch.size).c_str(), 1);
  setenv("MPIR_CVAR_PMI_VERSION", "1", 1);  // even where srun offers PMIx
  // These would send Intel MPI to SLURM's library, and past the socket's protocol.
  for (const char* name : {"I_MPI_PMI_LIBRARY", "I_MPI_PMI"}) unsetenv(name);
}

// Where the launcher has joined the ranks, their watchdogs still need a rendezvous. Rank 0 tells
// the others a fresh token, its port, its name and its addresses.
void World::rendezvous_through_mpi() {
  Descriptor listener = is_root() ? listen_on(options_.port) : Descriptor();
  if (is_root() && !listener) listener = listen_on(0);
  std::string invitation = fmt::format("{} {} {} {}", random_word(), port_of(listener), host_name(),
                                       fmt::join(own_addresses(), " "));
  broadcast(invitation);
  RendezvousOptions options{.timeout = kGrace + 20 * kTurn * size_};
  Launch launch;
  launch.rank = rank_;
  launch.size = size_;
  std::istringstream words(invitation);
  words >> options.token >> options.port >> launch.rendezvous_host;
  std::vector<std::string> addresses{std::istream_iterator<std::string>(words), {}};
  if (launch.rendezvous_host == host_name()) addresses.insert(addresses.begin(), "127.0.0.1");

  std::optional<Rendezvous> rendezvous;
  try {
    rendezvous = is_root() ? host_rendezvous(std::move(listener), launch, options)
                           : join_rendezvous(addresses, launch, options);
  } catch (const Error& error) {
    // MPI may have a network of its own, and the job can do with that.
    if (is_root()) note("warning: no heartbeats, so a lost rank will go unnamed. {}", error.what());
  }
  if (max(rendezvous ? 0 : 1) == 0) start_heartbeats(std::move(*rendezvous));
}

void World::at_finish(const char* library, std::function<void()> shut_down) {
  if (shut_down_) shut_library_down(Status::failed);  // `check` has tried the job before
  library_ = library;
  shut_down_ = std::move(shut_down);
}

// Between two barriers, so that all ranks' timers start together, and all fire if one rank hangs.
void World::shut_library_down(Status status) {
  const double patience = std::min(options_.timeout / 2, 15.0);
  max(0);
  watchdog_->switch_on(false);  // a rank whose timer fires first is not lost
  const std::jthread timer([&](const std::stop_token& done) {
    if (!sleep_unless(done, patience)) return;
    if (is_root()) note("warning: {} did not shut down within {:g} s", library_, patience);
    std::this_thread::sleep_for(Seconds(0.1));  // for that line, before a launcher ends rank 0
    leave_(status);
  });
  try {
    std::exchange(shut_down_, nullptr)();
  } catch (const Error& error) {
    note("warning: on rank {}: {}", rank_, error.what());
  }
  max(0);
  watchdog_->switch_on(true);
}

void World::finish(Status status) {
  if (!watchdog_) return;
  if (shut_down_) shut_library_down(status);
  guarded("ending MPI", [this] {
    max(0);  // a barrier, after which no long message is on its way
    end_mpi(options_.timeout);
  });
  watchdog_->finish();
  sentinel_.reset();
}

void World::fail(const Error& error) {
  if (watchdog_) watchdog_->fail(wording().apply(error));
}

void World::all_reduce(std::span<float> values) {
  for (size_t i = 0; i < values.size(); i += kLargestMessage) {
    const size_t count = std::min(kLargestMessage, values.size() - i);
    mpi_all_reduce(*this, &values[i], count, MPI_FLOAT, MPI_SUM);
  }
}

void World::all_reduce(std::span<double> values) {
  mpi_all_reduce(*this, values.data(), values.size(), MPI_DOUBLE, MPI_SUM);
}

double World::max(double value) {
  mpi_all_reduce(*this, &value, 1, MPI_DOUBLE, MPI_MAX);
  return value;
}

void World::broadcast_from(int source, std::string& bytes) {
  if (size_ == 1) return;
  bytes.resize(static_cast<size_t>(max(rank_ == source ? static_cast<double>(bytes.size()) : 0)));
  for (size_t i = 0; i < bytes.size(); i += kLargestMessage) {
    const size_t count = std::min(kLargestMessage, bytes.size() - i);
    complete(*this, "a broadcast", MPI_Ibcast, &bytes[i], count, MPI_BYTE, source);
  }
}

std::vector<double> World::gather(double value) {
  std::vector<double> all(size_);
  all[rank_] = value;
  all_reduce(all);
  return all;
}

// Each rank starts with its next neighbour, so that not all send to one at once.
void World::exchange(const PeerPieces& sent, const PeerPieces& received) {
  if (size_ == 1) return;
  if (!requests_) requests_ = std::make_shared<std::vector<MPI_Request>>();
  auto& requests = *static_cast<std::vector<MPI_Request>*>(requests_.get());
  requests.clear();
  const auto start = [&](auto call, const PeerPieces& pieces, int peer) {
    if (const auto bytes = static_cast<int>(pieces.size_of(peer)); bytes > 0)
      check_mpi(call(pieces.of(peer), bytes, MPI_BYTE, peer, /*tag=*/1, MPI_COMM_WORLD,
                     &requests.emplace_back()));
  };
  for (int n = 1; n < size_; ++n) start(MPI_Irecv, received, (rank_ + size_ - n) % size_);
  for (int n = 1; n < size_; ++n) start(MPI_Isend, sent, (rank_ + n) % size_);
  const auto done = [&requests] {
    for (int flag = 0; !requests.empty(); requests.pop_back()) {
      check_mpi(MPI_Test(&requests.back(), &flag, MPI_STATUS_IGNORE));
      if (flag == 0) return false;
    }
    return true;
  };
  wait_until(done, "an exchange of gradients or weights");
}

void World::send(std::span<const float> values, int to) {
  complete(*this, "a send", MPI_Isend, values.data(), values.size(), MPI_FLOAT, to, 0);
}

void World::receive(std::span<float> values, int from) {
  complete(*this, "a receive", MPI_Irecv, values.data(), values.size(), MPI_FLOAT, from, 0);
}

std::vector<std::string> World::gather(const std::string& text) {
  if (size_ == 1) return {text};
  // Each text gets a slot as long as the longest, and ends at a zero byte.
  const size_t slot = static_cast<size_t>(max(static_cast<double>(text.size()))) + 1;
  std::vector<char> slots(slot * size_);
  text.copy(&slots[slot * rank_], text.size());
  complete(*this, "a gather", MPI_Iallgather, MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, slots.data(),
           slot, MPI_BYTE);
  std::vector<std::string> texts;
  for (size_t i = 0; i < slots.size(); i += slot) texts.emplace_back(&slots[i]);
  return texts;
}

void World::together(const std::function<void()>& work) {
  Error own(Status::done, "");
  try {
    work();
  } catch (const std::exception& exception) {
    own = wording().apply(as_error(exception));
  }
  const auto status = static_cast<Status>(max(static_cast<int>(own.status)));
  if (status == Status::done) return;
  const std::vector<std::string> messages = gather(own.what());
  const auto first = std::ranges::find_if_not(messages, &std::string::empty) - messages.begin();
  const bool is_same_on_all = std::ranges::count(messages, messages[first]) == size_;
  Error shared(status, is_same_on_all ? messages[first]
                                      : fmt::format("on rank {}: {}", first, messages[first]));
  shared.advice = gather(own.advice)[first];
  throw SharedError(shared);
}

void World::on_root(const std::function<void()>& work) {
  together([&] {
    if (is_root()) work();
  });
}

void World::together_patiently(const std::function<void()>& work) {
  if (size_ == 1) return together(work);
  std::future<void> result = std::async(std::launch::async, work);
  const auto busy = [&] { return result.wait_for(Seconds(0.005)) != std::future_status::ready; };
  while (max(busy() ? 1 : 0) != 0) std::this_thread::sleep_for(Seconds(0.005));
  together([&] { result.get(); });
}

void World::wait_until(const std::function<bool()>& done, const char* what) {
  constexpr double kSpinSeconds = 2e-6;
  const Watchdog::Wait wait(*watchdog_, what);
  const Stopwatch stopwatch;
  for (double next_probe = 0.1; watchdog_->is_leaving() || !done();) {
    const double waited = stopwatch.seconds();
    if (naps_.load(std::memory_order_relaxed) && waited > 10 * kSpinSeconds) {
      // Each waking takes the core from backward, so a slow link is looked at less often.
      std::this_thread::sleep_for(Seconds(std::clamp(waited / 16, 1e-4, 4e-4)));
    } else if (waited > kSpinSeconds) {
      std::this_thread::yield();
    }
    if (waited < next_probe || watchdog_->is_leaving()) continue;
    next_probe += 0.1;
    // The rank that is waited for may itself be in an MPI call that needs this one to enter MPI.
    int pending = 0;
    MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, &pending, MPI_STATUS_IGNORE);
  }
}

void World::guarded(const char* what, const std::function<void()>& blocking_call) {
  const Watchdog::Wait wait(*watchdog_, what);
  blocking_call();
}

}  // namespace ddp
