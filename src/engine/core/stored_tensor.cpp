#include "engine/core/stored_tensor.h"

#include <bit>
#include <cstring>

#include "engine/core/error.h"
#include "engine/core/half.h"

namespace ddp {
namespace {

static_assert(std::endian::native == std::endian::little);

template <class T>
T load(const char* bytes) {
  T value;
  std::memcpy(&value, bytes, sizeof value);
  return value;
}

template <class T>
float from_number(const char* bytes) {
  return static_cast<float>(load<T>(bytes));
}

float from_fp16(const char* bytes) { return from_half(load<uint16_t>(bytes)); }

float from_bfloat(const char* bytes) { return from_bf16(load<uint16_t>(bytes)); }

struct Element {
  int size = 0;
  float (*to_float)(const char*) = nullptr;
};

Element element_of(const std::string& type) {
  if (type == "F32") return {4, from_number<float>};
  if (type == "F64") return {8, from_number<double>};
  if (type == "I64") return {8, from_number<int64_t>};
  if (type == "F16") return {2, from_fp16};
  return type == "BF16" ? Element{2, from_bfloat} : Element{};
}

// The offsets, in elements, of `count` elements from number `first` on.
std::vector<int64_t> offsets_of(int64_t first, size_t count, const std::vector<int64_t>& shape,
                                const std::vector<int64_t>& strides) {
  std::vector<int64_t> offsets(count);
  for (int64_t& at : offsets) {
    int64_t rest = first++;
    for (size_t d = strides.size(); d-- > 0; rest /= shape[d]) at += rest % shape[d] * strides[d];
  }
  return offsets;
}

bool is_in_pytorchs_order(const std::vector<int64_t>& shape, const std::vector<int64_t>& strides) {
  int64_t dense = 1;
  for (size_t d = strides.size(); d-- > 0; dense *= shape[d]) {
    if (shape[d] != 1 && strides[d] != dense) return false;
  }
  return true;
}

}  // namespace

int element_size(const std::string& type) { return element_of(type).size; }

LazyTensor stored_tensor(const OpenFile& file, uint64_t offset, uint64_t bytes,
                         const std::string& name, const std::string& type,
                         const std::vector<int64_t>& shape, const std::vector<int64_t>& strides) {
  const Element element = element_of(type);
  double count = 1;  // doubles cannot overflow
  double last = 0;
  bool valid = strides.empty() || strides.size() == shape.size();
  for (size_t d = 0; valid && d < shape.size(); ++d) {
    count *= static_cast<double>(shape[d]);
    if (!strides.empty()) last += (shape[d] - 1.0) * static_cast<double>(strides[d]);
    valid = shape[d] >= 0 && count < 0x1p50 && (strides.empty() || strides[d] >= 0);
  }
  const double needed = element.size * (strides.empty() || count == 0 ? count : last + 1);
  if (!valid || needed > static_cast<double>(bytes)) {
    throw bad_input("the size of {} does not fit its shape. Save the file again", name);
  }
  const bool is_count = type == "I64" && shape.empty();
  const auto read = [=](int64_t first, std::span<float> values) {
    if (element.size == 0 || (type == "I64" && !is_count)) {
      throw bad_input("its {} is {}, not F32, F64, F16 or BF16. Save the tensors with .float()",
                      name, type);
    }
    if (is_in_pytorchs_order(shape, strides)) {
      const uint64_t start = offset + first * element.size;
      if (type == "F32")
        return file.read(start, {reinterpret_cast<char*>(values.data()), values.size_bytes()});
      const std::string stored = file.text(start, values.size() * element.size);
      for (size_t i = 0; i < values.size(); ++i)
        values[i] = element.to_float(&stored[i * element.size]);
      return;
    }
    const std::vector<int64_t> offsets = offsets_of(first, values.size(), shape, strides);
    const auto [low, high] = std::ranges::minmax(offsets);
    const std::string stored =
        file.text(offset + low * element.size, (high - low + 1) * element.size);
    for (size_t i = 0; i < values.size(); ++i) {
      values[i] = element.to_float(&stored[(offsets[i] - low) * element.size]);
    }
  };
  return {shape, read, is_count};
}

}  // namespace ddp
