// Files for tests to work on.
#pragma once

#include <gmock/gmock.h>

#include <functional>
#include <vector>

#include "app/data/dataset.h"
#include "engine/core/error.h"
#include "support/tensors.h"

namespace ddp {

// A new, empty folder that goes away with the test. Its name has a space, as users' folders do.
class Scratch {
 public:
  Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();

  const fs::path& path() const { return path_; }
  fs::path operator/(const fs::path& name) const { return path_ / name; }

 private:
  fs::path path_;
};

// Sorted, hidden files included.
std::vector<std::string> names_in(const fs::path& folder);

std::string gzip(std::string_view bytes);
std::string idx_file(const std::vector<uint32_t>& shape, std::string_view elements);

// Noisy images whose class shows in which pixels are bright, so that a model can learn them.
Dataset toy_dataset(int count, int height, int width, int classes, uint64_t seed);

// The four files of a data set, under MNIST's names.
void write_dataset(const fs::path& folder, const Splits& data);

// The same in colour, of 32x32 and in ten classes, and the six files of CIFAR-10's binary version.
Dataset toy_cifar(int count, uint64_t seed);
void write_cifar(const fs::path& folder, const Splits& data);

Tensors read_tensors(const fs::path& file);

// Infinite where names or shapes differ, or a value is NaN.
double largest_difference(const std::vector<float>& a, const std::vector<float>& b);
double largest_difference(const Tensors& a, const Tensors& b);

// The message of the bad-input error that `work` must throw.
std::string refusal(const std::function<void()>& work);

}  // namespace ddp
