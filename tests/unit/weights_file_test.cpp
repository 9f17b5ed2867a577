#include "app/output/weights_file.h"

#include "app/output/formats.h"
#include "support/scratch.h"

namespace ddp {
namespace {

using testing::HasSubstr;

TEST(WeightsFile, AnotherKindOfFileIsToldByItsName) {
  using namespace std::string_literals;
  const auto tar = [](std::string member) {
    member.resize(257);
    return member + "ustar";
  };
  const Scratch folder;
  for (const auto& [bytes, kind] : std::map<std::string, std::string>{
           {tar("sys_info"), "PyTorch's first format"},
           {tar("model/config.json"), "tar archive. Unpack it"},
           {"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"},
           {"<!doctype html>", "web page"},
           {"\x08\x07\x12\x07pytorch", "ONNX"},
           {"GGUF\3\0\0\0"s, "GGUF"},
           {"\x89HDF\r\n", "Keras"},
           {"\x82\xa3vit", "Flax"},
           {"\x93NUMPY", "NumPy"},
           {gzip("weights"), "gzip"},
           {"", "empty"}}) {
    write_file(folder / "model.bin", bytes);
    EXPECT_THAT(refusal([&] { read_weights(folder / "model.bin"); }), HasSubstr(kind));
  }
}

TEST(WeightsFile, ShardsAreReadWholeOrRefused) {
  const Scratch folder;
  const Tensors first{{"a", {{1}, {1}}}};
  const Tensors second{{"b", {{2}, {2, 3}}}};
  write_file(folder / "m-00001-of-00002.safetensors", encode_safetensors({lazily(first), {}}));
  write_file(folder / "two", encode_safetensors({lazily(second), {}}));
  const auto read_with = [&](const std::string& more) {
    write_file(folder / "m.index.json",
               R"({"weight_map": {"a": "m-00001-of-00002.safetensors", )" + more + "}}");
    return on_host(read_weights(folder / "m.index.json").tensors);
  };
  EXPECT_EQ(read_with(R"("b": "two")"), (Tensors{*first.begin(), *second.begin()}));
  EXPECT_THAT(refusal([&] { read_with(R"("c": "two")"); }), HasSubstr("c is not in two"));
  EXPECT_THAT(refusal([&] { read_with(R"("b": "../two")"); }), HasSubstr("no file beside it"));
  EXPECT_THAT(refusal([&] { read_weights(folder / "m-00001-of-00002.safetensors"); }),
              HasSubstr("one shard of several"));
}

TEST(WeightsFile, AnotherToolsFormatVersionMeansNothingHere) {
  for (const char* version : {"1", "2.0"}) {
    const TensorFile file{lazily({{"a", {{1}, {1}}}}),
                          {{"format_version", version}, {"description", "my model"}}};
    EXPECT_FALSE(read_model(file).description.has_value());
    EXPECT_FALSE(is_newer_format(as_file(encode_safetensors(file))));
  }
}

}  // namespace
}  // namespace ddp
