// A safetensors file is the length of its header in 8 little-endian bytes, a JSON header that gives
// each tensor's type, shape and range of bytes, and then those bytes.
#include "output/safetensors.h"

#include <libdeflate.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <nlohmann/json.hpp>
#include <utility>

#include "util/error.h"

namespace ddp {
namespace {

static_assert(std::endian::native == std::endian::little);

using nlohmann::json;

constexpr std::string_view kChecksumField = R"("crc32":")";
constexpr std::string_view kBlankChecksum = "00000000";

// The CRC-32 of the file as it would be with zeros for the digits at `at`.
std::string checksum(std::string_view bytes, size_t at) {
  uint32_t crc = 0;
  for (const std::string_view part :
       {bytes.substr(0, at), kBlankChecksum, bytes.substr(at + kBlankChecksum.size())}) {
    crc = libdeflate_crc32(crc, part.data(), part.size());
  }
  return fmt::format("{:08x}", crc);
}

Tensor decode_tensor(const std::string& name, const json& entry, std::string_view data) {
  const auto type = entry.at("dtype").get<std::string>();
  if (type != "F32") {
    throw bad_input("its {} is {}, not F32. Save the tensors with .float()", name, type);
  }
  Tensor tensor{entry.at("shape").get<std::vector<int64_t>>(), {}};
  const auto begin = entry.at("data_offsets").at(0).get<uint64_t>();
  const auto end = entry.at("data_offsets").at(1).get<uint64_t>();
  if (end > data.size()) throw bad_input("it is cut short within {}. Copy it again", name);
  double bytes = sizeof(float);  // a double cannot overflow
  for (const int64_t extent : tensor.shape) bytes *= extent < 0 ? NAN : static_cast<double>(extent);
  if (begin > end || bytes != static_cast<double>(end - begin)) {
    throw bad_input("the size of {} does not fit its shape. Save the file again", name);
  }
  tensor.values.resize((end - begin) / sizeof(float));
  data.copy(reinterpret_cast<char*>(tensor.values.data()), end - begin, begin);
  return tensor;
}

}  // namespace

std::string encode_safetensors(const TensorFile& file) {
  json header{{"__metadata__", file.metadata}};
  header["__metadata__"]["crc32"] = kBlankChecksum;
  size_t size = 0;
  for (const auto& [name, tensor] : file.tensors) {
    const size_t begin = std::exchange(size, size + tensor.values.size() * sizeof(float));
    header[name] = {{"dtype", "F32"}, {"shape", tensor.shape}, {"data_offsets", {begin, size}}};
  }
  std::string text = header.dump();
  text.resize((text.size() + 7) / 8 * 8, ' ');  // aligns the tensors

  const uint64_t length = text.size();
  std::string bytes(reinterpret_cast<const char*>(&length), sizeof length);
  bytes.reserve(sizeof length + length + size);
  bytes += text;
  for (const auto& [name, tensor] : file.tensors) {
    bytes.append(reinterpret_cast<const char*>(tensor.values.data()),
                 tensor.values.size() * sizeof(float));
  }
  const size_t at = bytes.find(kChecksumField) + kChecksumField.size();
  bytes.replace(at, kBlankChecksum.size(), checksum(bytes, at));
  return bytes;
}

TensorFile decode_safetensors(std::string_view bytes) {
  uint64_t length = 0;
  if (bytes.size() <= sizeof length || bytes[sizeof length] != '{') {
    throw bad_input(
        "it is not a safetensors file. From PyTorch, write one with "
        "safetensors.torch.save_file(model.state_dict(), path)");
  }
  std::memcpy(&length, bytes.data(), sizeof length);
  if (length > bytes.size() - sizeof length) {
    throw bad_input("it is cut short within its header. Copy it again");
  }

  const std::string_view data = bytes.substr(sizeof length + length);
  std::vector<std::pair<uint64_t, uint64_t>> ranges{{data.size(), data.size()}};
  TensorFile file;
  try {
    const json header = json::parse(bytes.substr(sizeof length, length));
    for (const auto& [name, entry] : header.items()) {
      if (name != "__metadata__") {
        file.tensors[name] = decode_tensor(name, entry, data);
        entry.at("data_offsets").get_to(ranges.emplace_back());
      } else if (!entry.is_null()) {
        entry.get_to(file.metadata);
      }
    }
  } catch (const json::exception&) {
    throw bad_input("its header is damaged. Copy or save it again");
  }

  // PyTorch's files have no checksum. Bytes that were added show as a gap.
  std::ranges::sort(ranges);
  for (uint64_t covered = 0; const auto& [begin, end] : ranges) {
    if (begin != std::exchange(covered, end)) {
      throw bad_input("its tensors do not fill it exactly. Copy or save it again");
    }
  }

  if (const auto stated = file.metadata.extract("crc32")) {
    const size_t field = bytes.find(fmt::format("{}{}\"", kChecksumField, stated.mapped()));
    if (field == std::string_view::npos || stated.mapped().size() != kBlankChecksum.size() ||
        stated.mapped() != checksum(bytes, field + kChecksumField.size())) {
      throw bad_input(
          "it does not match its checksum. Use a sound copy; if you changed it on purpose, leave "
          "crc32 out of its metadata");
    }
  }
  return file;
}

}  // namespace ddp
