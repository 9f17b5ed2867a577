#include "setup/pretrained.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "config/table.h"
#include "data/hub.h"
#include "data/text/wordpiece.h"
#include "util/error.h"
#include "util/text.h"

namespace ddp {
namespace {

using nlohmann::json;

std::string cause_of(const json::exception& error) {
  const std::string_view cause = error.what();
  return fmt::format("{}. Use the file that timm or transformers wrote, in UTF-8",
                     cause.substr(cause.find(' ') + 1, 200));
}

// The library's errors name a value's type, and not its key.
template <class Read>
auto under_key(const char* key, const Read& read) try {
  return read();
} catch (const json::exception& error) {
  throw bad_input("its {}: {}", key, cause_of(error));
}

template <class T>
T value_of(const json& config, const char* key) {
  return under_key(key, [&] { return config.at(key).get<T>(); });
}

template <class T>
T value_of(const json& config, const char* key, const T& otherwise) {
  return config.contains(key) ? value_of<T>(config, key) : otherwise;
}

struct KeyValue {
  const char* key;
  std::string text;  // as its flag takes it
};
using FlagValues = std::map<std::string, KeyValue>;

// One number or a list. Anything else is left for the flag to refuse.
KeyValue numbers_of(const json& config, const char* key, std::optional<double> otherwise = {}) {
  if (otherwise && !config.contains(key)) return {key, fmt::format("{}", *otherwise)};
  const auto value = value_of<json>(config, key);
  return {key, value.is_array() ? fmt::format("{}", fmt::join(value_of<Doubles>(config, key), ","))
                                : value.dump()};
}

KeyValue real_of(const json& config, const char* key, double otherwise) {
  return {key, fmt::format("{}", value_of(config, key, otherwise))};
}

KeyValue word_of(const json& config, const char* key, const Text& otherwise = "") {
  return {key, value_of(config, key, otherwise)};
}

// What a config says. Each value takes the way of its flag, and so gets that flag's checks.
struct Described {
  FlagValues values;
  Ints input{};
  Texts class_names{};

