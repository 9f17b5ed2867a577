#include "dist/world.h"

#include <algorithm>
#include <climits>
#include <cstring>
#include <future>

#include "dist/mpi_library.h"
#include "util/log.h"
#include "util/stopwatch.h"

namespace ddp {
namespace {

// MPI counts in ints, so a long array goes in pieces.
constexpr size_t kLargestMessage = INT_MAX / 8;

}  // namespace

World::World(const Launch& launch, MeetingOptions options, GiveUp give_up)
    : options_(options), give_up_(std::move(give_up)), rank_(launch.rank) {
  if (launch.kind == Launch::alone) return;
  if (launch.kind == Launch::srun && !mpi_library().starts_with("Open MPI")) {
    meet(launch);
  } else if (launch.kind == Launch::srun && !launch.offers_pmix) {
    throw bad_input(
        "this build uses Open MPI, which a plain srun cannot start. Use `srun --mpi=pmix` or "
        "mpirun, or build against MPICH.");
  }
  guarded("starting MPI", [] {
    int provided = 0;
    MPI_Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &provided);
  });
  uses_mpi_ = true;
  MPI_Comm_size(MPI_COMM_WORLD, &size_);
  if (launch.size != 0 && size_ != launch.size) {
    finish();
    throw bad_input(
        "the launcher started {} ranks, but MPI sees {}. Use the mpiexec of the MPI that this was "
        "built with; docs/launching.md has the other causes.",
        launch.size, size_);
  }
  MPI_Comm_rank(MPI_COMM_WORLD, &rank_);
}

// Does for MPICH what mpiexec would: gives it a socket to a PMI server, a rank and a size.
void World::meet(const Launch& launch) {
  int socket = -1;
  if (launch.serves) {
    server_.emplace(host_meeting(launch, options_), launch.rank, launch.job, [this](int rank) {
      give_up_(fmt::format(
          "lost rank {}: it ended before the job did. Its log or SLURM's says why.", rank));
    });
    socket = server_->take_own_socket().release();
  } else {
    socket = server_socket_ = join_meeting(launch, options_).release();
  }
  setenv("PMI_FD", std::to_string(socket).c_str(), 1);
  setenv("PMI_RANK", std::to_string(launch.rank).c_str(), 1);
  setenv("PMI_SIZE", std::to_string(launch.size).c_str(), 1);
  setenv("MPIR_CVAR_PMI_VERSION", "1", 1);  // even where srun offers PMIx
}

void World::finish() {
  if (!uses_mpi_) return;
  guarded("ending MPI", [this] {
    for (MPI_Win& window : windows_) MPI_Win_free(&window);
    max(0);  // a barrier, after which no long message is on its way
    end_mpi(options_.timeout);
    if (server_) server_->finish();
  });
}

void World::all_reduce(void* values, size_t count, MPI_Datatype type, MPI_Op op) {
  if (size_ == 1) return;
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Iallreduce(MPI_IN_PLACE, values, static_cast<int>(count), type, op, MPI_COMM_WORLD, &request);
  wait(request, "an all-reduce");
}

void World::sum(std::span<float> values) {
  for (size_t i = 0; i < values.size(); i += kLargestMessage) {
    all_reduce(&values[i], std::min(kLargestMessage, values.size() - i), MPI_FLOAT, MPI_SUM);
  }
}

void World::sum(std::span<double> values) {
  all_reduce(values.data(), values.size(), MPI_DOUBLE, MPI_SUM);
}

double World::max(double value) {
  all_reduce(&value, 1, MPI_DOUBLE, MPI_MAX);
  return value;
}

void World::broadcast(std::string& bytes) {
  if (size_ == 1) return;
  bytes.resize(static_cast<size_t>(max(is_root() ? static_cast<double>(bytes.size()) : 0)));
  for (size_t i = 0; i < bytes.size(); i += kLargestMessage) {
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Ibcast(&bytes[i], static_cast<int>(std::min(kLargestMessage, bytes.size() - i)), MPI_BYTE,
               0, MPI_COMM_WORLD, &request);
    wait(request, "a broadcast");
  }
}

