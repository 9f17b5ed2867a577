// Recognises the files that people mistake for weights.
#include "app/output/weights_file.h"

#include <algorithm>

#include "app/data/unpack.h"

namespace ddp {
namespace {

// The first bytes of a file, padded with zeros.
struct FileStart {
  static constexpr size_t kSize = 2048;
  std::string bytes;

  bool has(std::string_view magic, size_t at = 0) const {
    return bytes.compare(at, magic.size(), magic) == 0;
  }

  bool has_within(size_t at, uint8_t low, uint8_t high) const {
    return static_cast<uint8_t>(bytes[at]) >= low && static_cast<uint8_t>(bytes[at]) <= high;
  }

  bool has_any(std::initializer_list<std::string_view> magics, size_t at = 0) const {
    return std::ranges::any_of(magics, [&](std::string_view magic) { return has(magic, at); });
  }
};

// Says which framework's file it is; empty if that is none that is known here.
std::string_view framework_of(const FileStart& start, const std::string& name) {
  if (start.has("GGUF")) return "a GGUF file";
  if (start.has("\x89HDF")) return "an HDF5 file, as Keras and TensorFlow write";
  if (start.has("\x93NUMPY")) return "an array of NumPy";
  if (start.has("TFL3", 4)) return "a TensorFlow Lite model";
  if (name.ends_with(".pb") || name.ends_with(".index") ||
      name.find(".data-0") != std::string::npos)
    return "a part of a TensorFlow model or checkpoint";
  // A protocol buffer whose first field is the format's version.
  if (start.has("\x08") && start.has_within(1, 3, 31)) return "an ONNX model";
  // A small map whose first key is a short text.
  if (start.has_within(0, 0x81, 0x8f) && start.has_within(1, 0xa1, 0xbf))
    return "a msgpack file, as Flax writes";
  return "";
}

// An extended header may come before the first member's.
bool is_pytorchs_tar(const FileStart& start) {
  const std::initializer_list<std::string_view> members{"sys_info", "pickle", "tensors",
                                                        "storages"};
  return start.has_any(members) || start.has_any(members, 1024);
}

}  // namespace

Error foreign_weights(std::string_view what) {
  return bad_input(
      "it is {}. Take the model's PyTorch or safetensors version, or copy its weights into the "
      "PyTorch model and save that state_dict",
      what);
}

Error foreign_file(const OpenFile& file, const fs::path& path) {
  FileStart start{file.text(0, std::min<uint64_t>(file.size, FileStart::kSize))};
  start.bytes.resize(FileStart::kSize);
  if (file.size == 0) return bad_input("it is empty. Copy or download it again");
  if (start.has("version https://git-lfs"))
    return bad_input("it is a Git LFS pointer, without the weights. Run `git lfs pull` beside it");
  if (is_web_page(start.bytes)) {
    return bad_input(
        "it is a web page. Download the file itself; on the hub, its link has /resolve/ in place "
        "of /blob/");
  }
  if (start.has("ustar", 257) && is_pytorchs_tar(start)) {
    return bad_input(
        "it is a tar archive, PyTorch's first format. If you trust it, convert it with "
        "torch.save(torch.load(path, weights_only=False), new)");
  }
  if (start.has("ustar", 257))
    return bad_input("it is a tar archive. Unpack it, and name the model in it");
  if (start.has_any({"\x1f\x8b", "BZh", "\xfd\x37zXZ", "\x28\xb5\x2f\xfd", "7z\xbc\xaf", "Rar!"}))
    return bad_input("it is compressed, by gzip or the like. Unpack it, and name the model in it");
  if (const std::string_view what = framework_of(start, path.filename()); !what.empty())
    return foreign_weights(what);
  if (start.has_any({"\x89PNG", "\xff\xd8\xff"}))
    return bad_input("it is an image. Name the model's file");
  if (start.has("{") && path.extension() == ".json")
    return bad_input("it is JSON, without weights. If it is a model's config, name its folder");
  return bad_input(
      "it is not a safetensors file, nor one of PyTorch's. Name what torch.save or safetensors' "
      "save_file wrote");
}

}  // namespace ddp