  // But for the flags that `typed` has.
  void set_in(Options& options, const Options& typed) const {
    for (const Setting& setting : flags_of(options)) {
      const std::string flag = setting.flag();
      const bool yields = flag != "--classes" && flag != "--model" && typed.given.contains(flag);
      if (!values.contains(flag) || yields) continue;
      try {
        setting.set(values.at(flag).text);
      } catch (const Error& error) {
        throw bad_input("its {}, as {}", values.at(flag).key, error.what());
      }
      options.given.insert(flag);
    }
  }
};

Described describe_timm(const json& config, const Options& typed) {
  const json& pretrained = config.contains("pretrained_cfg") ? config["pretrained_cfg"] : config;
  const auto input = value_of<Ints>(pretrained, "input_size");
  if (input.size() != 3 || (input[0] != 1 && input[0] != 3))
    throw bad_input("its input_size is not of 1 or 3 channels, a height and a width");
  FlagValues values{{"--model", word_of(config, "architecture")},
                    {"--classes", numbers_of(config.contains("num_classes") ? config : pretrained,
                                             "num_classes")},
                    {"--image-size", {"input_size", fmt::format("{}x{}", input[1], input[2])}},
                    {"--mean", numbers_of(pretrained, "mean")},
                    {"--std", numbers_of(pretrained, "std")},
                    {"--crop-pct", real_of(pretrained, "crop_pct", 0.875)},
                    {"--interpolation", word_of(pretrained, "interpolation", "bicubic")}};
  const auto crop_mode = value_of<Text>(pretrained, "crop_mode", "center");
  if (crop_mode == "squash" && values["--crop-pct"].text == "1") {
    values.erase("--crop-pct");
  } else if (crop_mode != "center" && !typed.given.contains("--crop-pct")) {
    throw bad_input(
        "its crop_mode is {}, which is not offered. Give a --crop-pct for a centre crop",
        crop_mode);
  }
  const std::string pool = values["--model"].text.starts_with("resnet") ? "avg" : "token";
  if (value_of(config, "global_pool", pool) != pool ||
      !config.value("model_args", json::object()).empty()) {
    throw bad_input("its global_pool or model_args change the model, which is not offered");
  }
  const bool has_names = config.value("label_names", json()).is_array();
  return {values, input, has_names ? value_of<Texts>(config, "label_names") : Texts()};
}

bool is_of_bert(const json& config) {
  const auto type =
      value_of<Text>(config, "model_type", config.contains("vocab_size") ? "bert" : "");
  return type == "bert" || type == "megatron-bert";
}

// A key that is left out has the default of Hugging Face's ViTConfig and BertConfig.
FlagValues sizes_of_transformer(const json& config) {
  const auto type = value_of<Text>(config, "model_type", is_of_bert(config) ? "bert" : "vit");
  if (type != "vit" && !is_of_bert(config)) {
    throw bad_input(
        "its model_type is {}. Of Hugging Face's models, take a vit, bert or megatron-bert; or one "
        "of timm's",
        type);
  }
  FlagValues sizes{{"--model", {"model_type", type}},
                   {"--num-layers", numbers_of(config, "num_hidden_layers", 12)},
                   {"--hidden-size", numbers_of(config, "hidden_size", 768)},
                   {"--num-attention-heads", numbers_of(config, "num_attention_heads", 12)},
                   {"--ffn-hidden-size", numbers_of(config, "intermediate_size", 3072)},
                   {"--layer-norm-eps", numbers_of(config, "layer_norm_eps", 1e-12)},
                   {"--hidden-act", word_of(config, "hidden_act", "gelu")}};
  if (type == "vit") {
    sizes.insert(
        {{"--patch-size", numbers_of(config, "patch_size", 16)},
         {"--image-size", numbers_of(config, "image_size", 224)},
         {"--no-qkv-bias", {"qkv_bias", value_of(config, "qkv_bias", true) ? "false" : "true"}}});
    return sizes;
  }
  const json only{{"position_embedding_type", "absolute"},
                  {"tie_word_embeddings", true},
                  {"is_decoder", false},
                  {"type_vocab_size", 2}};
  for (const auto& [key, value] : only.items()) {
    if (config.value(key, value) != value)
      throw bad_input("its {} is not {}, which alone is offered", key, value.dump());
  }
  sizes.insert({{"--vocab-size", numbers_of(config, "vocab_size", 30522)},
                {"--max-position-embeddings", numbers_of(config, "max_position_embeddings", 512)}});
  return sizes;
}

FlagValues dropouts_of_bert(const json& config) {
  return {{"--hidden-dropout", real_of(config, "hidden_dropout_prob", 0.1)},
          {"--attention-dropout", real_of(config, "attention_probs_dropout_prob", 0.1)}};
}

// The key, if the config asks for any.
const char* dropout_in(const json& config) {
  for (const char* key : {"hidden_dropout_prob", "attention_probs_dropout_prob"}) {
    if (value_of(config, key, 0.0) != 0) return key;
  }
  return nullptr;
}

Described describe_vit(const json& config) {
  Described vit{sizes_of_transformer(config), {value_of(config, "num_channels", 3), 0, 0}};
  if (vit.input[0] != 1 && vit.input[0] != 3) throw bad_input("its num_channels is not 1 or 3");
  const json labels = config.value("id2label", json::object());
  vit.values["--classes"] = labels.empty() ? numbers_of(config, "num_labels", 2)
                                           : KeyValue{"id2label", std::to_string(labels.size())};
  under_key("id2label", [&] {
    const bool are_named = !labels.empty() && labels.at("0") != "LABEL_0";
    for (size_t i = 0; are_named && i < labels.size(); ++i)
      vit.class_names.push_back(labels.at(std::to_string(i)));
  });
  return vit;
}

// Of a ViTImageProcessor, which squashes.
FlagValues describe_preprocessor(const json& config, const Options& typed) {
  const int filter = value_of(config, "resample", 2);
  if (filter != 2 && filter != 3 && !typed.given.contains("--interpolation"))
    throw bad_input("its resample is neither bilinear nor bicubic. Give an --interpolation");
  if (config.contains("do_center_crop") && config["do_center_crop"] == true &&
      !typed.given.contains("--crop-pct"))
    throw bad_input("its do_center_crop is not offered. Give a --crop-pct for timm's centre crop");
  const double scale = value_of(config, "do_rescale", true)
                           ? 255 * value_of(config, "rescale_factor", 1 / 255.0)
                           : 255;
  const auto rescaled = [&](const char* key, double unnormalised) {
    Doubles values{unnormalised};
    if (value_of(config, "do_normalize", true)) {
      values = config.value(key, json()).is_array() ? value_of<Doubles>(config, key)
                                                    : Doubles{value_of(config, key, 0.5)};
    }
    for (double& value : values) value /= scale;
    return KeyValue{key, fmt::format("{}", fmt::join(values, ","))};
  };
  return {{"--mean", rescaled("image_mean", 0)},
          {"--std", rescaled("image_std", 1)},
          {"--interpolation", {"resample", filter == 3 ? "bicubic" : "bilinear"}}};
}

// Any error of use() names the file.
void with_json(const fs::path& path, const std::function<void(const json&)>& use) {
  const OpenFile file = open_file(path);
  try {
    if (file.size > 20'000'000) throw bad_input("it is over the limit of 20 MB");
    const json fields = json::parse(file.text(0, file.size));
    if (!fields.is_object())
      throw bad_input("it is no JSON object. Use the file that timm or transformers wrote");
    use(fields);
  } catch (const json::exception& error) {
    throw bad_input("cannot use {}: {}.", printable(path.string()), printable(cause_of(error)));
  } catch (const Error& error) {
    throw bad_input("cannot use {}: {}.", printable(path.string()), printable(error.what()));
  }
}

bool is_of_hugging_face(const json& config) {
  return config.contains("model_type") || config.contains("hidden_size");
}

// A folder, or a model on the hub.
class ModelFiles {
 public:
  explicit ModelFiles(std::string name) : name_(std::move(name)) {}

