// The settings as plain fields. settings.inc has one row for each.
#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

namespace ddp {

using Text = std::string;
using Texts = std::vector<std::string>;
using Ints = std::vector<int>;
using Doubles = std::vector<double>;

// Stands for the name of a data set where the files were the user's own.
constexpr const char* kOwnData = "own";

#define GROUP(title)
#define FIELD(type, name, initial, ...) type name = initial;

struct ModelDescription {
#define MODEL FIELD
#define RECIPE(...)
#define RUN(...)
#include "app/settings/settings.inc"

  std::string name_of(int label) const {
    return label < std::ssize(class_names) ? class_names[label] : std::to_string(label);
  }
};

struct Recipe {
#define MODEL(...)
#define RECIPE FIELD
#define RUN(...)
#include "app/settings/settings.inc"

  bool crops_and_resizes() const { return augment.starts_with("rrc"); }
  bool mixes() const { return mixup != 0 || cutmix != 0; }

  bool operator==(const Recipe&) const = default;
};

enum class Command { train, eval, download, check, predict, tokenize, launch, help };

inline const char* name_of(Command command) {
  constexpr std::array kNames{"train",   "eval",     "download", "check",
                              "predict", "tokenize", "launch"};
  return kNames.at(static_cast<size_t>(command));
}

struct Options {
  ModelDescription description{};
  Recipe recipe{};
#define MODEL(...)
#define RECIPE(...)
#define RUN FIELD
#include "app/settings/settings.inc"

  // Sets of flags, such as "--data-dir".
  std::set<std::string> given{};    // by the command line or --config
  std::set<std::string> derived{};  // of those, the ones that a run worked out for its recipe.toml
  std::set<std::string> chosen{};   // of the rest, the ones that ask for more than a default
  bool repeats_own_data = false;    // --config is the recipe of a run on the user's own files
  bool is_trial = false;            // for `check`: training ends after a step, and writes nothing
  Command command = Command::train;
  Texts operands{};     // predict's images or texts, or the flags that launch hands on
  Text command_line{};  // as the user typed it
  Text help{};          // what Command::help prints

  // Whether gradients go by a reduce-scatter of our own, and not by a library's all-reduce.
  bool scatters() const {
    return recipe.reproducible || shard_optimizer || recipe.grad_dtype == "bf16";
  }
};

#undef GROUP
#undef FIELD

}  // namespace ddp
