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

// A sign, five bits of exponent and ten of fraction.
float from_fp16(uint16_t bits) {
  const int exponent = bits >> 10 & 31;
  const int fraction = bits & 1023;
  float size = std::ldexp(exponent == 0 ? 2.0F * fraction : 1024.0F + fraction, exponent - 25);
  if (exponent == 31) size = fraction == 0 ? INFINITY : NAN;
  return bits >> 15 == 0 ? size : -size;
}

// The upper half of an fp32.
float from_bf16(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

template <class T>
std::vector<T> elements_of(std::string_view bytes) {
  std::vector<T> elements(bytes.size() / sizeof(T));
  bytes.copy(reinterpret_cast<char*>(elements.data()), bytes.size());
  return elements;
}

template <class T>
void append_elements(const std::vector<T>& elements, std::string& bytes) {
  bytes.append(reinterpret_cast<const char*>(elements.data()), elements.size() * sizeof(T));
}

std::vector<float> as_floats(const std::string& type, std::string_view bytes) {
  if (type == "F32") return elements_of<float>(bytes);
  if (type == "I64") {
    const auto counts = elements_of<int64_t>(bytes);
    return {counts.begin(), counts.end()};
  }
  std::vector<float> values(bytes.size() / 2);
  std::ranges::transform(elements_of<uint16_t>(bytes), values.begin(),
                         type == "F16" ? from_fp16 : from_bf16);
  return values;
}

Tensor decode_tensor(const std::string& name, const json& entry, std::string_view data) {
  const auto type = entry.at("dtype").get<std::string>();
  Tensor tensor{entry.at("shape").get<std::vector<int64_t>>(), {}};
  tensor.is_count = type == "I64" && tensor.shape.empty();
  if (type != "F32" && type != "F16" && type != "BF16" && !tensor.is_count) {
    throw bad_input("its {} is {}, not F32, F16 or BF16. Save the tensors with .float()", name,
                    type);
  }
  const auto begin = entry.at("data_offsets").at(0).get<uint64_t>();
  const auto end = entry.at("data_offsets").at(1).get<uint64_t>();
  if (end > data.size()) throw bad_input("it is cut short within {}. Copy it again", name);
  double bytes = type == "F32" ? 4 : 2;  // a double cannot overflow
  if (tensor.is_count) bytes = 8;
  for (const int64_t extent : tensor.shape) bytes *= extent < 0 ? NAN : static_cast<double>(extent);
  if (begin > end || bytes != static_cast<double>(end - begin)) {
    throw bad_input("the size of {} does not fit its shape. Save the file again", name);
  }
  tensor.values = as_floats(type, data.substr(begin, end - begin));
  return tensor;
}

// The header opens right after its length.
bool starts_as_safetensors(std::string_view bytes) { return bytes.size() > 8 && bytes[8] == '{'; }

}  // namespace

std::string encode_safetensors(const TensorFile& file) {
  json header{{"__metadata__", file.metadata}};
  header["__metadata__"]["crc32"] = kBlankChecksum;
  // The wider type comes first, so that every tensor is aligned.
  std::vector<const Tensors::value_type*> order;
  for (const auto& entry : file.tensors) order.push_back(&entry);
  std::stable_partition(order.begin(), order.end(),
                        [](const auto* entry) { return entry->second.is_count; });
  size_t size = 0;
  for (const auto* entry : order) {
    const auto& [name, tensor] = *entry;
    const size_t begin =
        std::exchange(size, size + tensor.values.size() * (tensor.is_count ? 8 : 4));
    header[name] = {{"dtype", tensor.is_count ? "I64" : "F32"},
                    {"shape", tensor.shape},
                    {"data_offsets", {begin, size}}};
  }
  // A path in the metadata may be no UTF-8.
  std::string text = header.dump(-1, ' ', false, json::error_handler_t::replace);
  text.resize((text.size() + 7) / 8 * 8, ' ');  // aligns the tensors

  const uint64_t length = text.size();
  std::string bytes(reinterpret_cast<const char*>(&length), sizeof length);
  bytes.reserve(sizeof length + length + size);
  bytes += text;
  for (const auto* entry : order) {
    const Tensor& tensor = entry->second;
    if (tensor.is_count) {
      append_elements(std::vector<int64_t>(tensor.values.begin(), tensor.values.end()), bytes);
    } else {
      append_elements(tensor.values, bytes);
    }
  }
  const size_t at = bytes.find(kChecksumField) + kChecksumField.size();
  bytes.replace(at, kBlankChecksum.size(), checksum(bytes, at));
  return bytes;
}

void refuse_pickle(std::string_view bytes, const fs::path& path) {
  // torch.save writes a zip archive, and before PyTorch 1.6 a bare pickle.
  const bool pickled = bytes.starts_with("PK\3\4") || bytes.starts_with("\x80\2");
  if (!pickled || starts_as_safetensors(bytes)) return;
  throw bad_input(
      "cannot load {}: it is a pickle from torch.save, which only Python can read. Convert it:\n"
      "python -c 'import sys, torch; from safetensors.torch import save_file; "
      R"(w = torch.load(sys.argv[1], "cpu", weights_only=True); )"
      R"(save_file(w.get("model") or w.get("state_dict") or w.get("model_state_dict") or w, )"
      "sys.argv[2])' {} {}",
      path.string(), shell_word(path), shell_word(path.string() + ".safetensors"));
}

std::string peek_metadata(std::string_view bytes, const std::string& key) {
  if (!starts_as_safetensors(bytes)) return "";
  try {
    const std::string_view header = bytes.substr(8, elements_of<uint64_t>(bytes.substr(0, 8))[0]);
    return json::parse(header).at("__metadata__").at(key);
  } catch (const json::exception&) {
    return "";
  }
}

TensorFile decode_safetensors(std::string_view bytes) {
  uint64_t length = 0;
  if (bytes.empty()) throw bad_input("it is empty. Copy it again");
  if (!starts_as_safetensors(bytes)) {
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