  bool is_remote() const { return is_on_hub(name_); }

  bool may_have(const std::string& file) const {
    std::error_code unreadable;
    return is_on_hub(name_) || fs::exists(fs::path(name_) / file, unreadable);
  }

  fs::path first_of(const Texts& files) const {
    if (is_on_hub(name_)) return hub_file(name_, files);
    for (const std::string& file : files) {
      if (may_have(file)) return fs::path(name_) / file;
    }
    throw bad_input(
        "the folder {} has no {}. Name a file of weights, or a folder with config.json and "
        "model.safetensors.",
        printable(name_), files[0]);
  }

 private:
  std::string name_;
};

// transformers 5 saves no vocab.txt.
std::string vocabulary_of_tokenizer(const json& tokenizer) {
  const json& ids = tokenizer.at("model").at("vocab");
  Texts tokens(ids.size());
  for (const auto& [token, id] : ids.items()) {
    if (id.get<size_t>() >= tokens.size())
      throw bad_input("its ids have gaps. Give a --vocab-file");
    tokens[id.get<size_t>()] = token;
  }
  return fmt::format("{}\n", fmt::join(tokens, "\n"));
}

// Some of the hub's models have no tokenizer_config.json, so it is asked only for a cased one's.
void read_tokenizer(const ModelFiles& files, const Options& typed, ModelDescription& description) {
  if (files.is_remote() && !typed.vocab_file.empty()) return;
  if (files.may_have("vocab.txt")) {
    description.vocabulary = read_vocabulary(files.first_of({"vocab.txt"}));
  } else if (files.may_have("tokenizer.json")) {
    with_json(files.first_of({"tokenizer.json"}), [&](const json& tokenizer) {
      description.vocabulary =
          under_key("model.vocab", [&] { return vocabulary_of_tokenizer(tokenizer); });
    });
  }
  if (!files.may_have("tokenizer_config.json") || typed.given.contains("--tokenizer-type") ||
      (files.is_remote() && !WordPiece(description.vocabulary, true).has_capitals()))
    return;
  with_json(files.first_of({"tokenizer_config.json"}), [&](const json& config) {
    const bool lowers = value_of(config, "do_lower_case", true);
    if (config.value("strip_accents", json()) == !lowers ||
        !value_of(config, "tokenize_chinese_chars", true))
      throw bad_input(
          "its strip_accents or tokenize_chinese_chars is not offered. To do without, give a "
          "--tokenizer-type");
    description.tokenizer_type = lowers ? "BertWordPieceLowerCase" : "BertWordPieceCase";
  });
}

// Also gives what the user should know.
ModelDescription read_description(const ModelFiles& files, const Options& typed, Texts& warnings) {
  Options options;
  ModelDescription& description = options.description;
  description.dataset = typed.description.dataset;
  bool has_preprocessor = false;
  with_json(files.first_of({"config.json"}), [&](const json& config) {
    has_preprocessor = !config.contains("architecture");
    if (has_preprocessor && !is_of_hugging_face(config)) {
      throw bad_input(
          "it names no `architecture`, as timm's do, and no `model_type`. Take one of timm's "
          "models, such as hf-hub:timm/resnet50.a1_in1k, or a ViT or BERT of Hugging Face's");
    }
    if (is_of_bert(config)) {
      for (const auto& [flag, value] : dropouts_of_bert(config)) {
        if (value.text != "0.1" && typed.command == Command::train && !typed.given.contains(flag))
          warnings.push_back(fmt::format(
              "training takes a dropout of 0.1. For its config's, give {} {}", flag, value.text));
      }
      return Described{sizes_of_transformer(config)}.set_in(options, typed);
    }
    const Described described =
        has_preprocessor ? describe_vit(config) : describe_timm(config, typed);
    // The size that it was trained on counts, whatever is typed.
    Options others = typed;
    others.given.erase("--image-size");
    described.set_in(options, others);
    description.input = {described.input[0], description.image_size[0], description.image_size[1]};
    if (std::ssize(described.class_names) == description.classes)
      description.class_names = described.class_names;
    if (const char* key = dropout_in(config); key != nullptr && typed.command == Command::train)
      warnings.push_back(fmt::format("its {} is not applied. For a ViT there is --drop-path", key));
  });
  if (reads_text(description)) {
    read_tokenizer(files, typed, description);
    return description;
  }
  if (!has_preprocessor || (typed.given.contains("--mean") && typed.given.contains("--std")))
    return description;
  if (files.may_have("preprocessor_config.json")) {
    with_json(files.first_of({"preprocessor_config.json"}), [&](const json& config) {
      Described{describe_preprocessor(config, typed)}.set_in(options, typed);
    });
  } else {
    warnings.emplace_back(
        "it has no preprocessor_config.json, so --mean and --std are 0.5 unless given");
  }
  return description;
}

}  // namespace

ModelSource find_model(const std::string& name, const Options& options) {
  std::error_code unreadable;
  if (!is_on_hub(name) && !fs::is_directory(name, unreadable)) return {name};
  const ModelFiles files(name);
  // A model that cannot be used is refused before its weights come, and they may bring a newer
  // revision with them.
  ModelSource source;
  read_description(files, options, source.warnings);
  source = {files.first_of({"model.safetensors", "pytorch_model.bin"})};
  source.description = read_description(files, options, source.warnings);
  return source;
}

void take_sizes_from_folder(Options& options) {
  const fs::path path = fs::path(options.description.model) / "config.json";
  if (std::ranges::count(model_names(), options.description.model) > 0) return;
  with_json(path, [&](const json& config) {
    if (!is_of_hugging_face(config)) {
      throw bad_input(
          "it has no `model_type` or `hidden_size`, as Hugging Face's have. For a pretrained "
          "model's folder, use --init");
    }
    Described sizes{sizes_of_transformer(config)};
    if (is_of_bert(config)) {
      sizes.values.merge(dropouts_of_bert(config));
      if (const fs::path own = path.parent_path() / "vocab.txt"; fs::exists(own))
        sizes.values["--vocab-file"] = {"vocabulary", own};
    } else if (const char* key = dropout_in(config)) {
      throw bad_input("its {} is not offered. Make it 0; for a ViT there is --drop-path", key);
    }
    if (!config.contains("layer_norm_eps") && !options.description.model_type.empty())
      sizes.values.erase("--layer-norm-eps");
    sizes.set_in(options, Options(options));
  });
}

}  // namespace ddp
