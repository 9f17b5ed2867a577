#include <algorithm>
#include <array>

#include "app/check/probes.h"
#include "engine/core/stopwatch.h"

namespace ddp {
namespace {

constexpr size_t kMostAllReduceFloats = size_t{1} << 24;

// Small whole numbers, so that their sum is exact in any order. The period is a prime, so that a
// block in the wrong place shows.
float pattern(size_t i) { return static_cast<float>(1 + i % 251); }
float weight_of(int rank) { return static_cast<float>(1 + rank % 7); }

void fill_pattern(std::span<float> values, float weight) {
  for (size_t i = 0; i < values.size(); ++i) values[i] = weight * pattern(i);
}

bool has_pattern(std::span<const float> values, float weight) {
  for (size_t i = 0; i < values.size(); ++i) {
    if (values[i] != weight * pattern(i)) return false;
  }
  return true;
}

// Times trips of `count` values there and one float back. The sender returns the fastest trip's
// seconds, and the receiver 0.
double time_trips(World& world, LinkSpeed& link, size_t count, int trips) {
  std::vector<float> values(count);
  std::array<float, 1> ack{};
  double fastest = 1e9;
  for (int trip = 0; trip < trips; ++trip) {
    if (world.rank() == link.from) {
      fill_pattern(values, weight_of(link.from + trip));
      world.receive(ack, link.to);  // it is ready
      const Stopwatch stopwatch;
      world.send(values, link.to);
      world.receive(ack, link.to);
      fastest = std::min(fastest, stopwatch.seconds());
    } else {
      world.send(ack, link.from);
      world.receive(values, link.from);
      world.send(ack, link.from);
      link.verified &= has_pattern(values, weight_of(link.from + trip));
    }
  }
  return world.rank() == link.from ? fastest : 0;
}

}  // namespace

LinkSpeed measure_link(World& world, int from, int to, size_t floats) {
  LinkSpeed link{.from = from, .to = to};
  std::array<double, 3> sums{};  // to which only the link's two ends add
  auto& [round_trip, transfer, errors] = sums;
  if (world.rank() == from || world.rank() == to) {
    round_trip = time_trips(world, link, 1, 20);
    transfer = time_trips(world, link, floats, 3);
    errors = link.verified ? 0 : 1;
  }
  world.all_reduce(sums);
  link.latency_seconds = round_trip / 2;
  link.bandwidth = static_cast<double>(floats * sizeof(float)) / transfer / 1e9;
  link.verified = errors == 0;
  return link;
}

std::vector<LinkSpeed> measure_ring(World& world) {
  std::vector<LinkSpeed> links(world.size());
  for (int from = 0; from < world.size(); ++from)
    links[from] = measure_link(world, from, (from + 1) % world.size());
  return links;
}

std::vector<AllReduceSpeed> measure_all_reduce(World& world, Backend& backend,
                                               Communicator& communicator) {
  constexpr double kSecondsEach = 0.05;
  constexpr double kLongAllReduce = 0.1;
  const int ranks = world.size();
  float all_weights = 0;
  for (int rank = 0; rank < ranks; ++rank) all_weights += weight_of(rank);

  std::vector<AllReduceSpeed> speeds;
  for (size_t count = 1; count <= kMostAllReduceFloats; count *= 16) {
    const size_t bytes = count * sizeof(float);
    std::vector<float> values;
    std::shared_ptr<float> memory;
    world.together([&] {
      values.resize(count);
      memory = backend.make<float>(count);
      fill_pattern(values, weight_of(world.rank()));
      backend.upload(memory.get(), values.data(), bytes);
    });
    const auto time_all_reduce = [&](int repeats) {
      world.barrier();
      const Stopwatch stopwatch;
      communicator.watch([&] {
        for (int i = 0; i < repeats; ++i) communicator.start_all_reduce(memory.get(), count);
        communicator.finish_all_reduces();
      });
      backend.read(memory.get());
      return world.max(stopwatch.seconds()) / repeats;
    };

    // The first all-reduce is the one that is verified, and warms up.
    const double first = time_all_reduce(1);
    backend.download(values.data(), memory.get(), bytes);
    const bool verified = world.max(has_pattern(values, all_weights) ? 0 : 1) == 0;
    const double seconds =
        time_all_reduce(static_cast<int>(std::clamp(kSecondsEach / first, 2.0, 100.0)));

    // In a ring, each byte of the array costs every link 2 (n - 1) / n bytes. Scaled so, the figure
    // can be held against the hardware's, whatever the number of ranks.
    const double on_the_bus = 2.0 * (ranks - 1) / ranks * static_cast<double>(bytes);
    speeds.push_back({.bytes = bytes,
                      .seconds = seconds,
                      .bus_bandwidth = on_the_bus / seconds / 1e9,
                      .verified = verified});
    if (seconds > kLongAllReduce && count > 1024) break;
  }
  return speeds;
}

}  // namespace ddp
