#include "app/model_files/json_config.h"

#include <algorithm>
#include <charconv>

#include "app/util/strings.h"
#include "app/util/text_file.h"
#include "engine/core/json.h"

namespace ddp {

void with_json(const fs::path& path, const std::function<void(const Json&)>& use) {
  const std::string text = read_text(path, 50'000'000);
  try {
    if (text.starts_with("version https://git-lfs"))
      throw bad_input("it is a Git LFS pointer. Run `git lfs pull` beside it");
    const Json fields = parse_json(text);
    if (!fields.is_object())
      throw bad_input("it is no JSON object. Use the file that timm or transformers wrote");
    use(fields);
  } catch (const Json::exception& error) {
    throw bad_input("cannot use {}: {}.", printable(path.string()), printable(cause_of(error)));
  } catch (const Error& error) {
    throw bad_input("cannot use {}: {}.", printable(path.string()), printable(error.what()));
  }
}

std::string cause_of(const Json::exception& error) {
  const std::string_view cause = error.what();
  return fmt::format("{}. Use the file that timm or transformers wrote, in UTF-8",
                     cause.substr(cause.find(' ') + 1, 200));
}

Json object_at(const Json& config, const char* key) {
  if (!config.contains(key) || config[key].is_null()) return Json::object();
  return value_of<Json::object_t>(config, key);
}

Json without_nulls(Json object) {
  std::erase_if(object.get_ref<Json::object_t&>(),
                [](const auto& entry) { return entry.second.is_null(); });
  return object;
}

Doubles reals_of(const Json& config, const char* key) {
  return config.at(key).is_array() ? value_of<Doubles>(config, key)
                                   : Doubles{value_of<double>(config, key)};
}

Ints sides_of(const Json& config, const char* key) {
  const auto size = value_of<Json>(config, key);
  Ints sides = under_key(key, [&] {
    if (size.is_object()) return Ints{size.at("height").get<int>(), size.at("width").get<int>()};
    return size.is_array() ? size.get<Ints>() : Ints(2, size.get<int>());
  });
  if (sides.size() != 2 || std::min(sides[0], sides[1]) < 1)
    throw bad_input("its {} is not a height and a width", key);
  return sides;
}

Texts class_names_of(const Json& config, const char* key, size_t classes) {
  const Json& labels = config.at(key);
  if (!labels.is_structured()) throw bad_input("its {} is no list or dictionary", key);
  Texts names(classes);
  for (size_t i = 0; i < classes; ++i) names[i] = std::to_string(i);  // a dictionary may have gaps
  bool are_placeholders = true;
  for (const auto& item : labels.items()) {
    const std::string& number = item.key();
    size_t label = classes;
    const char* end = std::from_chars(number.data(), number.data() + number.size(), label).ptr;
    if (label >= classes || *end != 0)
      throw bad_input("its {} names a class {}, but they go from 0 to {}", key, number,
                      classes - 1);
    names[label] = item.value().is_string() ? item.value().get<Text>() : item.value().dump();
    are_placeholders = are_placeholders && names[label] == "LABEL_" + number;
  }
  return are_placeholders ? Texts() : names;
}

KeyValue numbers_of(const Json& config, const char* key, std::optional<double> otherwise) {
  if (otherwise && !config.contains(key)) return {key, fmt::format("{}", *otherwise)};
  const auto value = value_of<Json>(config, key);
  return {key, value.is_array() ? fmt::format("{}", fmt::join(value_of<Doubles>(config, key), ","))
                                : value.dump()};
}

KeyValue real_of(const Json& config, const char* key, double otherwise) {
  return {key, fmt::format("{}", value_of(config, key, otherwise))};
}

KeyValue word_of(const Json& config, const char* key, const Text& otherwise) {
  return {key, value_of(config, key, otherwise)};
}

KeyValue image_size_of(const char* key, const Ints& sides) {
  return {key, fmt::format("{}", fmt::join(sides, "x"))};
}

KeyValue patch_size_of(const Json& config, int otherwise) {
  const Ints sides =
      config.contains("patch_size") ? sides_of(config, "patch_size") : Ints(2, otherwise);
  if (sides[0] != sides[1]) throw bad_input("its patch_size is not square, which alone is offered");
  return {"patch_size", std::to_string(sides[0])};
}

KeyValue per_channel(const char* key, Doubles values, int channels) {
  if (std::ssize(values) != channels) {
    if (values.empty() || std::ranges::count(values, values[0]) != std::ssize(values)) {
      throw bad_input(
          "its {} has {} numbers, and the model's channels are {}. Give --mean and --std", key,
          values.size(), channels);
    }
    values.resize(1);
  }
  return {key, fmt::format("{}", fmt::join(values, ","))};
}

}  // namespace ddp