std::vector<std::string> World::gather(const std::string& text) {
  if (size_ == 1) return {text};
  // Each text gets a slot as long as the longest, and ends at a zero byte.
  const size_t slot = static_cast<size_t>(max(static_cast<double>(text.size()))) + 1;
  std::vector<char> slots(slot * size_);
  text.copy(&slots[slot * rank_], text.size());
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Iallgather(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, slots.data(), static_cast<int>(slot), MPI_BYTE,
                 MPI_COMM_WORLD, &request);
  wait(request, "a gather");
  std::vector<std::string> texts;
  for (size_t i = 0; i < slots.size(); i += slot) texts.emplace_back(&slots[i]);
  return texts;
}

void World::together(const std::function<void()>& work) {
  Error own(Status::done, "");
  try {
    work();
  } catch (const std::exception& exception) {
    own = as_error(exception);
  }
  const auto status = static_cast<Status>(max(static_cast<int>(own.status)));
  if (status == Status::done) return;
  const std::vector<std::string> messages = gather(own.what());
  const auto first = std::ranges::find_if_not(messages, &std::string::empty);
  throw SharedError(
      {status, first == messages.begin()
                   ? *first
                   : fmt::format("on rank {}: {}", first - messages.begin(), *first)});
}

void World::together_patiently(const std::function<void()>& work) {
  std::future<void> result = std::async(std::launch::async, work);
  const auto busy = [&] { return result.wait_for(Seconds(0.02)) != std::future_status::ready; };
  while (max(busy() ? 1 : 0) != 0) std::this_thread::sleep_for(Seconds(0.02));
  together([&] { result.get(); });
}

std::vector<std::byte*> World::share_memory(size_t bytes_per_rank) {
  std::vector<std::byte*> blocks;
  if (size_ == 1) return blocks;
  guarded("sharing memory", [&] {
    MPI_Comm node = MPI_COMM_NULL;
    int ranks_on_node = 0;
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node);
    MPI_Comm_size(node, &ranks_on_node);
    if (ranks_on_node == size_) {
      std::byte* block = nullptr;
      MPI_Win& window = windows_.emplace_back();
      MPI_Win_allocate_shared(static_cast<MPI_Aint>(bytes_per_rank), 1, MPI_INFO_NULL, node, &block,
                              &window);
      std::memset(block, 0, bytes_per_rank);
      for (int rank = 0; rank < size_; ++rank) {
        MPI_Aint bytes = 0;
        int unit = 0;
        MPI_Win_shared_query(window, rank, &bytes, &unit, &block);
        blocks.push_back(block);
      }
      MPI_Barrier(node);
    }
    MPI_Comm_free(&node);
  });
  return blocks;
}

// MPI_Wait would spin without yielding, which starves the very rank it waits for when ranks
// outnumber cores.
void World::wait(MPI_Request& request, const char* what) {
  const auto done = [&request] {
    int flag = 0;
    MPI_Test(&request, &flag, MPI_STATUS_IGNORE);
    return flag != 0;
  };
  wait_until(done, what);
}

void World::wait_until(const std::function<bool()>& done, const char* what) {
  constexpr double kSpinSeconds = 2e-6;
  const Stopwatch stopwatch;
  double next_check = 0.1;
  bool told = false;
  while (!done()) {
    const double waited = stopwatch.seconds();
    if (waited > kSpinSeconds) std::this_thread::yield();
    if (waited < next_check) continue;
    next_check += 0.1;
    // The rank that is waited for may itself be in an MPI call that needs this one to enter MPI.
    int pending = 0;
    MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, &pending, MPI_STATUS_IGNORE);
    if (waited > options_.timeout && !done()) give_up_(timed_out(what));
    if (waited > kQuietWait && !std::exchange(told, true)) {
      note("rank {} is waiting for the other ranks in {}", rank_, what);
    }
    // The server says nothing unasked, so its socket is readable only once it has gone.
    if (!wait_readable({server_socket_}, 0).empty()) {
      give_up_("lost the rank that served the meeting. Its log or SLURM's says why.");
    }
  }
}

void World::guarded(const char* what, const std::function<void()>& blocking_call) {
  std::future<void> timer;
  std::promise<void> returned;  // destroyed first, which also ends the timer
  timer = std::async(std::launch::async, [&, signal = returned.get_future()] {
    if (signal.wait_for(Seconds(options_.timeout)) == std::future_status::timeout) {
      give_up_(timed_out(what));
    }
  });
  blocking_call();
}

std::string World::timed_out(const char* what) const {
  return fmt::format(
      "gave up on the other ranks after {} s in {}. One has died, frozen or lost its network; if "
      "it is only slow, raise --timeout.",
      options_.timeout, what);
}

}  // namespace ddp
