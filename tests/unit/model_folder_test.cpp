// What the JSON files of timm and transformers say. system/ holds it against those libraries.
#include <nlohmann/json.hpp>

#include "app/job/model_file.h"
#include "app/job/pretrained.h"
#include "app/model_files/bert_files.h"
#include "app/tasks/parameters_of.h"
#include "support/scratch.h"
#include "support/toy_text.h"

namespace ddp {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

class ModelFolders : public testing::Test {
 protected:
  using Files = std::map<std::string, std::string>;

  ModelSource source_of(Files files, const std::map<Flag, Origin>& typed = {}) const {
    const Scratch folder;
    files.emplace("model.safetensors", "");
    for (const auto& [name, text] : files) write_file(folder / name, text);
    return find_model(folder.path(), {.origins = typed});
  }

  ModelDescription described(const Files& files) const {
    return source_of(files).description.value_or(ModelDescription());
  }

  std::string refused(const Files& files) const {
    return refusal([&] { source_of(files); });
  }

  static Files vit(const std::string& preprocessor) {
    return {{"config.json", R"({"model_type": "vit", "image_size": 16, "patch_size": [4, 4]})"},
            {"preprocessor_config.json", preprocessor}};
  }

  static Files timm(const std::string& keys, const std::string& architecture = "resnet18") {
    return {{"config.json", fmt::format(R"({{"architecture": "{}", "mean": [0], "std": [1], {}}})",
                                        architecture, keys)}};
  }

  static Files bert(Files files) {
    files.insert({{"config.json", R"({"model_type": "bert"})"}, {"vocab.txt", toy_vocabulary()}});
    return files;
  }

  static std::string tokenizer_json(const char* change) {
    auto tokenizer = nlohmann::json::parse(R"({
        "normalizer": {"type": "BertNormalizer", "lowercase": true, "strip_accents": null},
        "added_tokens": [{"id": 0, "content": "[PAD]"}],
        "model": {"type": "WordPiece", "vocab":
                  {"[PAD]": 0, "[UNK]": 1, "[CLS]": 2, "[SEP]": 3, "[MASK]": 4, "a": 5}}})");
    tokenizer.merge_patch(nlohmann::json::parse(change));
    return tokenizer.dump();
  }
};

TEST_F(ModelFolders, ThePreprocessorGivesTheSizeInAnyOfItsForms) {
  for (const auto& [keys, height, width, crop_pct] :
       {std::tuple(R"({"size": 32})", 32, 32, 0.0),
        {R"({"size": [8, 32], "do_center_crop": null})", 8, 32, 0},
        {R"({"size": {"height": 32, "width": 8}, "crop_size": 4})", 32, 8, 0},
        {R"({"size": 32, "do_resize": false})", 16, 16, 0},
        {R"({"size": 32, "do_center_crop": true, "crop_size": 32})", 32, 32, 0},
        {R"({"size": {"shortest_edge": 32}})", 32, 32, 1},
        {R"({"size": {"shortest_edge": 32}, "do_center_crop": true, "crop_size": 24})", 24, 24,
         0.75},
        {"\ufeff{}", 16, 16, 0}}) {
    const ModelDescription model = described(vit(keys));
    EXPECT_THAT(model.input, ElementsAre(3, height, width)) << keys;
    EXPECT_THAT(model.image_size, ElementsAre(height, width)) << keys;
    EXPECT_EQ(model.crop_pct, crop_pct) << keys;
    EXPECT_EQ(model.patch_size, 4);
  }
}

TEST_F(ModelFolders, ACropGivesBackTheShortSideExactly) {
  for (int side = 28; side < 60; ++side) {
    const ModelDescription model = described(vit(fmt::format(
        R"({{"size": {{"shortest_edge": {}}}, "do_center_crop": true, "crop_size": 28}})", side)));
    EXPECT_EQ(static_cast<int>(28 / model.crop_pct), side);
  }
}

TEST_F(ModelFolders, PreprocessingThatIsNotOfferedIsRefusedByItsKey) {
  for (const auto& [keys, cause] :
       {std::pair(R"({"size": 32, "do_center_crop": true, "crop_size": 16})", "do_center_crop"),
        {R"({"image_processor_type": "DeiTImageProcessor"})", "do_center_crop"},
        {R"({"do_flip_channel_order": true})", "its do_flip_channel_order"},
        {R"({"size": [1, 2, 3]})", "its size"},
        {R"({"image_mean": [0.1, 0.2]})", "its image_mean has 2 numbers"}}) {
    EXPECT_THAT(refused(vit(keys)), AllOf(HasSubstr("preprocessor_config.json"), HasSubstr(cause)));
  }
}

