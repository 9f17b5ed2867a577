// The rows of settings.inc at run time, for all that reads or writes settings by their names.
#pragma once

#include <functional>
#include <map>
#include <variant>

#include "app/settings/settings.h"

namespace ddp {

constexpr const char* kRanksGroup = "Ranks";
constexpr const char* kLaunchGroup = "For launch";

enum Trait {
  kNoFlag = 1,    // it comes from the data
  kRare = 2,      // only --help-all lists it
  kList = 4,      // a config file may give it as an array, although it is one text
  kRepeated = 8,  // recipe.toml has it if it was given: it can change the rounding or the files
  kFreeOnResume = 16,  // no other setting of the model or the recipe is
  kAllRanks = 32,      // it decides which collectives a rank calls, so all must have the same
  kAllOrNoRanks = 64,  // the same for whether it is given
  kPair = 128,         // its two numbers may be two words, as timm takes them
  kOfImages = 256,     // a model of text has no use for it
  kNotForText = 512,   // the same, and its training refuses it, as it would have changed the result
  kDecides = 1024,     // a run derives settings from it, although it is no part of the recipe

  // The commands that read it. Training reads all others, and a model's are read with the model.
  kNotInTraining = 1 << 11,
  kInEval = 1 << 12,
  kInPredict = 1 << 13,
  kInDownload = 1 << 14,
  kInTokenize = 1 << 15,
  kInCheck = 1 << 16,
};

// Which values a flag accepts.
struct Accepted {
  std::function<std::string(std::string)> check;  // returns the text in its plain form, or throws
  Texts choices{};
};

struct Setting {
  enum Part { model, recipe, run };

  Part part;
  const char* group;
  const char* name;  // of its field
  std::variant<bool*, int*, int64_t*, uint64_t*, double*, Text*, Ints*, Doubles*, Texts*> value;
  Accepted accepted;
  const char* help;
  int traits = 0;
  const char* alias = nullptr;  // or several, with commas

  std::string flag() const;  // such as --batch-size
  Texts aliases() const;     // as flags
  bool is(Trait trait) const { return (traits & trait) != 0; }
  bool is_switch() const { return std::holds_alternative<bool*>(value); }

  // As it is typed after the flag. Texts gain one item each time.
  void set(const std::string& text) const;
  std::string text() const;

  // Whether the flag could have given it its value.
  bool has_value() const;
};

// They point into `options`.
std::vector<Setting> settings_of(Options& options);
std::vector<Setting> flags_of(Options& options);

Texts model_names();
bool reads_text(const ModelDescription& description);

// Whether it is linear, mlp or cnn.
bool is_for_mnist(const ModelDescription& description);

// Where only other models than this one take the flag, those; else none.
Texts only_for(const std::string& flag, const std::string& model);

// For the flags that were not given.
void take_defaults(Options& options, const std::map<std::string, std::string>& by_flag);
void take_defaults_of_model(Options& options);

// Empties what only other models take.
void drop_idle_settings(ModelDescription& description);

// The flags that would make this model smaller, as "--a or --b".
std::string size_flags_of(const ModelDescription& description);

// Refuses settings that contradict each other.
void check_recipe(const Recipe& recipe);

}  // namespace ddp
