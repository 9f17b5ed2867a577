// The fixture of the tests that every backend must pass. They touch backend memory only through
// upload() and download().
#pragma once

#include <random>

#include "nn/backend.h"
#include "support/scratch.h"

namespace ddp {

struct BackendCase {
  std::string name;
  std::function<std::unique_ptr<Backend>()> make;
};

// Each test program that uses the fixture defines this.
std::vector<BackendCase> backends_under_test();

// A backend, and a source of inputs that are the same for every backend.
class Bench {
 public:
  explicit Bench(Backend& backend) : backend(backend) {}

  template <class T>
  T* put(const std::vector<T>& values) {
    const auto memory = backend.make<T>(values.size());
    if (!values.empty()) backend.upload(memory.get(), values.data(), values.size() * sizeof(T));
    memory_.push_back(memory);
    return memory.get();
  }

  template <class T>
  std::vector<T> get(const T* from, size_t count) {
    std::vector<T> values(count);
    if (count > 0) backend.download(values.data(), from, count * sizeof(T));
    return values;
  }

  // With its padding, which must stay zero.
  std::vector<float> get(Matrix m) { return get(m.data, m.size()); }

  // Uniform within `bound` of zero.
  float* floats(size_t count, float bound = 1);
  Matrix matrix(int rows, int cols, float bound = 1);
  LinearParams layer(int in, int out, bool relu);
  const int32_t* labels(int rows, int classes);

  // Rank 1's rows of three ranks', from the middle of a shuffled data set up to its very end.
  Batch batch(int rows, int features, int classes);

  Backend& backend;

 private:
  std::mt19937 random_{1};
  std::vector<std::shared_ptr<void>> memory_;
};

class BackendTest : public testing::TestWithParam<BackendCase> {
 protected:
  using Results = std::map<std::string, std::vector<float>>;

  // Runs `work` on the plain loops and on this backend. Results are sums of up to `terms` terms,
  // which each side may round in its own order.
  void expect_plain_results(int terms, const std::function<Results(Bench&)>& work);

  std::unique_ptr<Backend> backend_ = GetParam().make();
};

// NOLINTBEGIN(bugprone-macro-parentheses): Suite is a name
#define FOR_EVERY_BACKEND(Suite)                                                    \
  using Suite = BackendTest;                                                        \
  GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(Suite); /* where there is no GPU */ \
  INSTANTIATE_TEST_SUITE_P(On, Suite, testing::ValuesIn(backends_under_test()),     \
                           [](const auto& info) { return info.param.name; })
// NOLINTEND(bugprone-macro-parentheses)

}  // namespace ddp
