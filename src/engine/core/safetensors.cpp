// A safetensors file is the length of its header in 8 little-endian bytes, a JSON header that gives
// each tensor's type, shape and range of bytes, and then those bytes.
#include "engine/core/safetensors.h"

#include <libdeflate.h>

#include <utility>

#include "engine/core/error.h"
#include "engine/core/json.h"
#include "engine/core/staged_writer.h"
#include "engine/core/stored_tensor.h"

namespace ddp {
namespace {

using nlohmann::json;

// The checksum is the CRC-32 of the file as it would be with zeros for its digits.
constexpr std::string_view kChecksumField = R"("crc32":")";
constexpr std::string_view kBlankChecksum = "00000000";

// Returns the header with the 8 bytes of its length in front.
std::string read_header(const OpenFile& file) {
  constexpr uint64_t kLongest = 100'000'000;  // as in the format's own library
  uint64_t length = 0;
  file.read(0, {reinterpret_cast<char*>(&length), sizeof length});
  if (length > file.size - 8) throw bad_input("it is cut short within its header. Copy it again");
  if (length > kLongest) throw bad_input("its header is over the limit of 100 MB. Save it again");
  return file.text(0, 8 + length);
}

json parse_header(const std::string& header) try {
  return parse_json(std::string_view(header).substr(8));
} catch (const Error&) {
  throw bad_input("its header is damaged. Copy or save it again");
}

void verify_checksum(const OpenFile& file, std::string header, const std::string& stated) {
  const size_t field = header.find(fmt::format("{}{}\"", kChecksumField, stated));
  if (field != std::string::npos && stated.size() == kBlankChecksum.size()) {
    header.replace(field + kChecksumField.size(), stated.size(), kBlankChecksum);
    const uint32_t crc =
        crc32_of(file, header.size(), libdeflate_crc32(0, header.data(), header.size()));
    if (stated == fmt::format("{:08x}", crc)) return;
  }
  throw bad_input(
      "it does not match its checksum. Use a valid copy; if you changed it on purpose, leave "
      "crc32 out of its metadata");
}

TensorFile read_unverified(const OpenFile& file) {
  if (file.size == 0) throw bad_input("it is empty. Copy it again");
  if (!is_safetensors(file)) {
    throw bad_input(
        "it is not a safetensors file. From PyTorch, write one with "
        "safetensors.torch.save_file(model.state_dict(), path)");
  }
  const std::string header = read_header(file);
  const uint64_t size = file.size - header.size();
  using ByteRange = std::pair<uint64_t, uint64_t>;
  std::vector<ByteRange> ranges{{size, size}};
  TensorFile read;
  try {
    const json entries = parse_header(header);
    for (const auto& [name, entry] : entries.items()) {
      if (name == "__metadata__") {
        if (!entry.is_null()) entry.get_to(read.metadata);
        continue;
      }
      ranges.push_back(entry.at("data_offsets").get<ByteRange>());
      const auto [begin, end] = ranges.back();
      if (end > size) throw bad_input("it is cut short within {}. Copy it again", name);
      const std::string type = entry.at("dtype");
      const LazyTensor tensor = stored_tensor(file, header.size() + begin, end - begin, name, type,
                                              entry.at("shape").get<std::vector<int64_t>>());
      if (begin > end ||
          (element_size(type) != 0 && begin + tensor.size() * element_size(type) != end)) {
        throw bad_input("the size of {} does not fit its shape. Save the file again", name);
      }
      read.tensors[name] = tensor;
    }
  } catch (const json::exception&) {
    throw bad_input("its header is damaged. Copy or save it again");
  }

  // PyTorch's files have no checksum. Bytes that were added show as a gap.
  std::ranges::sort(ranges);
  for (uint64_t covered = 0; const auto& [begin, end] : ranges) {
    if (begin != covered)
      throw bad_input("its tensors do not fill it exactly. Copy or save it again");
    covered = end;
  }
  return read;
}

}  // namespace

void write_safetensors(const TensorFile& file, const WriteAt& write,
                       const std::shared_ptr<void>& staging) {
  json header{{"__metadata__", file.metadata}};
  header["__metadata__"]["crc32"] = kBlankChecksum;
  // The wider type comes first, so that every tensor is aligned.
  std::vector<std::pair<std::string, LazyTensor>> order(file.tensors.begin(), file.tensors.end());
  std::stable_partition(order.begin(), order.end(),
                        [](const auto& entry) { return entry.second.is_count; });
  for (int64_t end = 0; const auto& [name, tensor] : order) {
    const int64_t begin = end;
    end += tensor.size() * (tensor.is_count ? 8 : 4);
    header[name] = {{"dtype", tensor.is_count ? "I64" : "F32"},
                    {"shape", tensor.shape},
                    {"data_offsets", {begin, end}}};
  }
  // A path in the metadata may be no UTF-8.
  std::string text = header.dump(-1, ' ', false, json::error_handler_t::replace);
  text.resize((text.size() + 7) / 8 * 8, ' ');  // aligns the tensors

  StagedWriter writer(write, staging);
  writer.append<uint64_t>(1, [&](int64_t, std::span<uint64_t> length) { length[0] = text.size(); });
  writer.append<char>(std::ssize(text), [&](int64_t first, std::span<char> part) {
    text.copy(part.data(), part.size(), first);
  });
  for (const auto& entry : order) {
    const LazyTensor& tensor = entry.second;
    if (!tensor.is_count) {
      writer.append<float>(tensor.size(), tensor.read);
      continue;
    }
    writer.append<int64_t>(tensor.size(), [&](int64_t first, std::span<int64_t> counts) {
      std::copy_n(tensor.values().begin() + first, counts.size(), counts.begin());
    });
  }
  const uint32_t crc = writer.finish();
  write(8 + text.find(kChecksumField) + kChecksumField.size(), fmt::format("{:08x}", crc));
}

// The header opens right after its length.
bool is_safetensors(const OpenFile& file) { return file.size > 8 && file.text(8, 1) == "{"; }

Metadata peek_metadata(const OpenFile& file) {
  try {
    if (!is_safetensors(file)) return {};
    return parse_header(read_header(file)).at("__metadata__").get<Metadata>();
  } catch (const std::exception&) {
    return {};
  }
}

TensorFile read_safetensors(const OpenFile& file) {
  TensorFile read = read_unverified(file);
  if (const auto stated = read.metadata.extract("crc32"))
    verify_checksum(file, read_header(file), stated.mapped());
  return read;
}

SavedTensors::SavedTensors(OpenFile file) : file_(std::move(file)) {
  TensorFile read = read_unverified(file_);
  tensors = std::move(read.tensors);
  checksum_ = read.metadata["crc32"];
}

void SavedTensors::require_unchanged() const {
  try {
    if (was_written_to()) verify_checksum(file_, read_header(file_), checksum_);
  } catch (const Error&) {
    throw failure("its file was changed");
  }
}

}  // namespace ddp