TEST_F(ModelFolders, NormalisationThatIsNotStatedIsNotTakenInSilence) {
  Files files = vit("{}");
  EXPECT_THAT(source_of(files).warnings, testing::IsEmpty());
  files.erase("preprocessor_config.json");
  EXPECT_THAT(source_of(files).warnings, ElementsAre(HasSubstr("no preprocessor_config.json")));
  files["processor_config.json"] = R"({"image_processor": {"image_mean": 0.25}})";
  EXPECT_THAT(described(files).mean, ElementsAre(0.25));
  EXPECT_THAT(refused({{"config.json", R"({"architecture": "resnet18"})"}}),
              HasSubstr("Give the --mean"));
}

TEST_F(ModelFolders, TimmsClassNamesAreFoundInEachOfTheirPlaces) {
  for (const char* keys : {R"("labels": ["cat", "dog"])", R"("label_names": ["cat", "dog"])",
                           R"("pretrained_cfg": {"label_names": ["cat", "dog"]})",
                           R"("label_names": {"1": "dog", "0": "cat"})"}) {
    EXPECT_THAT(described(timm(fmt::format(R"("num_classes": 2, {})", keys))).class_names,
                ElementsAre("cat", "dog"));
  }
  EXPECT_THAT(described(timm(R"("num_classes": 3, "labels": {"0": "a", "2": "a"})")).class_names,
              ElementsAre("a", "1", "a"));
  EXPECT_THAT(described(timm(R"("num_classes": 1, "labels": ["LABEL_0"])")).class_names, IsEmpty());
  EXPECT_THAT(source_of(timm(R"("num_classes": 3, "labels": ["a"])")).warnings,
              ElementsAre(HasSubstr("labels are not used")));
}

TEST_F(ModelFolders, TimmsArgumentsAreFollowedOrRefusedByName) {
  const ModelDescription small = described(timm(
      R"("model_args": {"depth": 2, "mlp_ratio": 2.5, "img_size": [8, 16], "in_chans": 1,
                        "qkv_bias": false, "num_classes": 7, "pre_norm": false})",
      "vit_small_patch8_224.dino"));
  EXPECT_EQ(std::tie(small.model, small.num_layers, small.hidden_size, small.num_attention_heads,
                     small.patch_size, small.ffn_hidden_size, small.no_qkv_bias, small.classes),
            std::tuple("vit", 2, 384, 6, 8, 960, true, 7));
  EXPECT_THAT(small.input, ElementsAre(1, 8, 16));
  EXPECT_EQ(described(timm(R"("model_args": {"depth": 12})", "deit_tiny_patch16_224")).model,
            "deit_tiny_patch16_224");
  EXPECT_THAT(source_of(timm(R"("model_args": {"drop_rate": 0.1, "avg_down": false})")).warnings,
              ElementsAre(HasSubstr("drop_rate is not applied")));
  EXPECT_THAT(refused(timm(R"("model_args": {"output_stride": 16})")),
              HasSubstr("output_stride 16"));
}

TEST_F(ModelFolders, ATokenizersCaseAndIdsAreFollowed) {
  const std::string cased = tokenizer_json(R"({"normalizer": {"lowercase": false}})");
  EXPECT_EQ(described(bert({{"tokenizer.json", cased}})).tokenizer_type, "BertWordPieceCase");
  const ModelDescription both = described(
      bert({{"tokenizer.json", cased}, {"tokenizer_config.json", R"({"do_lower_case": true})"}}));
  EXPECT_EQ(both.tokenizer_type, "BertWordPieceLowerCase");
  EXPECT_EQ(both.vocabulary, "[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\na\n");
  const std::string with_gaps = tokenizer_json(R"({"model": {"vocab": {"a": 6}}})");
  EXPECT_EQ(described(bert({{"tokenizer.json", with_gaps}})).vocabulary, toy_vocabulary());
}

