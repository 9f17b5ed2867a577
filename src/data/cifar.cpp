// An image is 32x32 bytes of red, of green and of blue. A binary batch has a byte of label before
// each. A Python batch is a pickled dict, with the images in "data" and a list in "labels".
#include "data/cifar.h"

#include <algorithm>
#include <optional>
#include <span>

#include "data/pickle.h"
#include "data/unpack.h"
#include "util/memory.h"

namespace ddp {
namespace {

constexpr int kCifarSide = 32;
constexpr size_t kImageBytes = size_t{3} * kCifarSide * kCifarSide;
constexpr int kCifarClasses = 10;

struct CifarBatch {
  std::string pixels;
  std::vector<int64_t> labels;
};

CifarBatch parse_binary(std::string_view bytes) {
  if (bytes.size() % (1 + kImageBytes) != 0) {
    throw bad_input("is cut short or no CIFAR-10 batch: {} bytes are not whole records of {}",
                    bytes.size(), 1 + kImageBytes);
  }
  CifarBatch batch;
  batch.pixels.reserve(bytes.size());
  for (; !bytes.empty(); bytes.remove_prefix(1 + kImageBytes)) {
    batch.labels.push_back(static_cast<uint8_t>(bytes[0]));
    batch.pixels += bytes.substr(1, kImageBytes);
  }
  return batch;
}

std::string bytes_of(const PickleValue& value) {
  if (value.kind != PickleValue::text) return std::string(value.string);
  std::string bytes;  // one for each character, which UTF-8 gives two from 128 on
  for (size_t i = 0; i < value.string.size(); ++i) {
    const char first = value.string[i];
    const bool is_pair = (first & 0x80) != 0 && i + 1 < value.string.size();
    bytes += is_pair ? static_cast<char>((first & 3) << 6 | (value.string[++i] & 0x3f)) : first;
  }
  return bytes;
}

CifarBatch parse_python(std::string_view bytes) {
  const Pickle pickle(bytes);
  CifarBatch batch;
  for (const PickleValue* label : pickle.root().at_key("labels").items) {
    if (label->kind != PickleValue::integer) throw bad_input("has labels that are no plain list");
    batch.labels.push_back(label->number);
  }

  // NumPy writes _reconstruct(...) with the state (1, shape, type, is Fortran, bytes), or under
  // protocol 5 _frombuffer(bytes, type, shape, order).
  const PickleValue& array = pickle.root().at_key("data");
  const bool is_buffer = array[0].string == "_frombuffer";
  const PickleValue& parts = array[is_buffer ? 1 : 2];
  const PickleValue& shape = parts[is_buffer ? 2 : 1];
  const PickleValue& type = parts[is_buffer ? 1 : 2];
  batch.pixels = bytes_of(parts[is_buffer ? 0 : 4]);
  const size_t count = batch.labels.size();
  if (type[1][0].string != "u1" || shape.items.size() != 2 || shape[1].number != kImageBytes ||
      batch.pixels.size() != count * kImageBytes) {
    throw bad_input("does not hold {} rows of {} bytes, one for each label", count, kImageBytes);
  }
  if (parts[3].number != 0 || parts[3].string == "F") {
    const std::string columns = batch.pixels;
    for (size_t i = 0; i < columns.size(); ++i) {
      batch.pixels[i % count * kImageBytes + i / count] = columns[i];
    }
  }
  return batch;
}

// Errors continue the file's name.
CifarBatch parse_batch(std::string_view bytes) {
  if (is_web_page(bytes)) throw bad_input("is a web page, not a CIFAR-10 batch");
  // No label is as large as the byte with which a pickle starts.
  CifarBatch batch = bytes.starts_with('\x80') ? parse_python(bytes) : parse_binary(bytes);
  if (batch.labels.empty()) throw bad_input("is empty");
  for (const int64_t label : batch.labels) {
    if (label < 0 || label >= kCifarClasses) throw bad_input("has the label {}, not 0 to 9", label);
  }
  return batch;
}

class CifarReader {
 public:
  explicit CifarReader(fs::path place) : place_(std::move(place)) {
    if (!fs::is_directory(place_)) members_ = tar_members(read_unpacked(place_), place_);
  }

  Dataset read(std::span<const std::string_view> names) const {
    std::vector<CifarBatch> batches;
    std::vector<int32_t> labels;
    for (const std::string_view name : names) {
      const CifarBatch& batch = batches.emplace_back(read_batch(std::string(name)));
      labels.insert(labels.end(), batch.labels.begin(), batch.labels.end());
      require_memory(static_cast<double>(labels.size() * kImageBytes), place_);
    }
    Dataset data{
        .pixels = {}, .labels = {}, .height = kCifarSide, .width = kCifarSide, .channels = 3};
    data.set_labels(std::move(labels));
    for (uint8_t* next = data.allocate_pixels(); CifarBatch & batch : batches) {
      const std::string moved = std::move(batch.pixels);  // freed as soon as it is copied
      next = std::ranges::copy(moved, next).out;
    }
    return data;
  }

 private:
  CifarBatch read_batch(const std::string& stem) const {
    for (const std::string& name : {stem + ".bin", stem}) {
      if (members_ ? !members_->contains(name) : !fs::exists(place_ / name)) continue;
      const Bytes bytes = members_ ? members_->at(name) : read_unpacked(place_ / name);
      try {
        return parse_batch(bytes.view);
      } catch (const Error& error) {
        if (!members_) throw bad_file(place_ / name, error.what());
        throw bad_file(place_, fmt::format("has a {} that {}", name, error.what()));
      }
    }
    throw bad_input(
        "{} has no {} (with or without .bin). Copy it there, or download all of cifar10 into "
        "another --data_dir.",
        place_.string(), stem);
  }

  fs::path place_;
  std::optional<std::map<std::string, Bytes>> members_;  // of an archive
};

}  // namespace

Splits read_cifar(const fs::path& place) {
  const CifarReader reader(place);
  return {reader.read(std::span(kCifarBatches).first(5)),
          reader.read(std::span(kCifarBatches).last(1))};
}

}  // namespace ddp
