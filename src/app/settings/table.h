// The rows of settings.inc at run time, for all that reads or writes settings by their names.
#pragma once

#include <functional>
#include <variant>

#include "app/settings/settings.h"

namespace ddp {

constexpr const char* kRanksGroup = "Ranks";
constexpr const char* kLaunchGroup = "For launch";

enum Trait {
  kNoFlag = 1,    // the user cannot give it
  kRare = 2,      // only --help-all lists it
  kList = 4,      // a config file may give it as an array, although it is one text
  kRepeated = 8,  // recipe.toml has it if it was given: it can change the rounding or the files
  kFreeOnResume = 16,  // a resume may change it, unlike the rest of the model and the recipe
  kAllRanks = 32,      // it decides which collectives a rank calls, so all must have the same
  kAllOrNoRanks = 64,  // all ranks must have it, or none
  kPair = 128,         // its two numbers may be two words, as timm takes them
  kOfImages = 256,     // a model of text has no use for it
  kNotForText = 512,   // training on text even refuses it, as it would have changed the result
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

// One row.
struct Setting {
  enum Part { model, recipe, run };

  template <class T>
  using Field = T& (*)(Settings&);

  Flag key;
  Part part;
  const char* group;
  const char* name;  // of its field
  std::variant<Field<bool>, Field<int>, Field<int64_t>, Field<uint64_t>, Field<double>, Field<Text>,
               Field<Ints>, Field<Doubles>, Field<Texts>>
      field;
  Accepted accepted;
  const char* help;
  int traits = 0;
  const char* alias = nullptr;  // or several, with commas

  std::string flag() const;  // such as --batch-size
  Texts aliases() const;     // as flags
  bool is(Trait trait) const { return (traits & trait) != 0; }
  bool is_in(std::string_view title) const { return group == title; }

  // A flag is for training, unless its row says more. A model's flags are for all that load one.
  bool is_read_by(Command command) const {
    if (is_in(kRanksGroup) || key == Flag::config) return true;
    if (command == Command::train) return !is(kNotInTraining);
    if (command == Command::check) return !is(kNotInTraining) || is(kInCheck);
    if (command == Command::tokenize) return is(kInTokenize);
    if (part == model) return true;
    return is(command == Command::eval      ? kInEval
              : command == Command::predict ? kInPredict
                                            : kInDownload);
  }

  template <class T>
  bool holds() const {
    return std::holds_alternative<Field<T>>(field);
  }
  bool is_switch() const { return holds<bool>(); }

  // Calls use() with the row's field of these settings, which is const if they are.
  template <class Use>
  auto visit(Settings& settings, const Use& use) const {
    return std::visit([&](auto field_of) { return use(field_of(settings)); }, field);
  }
  template <class Use>
  auto visit(const Settings& settings, const Use& use) const {
    return visit(const_cast<Settings&>(settings), [&](const auto& value) { return use(value); });
  }

  // A value is written as it is typed after the flag. A list of texts gains one item each time.
  void set(Settings& settings, const std::string& text) const;
  std::string text(const Settings& settings) const;

  // Whether the flag could have given it its value.
  bool has_value(const Settings& settings) const;
  bool is_default(const Settings& settings) const { return text(settings) == text({}); }
};

const std::vector<Setting>& all_settings();
const std::vector<Setting>& all_flags();  // those without kNoFlag

inline const Setting& row_of(Flag flag) { return all_settings()[static_cast<size_t>(flag)]; }

// Such as "--mean, --std".
std::string names_of(const std::vector<Flag>& flags);

Texts model_names();
bool reads_text(const ModelDescription& description);

// Whether it is linear, mlp or cnn.
bool is_for_mnist(const ModelDescription& description);

// Where only other models than this one take the flag, those; else none.
Texts only_for(const std::string& flag, const std::string& model);

// Sets those that the user has not given. The values are written as on the command line.
void take_defaults(Settings& settings, const std::map<std::string, std::string>& by_flag);

// Empties the sizes that only other models take.
void drop_idle_settings(ModelDescription& description);

// The flags that would make this model smaller, as "--a or --b".
std::string size_flags_of(const ModelDescription& description);

// Refuses settings that contradict each other.
void check_recipe(const Recipe& recipe);

}  // namespace ddp
