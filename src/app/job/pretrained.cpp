#include "app/job/pretrained.h"

#include <algorithm>

#include "app/model_files/model_configs.h"
#include "app/output/output_folder.h"
#include "app/output/weights_file.h"
#include "app/settings/table.h"
#include "app/util/strings.h"
#include "engine/core/log.h"

namespace ddp {
namespace {

// Each value is set as its flag would be, and so gets that flag's checks. What the user has given
// in `typed` is left out, but for the model and its classes.
void set_flags(const FlagValues& values, Settings& settings, const Settings& typed) {
  for (const auto& [flag, value] : values) {
    if (typed.is_given(flag) && flag != Flag::model && flag != Flag::classes) continue;
    try {
      row_of(flag).set(settings, value.text);
    } catch (const Error& error) {
      throw bad_input("its {}, as {}", value.key, error.what());
    }
    settings.origins[flag] = Origin::model_folder;
  }
}

void take_bert_config(const Json& config, const Settings& typed, Settings& own,
                      ModelSource& source) {
  for (const auto& [flag, value] : dropouts_of_bert(config)) {
    if (value.text == "0.1" || !typed.trains() || typed.is_given(flag)) continue;
    source.warnings.push_back(
        fmt::format("training takes a dropout of 0.1. For its config's, give {} {}",
                    row_of(flag).flag(), value.text));
  }
  set_flags(sizes_of_transformer(config), own, typed);
}

void take_image_config(const ImageConfig& config, const Settings& typed, Settings& own,
                       ModelSource& source) {
  // The size that it was trained on counts, whatever is typed.
  Settings others = typed;
  others.origins.erase(Flag::image_size);
  set_flags(config.values, own, others);
  ModelDescription& description = own.description;
  description.input = {config.channels, description.image_size[0], description.image_size[1]};
  description.class_names = config.class_names;
  source.warnings = config.warnings;
}

// Returns whether there is one. A processor of transformers 5 keeps it within its own file.
bool take_preprocessor(ModelFolder& folder, const Settings& typed, Settings& own) {
  bool is_stated = false;
  const auto take = [&](const Json& config) {
    ModelDescription& description = own.description;
    set_flags(describe_preprocessor(config, description.input, typed), own, typed);
    std::ranges::copy(description.image_size, &description.input[1]);
    is_stated = true;
  };
  if (const auto path = folder.find({"preprocessor_config.json"})) {
    with_json(*path, take);
  } else if (const auto outer = folder.find({"processor_config.json"})) {
    with_json(*outer, [&](const Json& config) {
      if (config.contains("image_processor")) take(object_at(config, "image_processor"));
    });
  }
  return is_stated;
}

// The folder's vocab.txt comes with the rules that its tokenizer's files state.
void take_tokenizer_from(const fs::path& folder, Settings& settings) {
  if (settings.is_given(Flag::vocab_file) || !fs::exists(folder / "vocab.txt")) return;
  FlagValues values{{Flag::vocab_file, {"vocabulary", folder / "vocab.txt"}}};
  if (!settings.is_given(Flag::tokenizer_type)) {
    ModelFolder files(folder);
    const std::string type = read_tokenizer(files, settings).type;
    if (type == "BertWordPieceCase") values[Flag::tokenizer_type] = {"do_lower_case", type};
  }
  set_flags(values, settings, settings);
}

// Whether a run has been extended since it wrote its model. Until 0.4.0, that file had no step.
bool is_outdated(const fs::path& model, const fs::path& checkpoint) {
  const std::string step = peek_metadata(open_file(model))["step"];
  if (step.empty()) return fs::last_write_time(model) < fs::last_write_time(checkpoint);
  return checkpoint.filename() != fmt::format("checkpoint-{}.safetensors", step);
}

bool has_config_of_a_library(const fs::path& folder) {
  const fs::path path = folder / "config.json";
  const Json config =
      Json::parse(path_exists(path) ? read_file(path) : "{}", nullptr, /*allow_exceptions=*/false);
  if (!config.is_object()) return true;  // reading it says what is wrong
  return !config.contains(kWriterKey) &&
         (config.contains("architecture") || is_of_transformers(config));
}

// The file that stands for a run's folder. Empty for any other folder, and for a finished run whose
// config.json says more.
fs::path model_of_run(const fs::path& folder) {
  fs::path model = folder / "model.safetensors";
  const bool has_model = path_exists(model);
  if (has_model && !peek_metadata(open_file(model)).contains("description")) return {};
  const std::vector<fs::path> checkpoints = checkpoints_in(folder);
  if (checkpoints.empty() || (has_model && !is_outdated(model, checkpoints[0])))
    return has_model && !has_config_of_a_library(folder) ? model : fs::path();
  if (!peek_metadata(open_file(checkpoints.back())).contains("description") &&
      has_config_of_a_library(folder))
    return {};
  open_newest_checkpoint(folder, [&](const fs::path& path) {
    read_weights(path);
    model = path;
  });
  return model;
}

}  // namespace

ModelSource find_model(const std::string& name, const Settings& settings) {
  if (!is_on_hub(name) && !is_a_folder(name)) return {name};
  if (const fs::path file = is_on_hub(name) ? fs::path() : model_of_run(name); !file.empty()) {
    note("weights: {}", printable(file.string()));
    return {file};
  }
  ModelFolder folder(name);
  ModelSource source;
  Settings own;
  own.description.dataset = settings.description.dataset;
  bool is_timms = false;
  std::string weights;
  with_json(folder.config(), [&](const Json& config) {
    is_timms = config.contains("architecture");
    if (!is_timms && !is_of_transformers(config)) {
      throw bad_input(
          "it names no `architecture`, as timm's do, and no `model_type`. Take one of timm's "
          "models, such as hf-hub:timm/resnet50.a1_in1k, or a ViT or BERT of Hugging Face's");
    }
    weights = value_of<Text>(without_nulls(config), "transformers_weights", "");
    if (!weights.empty() && !is_plain_file_name(weights))
      throw bad_input("its transformers_weights is no file beside it");
    if (is_of_bert(config)) return take_bert_config(config, settings, own, source);
    take_image_config((is_timms ? describe_timm : describe_vit)(config, settings), settings, own,
                      source);
  });
  if (reads_text(own.description)) {
    const StatedTokenizer tokenizer = read_tokenizer(folder, settings);
    own.description.vocabulary = tokenizer.vocabulary;
    own.description.tokenizer_type = tokenizer.type;
    std::ranges::copy(tokenizer.warnings, std::back_inserter(source.warnings));
  } else if (!is_timms && !take_preprocessor(folder, settings, own) &&
             !(settings.is_given(Flag::mean) && settings.is_given(Flag::std))) {
    source.warnings.emplace_back(
        "it has no preprocessor_config.json, so --mean and --std are ViTImageProcessor's 0.5 "
        "unless given");
  }
  source.description = own.description;
  // These come last, so that a model that cannot be used is refused before they are downloaded.
  source.weights = folder.weights(weights);
  if (!folder.warning().empty()) source.warnings.push_back(folder.warning());
  return source;
}

bool names_folder(const std::string& model) {
  return !model.empty() && std::ranges::count(model_names(), model) == 0;
}

void take_model_folder(Settings& settings) {
  if (!names_folder(settings.description.model)) return;
  const fs::path path = fs::path(settings.description.model) / "config.json";
  with_json(path, [&](const Json& config) {
    if (!is_of_transformers(config)) {
      throw bad_input(
          "it has no `model_type` or `hidden_size`, as Hugging Face's have. For a pretrained "
          "model's folder, use --init");
    }
    FlagValues sizes = sizes_of_transformer(config);
    if (is_of_bert(config)) {
      sizes.merge(dropouts_of_bert(config));
    } else if (const char* key = dropout_in(config)) {
      throw bad_input("its {} is not offered. Make it 0; for a ViT there is --drop-path", key);
    }
    if (!config.contains("layer_norm_eps") && !settings.description.model_type.empty())
      sizes.erase(Flag::layer_norm_eps);
    set_flags(sizes, settings, settings);
  });
  if (reads_text(settings.description)) take_tokenizer_from(path.parent_path(), settings);
}

}  // namespace ddp
