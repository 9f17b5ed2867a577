#include "support/scratch.h"

#include <libdeflate.h>

#include <cstdlib>

#include "app/util/wording.h"
#include "engine/core/random.h"
#include "engine/core/safetensors.h"

namespace ddp {

Scratch::Scratch() {
  std::string pattern = fs::temp_directory_path() / "ddp test-XXXXXX";
  if (mkdtemp(pattern.data()) == nullptr) throw failure("mkdtemp: {}", errno_text());
  path_ = pattern;
}

Scratch::~Scratch() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

std::vector<std::string> names_in(const fs::path& folder) {
  std::vector<std::string> names;
  for (const fs::path& file : fs::directory_iterator(folder)) names.push_back(file.filename());
  std::sort(names.begin(), names.end());
  return names;
}

std::string gzip(std::string_view bytes) {
  libdeflate_compressor* compressor = libdeflate_alloc_compressor(6);
  std::string packed(libdeflate_gzip_compress_bound(compressor, bytes.size()), '\0');
  packed.resize(libdeflate_gzip_compress(compressor, bytes.data(), bytes.size(), packed.data(),
                                         packed.size()));
  libdeflate_free_compressor(compressor);
  return packed;
}

std::string idx_file(const std::vector<uint32_t>& shape, std::string_view elements) {
  std::string bytes{0, 0, 0x08, static_cast<char>(shape.size())};
  for (const uint32_t extent : shape) {
    for (const int shift : {24, 16, 8, 0}) bytes += static_cast<char>(extent >> shift);
  }
  return bytes.append(elements);
}

Dataset toy_dataset(int count, int height, int width, int classes, uint64_t seed) {
  const Random random(seed, Purpose::shuffle, 0);
  const auto pixels = std::make_shared<std::vector<uint8_t>>();
  const auto labels = std::make_shared<std::vector<int32_t>>();
  for (int sample = 0; sample < count; ++sample) {
    labels->push_back((sample + sample / classes) % classes);
    for (int i = 0; i < height * width; ++i) {
      const int noise = random.below(pixels->size(), 200);
      pixels->push_back(noise + (i % classes == labels->back() ? 56 : 0));
    }
  }
  return {{pixels, pixels->data()}, {labels, labels->data()}, count, height, width, classes};
}

void write_dataset(const fs::path& folder, const Splits& data) {
  fs::create_directories(folder);
  for (const auto& [name, set] : {std::pair("train", data.train), std::pair("t10k", data.test)}) {
    const std::string pixels(set.pixels.get(), set.pixels.get() + set.pixel_count());
    const std::string labels(set.labels.get(), set.labels.get() + set.count);
    const std::vector<int> shape{set.count, set.height, set.width};
    write_file(folder / fmt::format("{}-images-idx3-ubyte.gz", name),
               gzip(idx_file({shape.begin(), shape.end()}, pixels)));
    write_file(folder / fmt::format("{}-labels-idx1-ubyte.gz", name),
               gzip(idx_file({static_cast<uint32_t>(set.count)}, labels)));
  }
}

Dataset toy_cifar(int count, uint64_t seed) {
  Dataset data = toy_dataset(count, 3 * 32, 32, 10, seed);
  data.channels = 3;
  data.height = 32;
  return data;
}

void write_cifar(const fs::path& folder, const Splits& data) {
  const auto records = [](const Dataset& set, int begin, int end) {
    std::string bytes;
    for (int i = begin; i < end; ++i) {
      bytes += static_cast<char>(set.labels.get()[i]);
      bytes.append(set.pixels.get() + i * set.features(),
                   set.pixels.get() + (i + 1) * set.features());
    }
    return bytes;
  };
  fs::create_directories(folder);
  for (int i = 0; i < 5; ++i) {
    write_file(folder / fmt::format("data_batch_{}.bin", i + 1),
               records(data.train, data.train.count * i / 5, data.train.count * (i + 1) / 5));
  }
  write_file(folder / "test_batch.bin", records(data.test, 0, data.test.count));
}

Tensors read_tensors(const fs::path& file) {
  return on_host(read_safetensors(open_file(file)).tensors);
}

double largest_difference(const std::vector<float>& a, const std::vector<float>& b) {
  if (a.size() != b.size()) return INFINITY;
  double largest = 0;
  for (size_t i = 0; i < a.size(); ++i) {
    const double difference = std::abs(double{a[i]} - b[i]);
    if (std::isnan(difference)) return INFINITY;
    largest = std::max(largest, difference);
  }
  return largest;
}

double largest_difference(const Tensors& a, const Tensors& b) {
  if (a.empty() || a.size() != b.size()) return INFINITY;
  double largest = 0;
  for (const auto& [name, tensor] : a) {
    if (!b.contains(name) || b.at(name).shape != tensor.shape) return INFINITY;
    largest = std::max(largest, largest_difference(tensor.values, b.at(name).values));
  }
  return largest;
}

std::string refusal(const std::function<void()>& work) {
  try {
    work();
    ADD_FAILURE() << "the input was accepted";
    return "";
  } catch (const Error& error) {
    EXPECT_EQ(error.status, Status::bad_input) << error.what();
    return flag_wording().apply(error).what();
  }
}

}  // namespace ddp
