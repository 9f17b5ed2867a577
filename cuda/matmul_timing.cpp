#include "cuda/matmul_timing.h"

#include <algorithm>

namespace ddp::cuda {

MatmulAlgorithm fastest_of(const std::vector<MatmulAlgorithm>& algorithms, const Matmul& product,
                           const Stream& stream, Scratch* scratch, Backend& memory) {
  constexpr int kPasses = 4;
  constexpr int kRuns = 3;
  constexpr double kClearLead = 0.97;  // a smaller one may be noise

  // An order of sums shows in all of a result, so its whole blocks will do.
  const Tensor& c = product.c;
  const size_t bytes = ((c.rows() - 1) * c.stride + c.cols()) * c.element_bytes();
  const Tensor words = blocks_of(c.as<float>(), bytes / sizeof(float));

  // These first runs also load the kernels.
  std::vector<MatmulAlgorithm> alike;
  Sums first;
  for (const MatmulAlgorithm& algorithm : algorithms) {
    algorithm(product);
    stream.zero(&scratch->checksum, sizeof(Sums));
    memory.run(Checksum{words, &scratch->checksum});
    const Sums checksum = memory.read(&scratch->checksum);
    if (alike.empty()) first = checksum;
    if (checksum.first == first.first && checksum.second == first.second)
      alike.push_back(algorithm);
  }
  if (alike.size() == 1) return alike.front();

  // The passes go there and back, since the clock falls as the GPU heats up.
  const int count = static_cast<int>(alike.size());
  const auto whose = [&](int turn) {
    return turn / count % 2 == 0 ? turn % count : count - 1 - turn % count;
  };
  Timeline timeline;
  std::vector<Stamp> stamps{stream.stamp(timeline)};
  for (int turn = 0; turn < kPasses * count; ++turn) {
    for (int run = 0; run < kRuns; ++run) alike[whose(turn)](product);
    stamps.push_back(stream.stamp(timeline));
  }
  memory.read(&scratch->checksum);  // to wait for the stamps

  std::vector<double> seconds(count);
  for (int turn = 0; turn < kPasses * count; ++turn)
    seconds[whose(turn)] += stamps[turn + 1]() - stamps[turn]();
  seconds[0] *= kClearLead;
  return alike[std::min_element(seconds.begin(), seconds.end()) - seconds.begin()];
}

}  // namespace ddp::cuda