TEST_F(ModelFolders, AFolderThatOnlySizesABertGivesTheCaseWithTheVocabulary) {
  const Scratch folder;
  for (const auto& [name, text] : bert({{"tokenizer_config.json", R"({"do_lower_case": false})"}}))
    write_file(folder / name, text);
  Settings settings{.description = {.model = folder.path()}};
  take_model_folder(settings);
  EXPECT_EQ(settings.vocab_file, folder / "vocab.txt");
  EXPECT_EQ(settings.description.tokenizer_type, "BertWordPieceCase");
}

TEST_F(ModelFolders, WhateverElseChangesTheIdsIsRefusedByName) {
  const std::vector<std::array<std::string, 3>> cases{
      {"tokenizer_config.json", R"({"strip_accents": false})", "strip_accents"},
      {"tokenizer_config.json", R"({"tokenize_chinese_chars": false})", "tokenize_chinese_chars"},
      {"tokenizer_config.json", R"({"do_basic_tokenize": false})", "do_basic_tokenize"},
      {"tokenizer_config.json", R"({"never_split": ["[SEP]", "a.b"]})", "a.b"},
      {"tokenizer_config.json", R"({"added_tokens_decoder": {"45": {"content": "new"}}})", "new"},
      {"tokenizer_config.json", R"({"tokenizer_class": "BertJapaneseTokenizer"})", "Japanese"},
      {"config.json", R"({"model_type": "bert", "tokenizer_class": "XLMRobertaTokenizer"})", "XLM"},
      {"special_tokens_map.json", R"({"mask_token": {"content": "<mask>"}})", "mask_token"},
      {"special_tokens_map.json", R"({"additional_special_tokens": ["[E1]"]})", "[E1]"},
      {"added_tokens.json", R"({"covid": 45})", "covid"},
      {"tokenizer.json", tokenizer_json(R"({"added_tokens": [{"content": "covid"}]})"), "covid"},
      {"tokenizer.json", tokenizer_json(R"({"normalizer": {"type": "NFKC"}})"), "NFKC"},
      {"tokenizer.json", tokenizer_json(R"({"model": {"type": "BPE"}})"), "BPE"}};
  for (const auto& [file, text, cause] : cases) {
    EXPECT_THAT(refused(bert({{file, text}})), AllOf(HasSubstr(file), HasSubstr(cause)));
    EXPECT_THAT(
        source_of(bert({{file, text}}), {{Flag::tokenizer_type, Origin::command_line}}).warnings,
        ElementsAre(HasSubstr(cause)));
  }
}

TEST_F(ModelFolders, ADeeplyNestedConfigIsRefused) {
  const std::string lists = std::string(200'000, '[') + std::string(200'000, ']');
  EXPECT_THAT(refused(timm("\"mean\": " + lists)), HasSubstr("nested over the limit"));
}

StateDict tensors_under(const Texts& prefixes, const ModelDescription& model) {
  StateDict weights;
  for (const std::string& prefix : prefixes) {
    for (const auto& parameter : parameters_of(model)) weights[prefix + parameter.name];
  }
  return weights;
}

TEST(WrappedNames, ABackboneLosesItsPrefixToo) {
  const ModelDescription model{.model = "resnet18"};
  StateDict weights = tensors_under({"module.backbone."}, model);
  take_under("module.backbone.fc.", weights);
  unwrap_names(weights, model);
  EXPECT_TRUE(weights.contains("layer1.0.conv1.weight"));
  EXPECT_TRUE(lacks_head(weights, model));

  StateDict text{{"module.embeddings.word_embeddings.weight", {}}};
  rename_for_bert(text);
  EXPECT_THAT(text, ElementsAre(testing::Key("bert.embeddings.word_embeddings.weight")));
}

TEST(WrappedNames, TwoCopiesAreRefusedByBothNames) {
  const auto names_both = AllOf(HasSubstr("encoder_k."), HasSubstr("encoder_q."));
  const ModelDescription model{.model = "resnet18"};
  StateDict weights = tensors_under({"encoder_q.", "encoder_k."}, model);
  EXPECT_THAT(refusal([&] { unwrap_names(weights, model); }), names_both);
  weights = tensors_under({"encoder_q.", "encoder_k."}, {.model = "bert", .num_layers = 1});
  EXPECT_THAT(refusal([&] { rename_for_bert(weights); }), names_both);
}

}  // namespace
}  // namespace ddp
