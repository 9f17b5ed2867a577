// The world's calls to MPI, and its waits. world_lifetime.cpp has how the ranks join and leave it.
#include "engine/dist/world.h"

#include <mpi.h>
#include <sys/resource.h>

#include <algorithm>
#include <climits>
#include <future>

#include "engine/core/stopwatch.h"

namespace ddp {
namespace {

// MPI counts in ints, so a long array goes in pieces.
constexpr size_t kLargestMessage = INT_MAX / 8;

void check_mpi(int code) {
  if (code == MPI_SUCCESS) return;
  std::string text(MPI_MAX_ERROR_STRING, '\0');
  int length = 0;
  MPI_Error_string(code, text.data(), &length);
  throw failure("").with(advice::kMpiFailed, text.c_str());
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

// Yields, and returns whether the scheduler ran another thread.
bool yield_to_another_thread() {
  const auto switches = [] {
    rusage usage{};
    getrusage(RUSAGE_THREAD, &usage);
    return usage.ru_nivcsw;
  };
  const auto before = switches();
  std::this_thread::yield();
  return switches() != before;
}

// Each wake-up takes the core from its other work, so a long wait polls less often.
void sleep_between_polls(double waited) {
  std::this_thread::sleep_for(Seconds(std::clamp(waited / 16, 1e-4, 4e-4)));
}

}  // namespace

void World::start_mpi() {
  const Watchdog::Wait wait(*watchdog_, "starting MPI");
  int provided = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &provided);
  MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
  MPI_Comm_size(MPI_COMM_WORLD, &size_);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank_);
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
  broadcast_in_place(source, bytes);
}

void World::broadcast_in_place(int source, std::span<char> bytes) {
  for (size_t i = 0; size_ > 1 && i < bytes.size(); i += kLargestMessage) {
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
  thread_local std::vector<MPI_Request> requests;  // kept, so that a step does not allocate
  requests.clear();
  const auto start = [&](auto call, const PeerPieces& pieces, int peer) {
    const auto bytes = static_cast<int>(pieces.size_of(peer));
    if (bytes == 0) return;
    MPI_Request& request = requests.emplace_back();
    check_mpi(call(pieces.of(peer), bytes, MPI_BYTE, peer, /*tag=*/1, MPI_COMM_WORLD, &request));
  };
  for (int n = 1; n < size_; ++n) start(MPI_Irecv, received, (rank_ + size_ - n) % size_);
  for (int n = 1; n < size_; ++n) start(MPI_Isend, sent, (rank_ + n) % size_);
  const auto done = [] {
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

// A wait spins, then yields, and sleeps only where the core has other work: the scheduler gives a
// thread that yields its full share, which the awaited rank may need.
void World::wait_until(const std::function<bool()>& done, const char* what) {
  constexpr double kSpinSeconds = 2e-6;
  constexpr double kYieldSeconds = 5e-3;
  const Watchdog::Wait wait(*watchdog_, what);
  const Stopwatch stopwatch;
  for (double next_probe = 0.1; watchdog_->is_leaving() || !done();) {
    const double waited = stopwatch.seconds();
    if (naps_.load(std::memory_order_relaxed) && waited > 10 * kSpinSeconds) {
      sleep_between_polls(waited);
    } else if (waited > kYieldSeconds) {
      if (yield_to_another_thread()) sleep_between_polls(waited);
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
