// What the readers of timm's and transformers' JSON files share. Their errors continue
// "cannot use FILE: ".
#pragma once

#include <map>
#include <nlohmann/json.hpp>
#include <optional>

#include "app/settings/settings.h"
#include "engine/core/error.h"
#include "engine/core/files.h"

namespace ddp {

using Json = nlohmann::json;

// Hands the file's object to use(). Any error of that names the file.
void with_json(const fs::path& path, const std::function<void(const Json&)>& use);

std::string cause_of(const Json::exception& error);

// The library's errors name a value's type, and not its key.
template <class Read>
auto under_key(const char* key, const Read& read) try {
  return read();
} catch (const Json::exception& error) {
  throw bad_input("its {}: {}", key, cause_of(error));
}

template <class T>
T value_of(const Json& config, const char* key) {
  return under_key(key, [&] { return config.at(key).get<T>(); });
}

template <class T>
T value_of(const Json& config, const char* key, const T& otherwise) {
  return config.contains(key) ? value_of<T>(config, key) : otherwise;
}

// The object under that key, or an empty one.
Json object_at(const Json& config, const char* key);

// For objects in which Python's None stands for a key's default.
Json without_nulls(Json object);

// One number or a list.
Doubles reals_of(const Json& config, const char* key);

// A height and a width, from one number, a list or a dictionary.
Ints sides_of(const Json& config, const char* key);

// From a list, or a dictionary by number. Empty where they are only placeholders.
Texts class_names_of(const Json& config, const char* key, size_t classes);

struct KeyValue {
  const char* key;
  std::string text;  // as its flag takes it
};
using FlagValues = std::map<Flag, KeyValue>;

// One number or a list. Anything else is left for the flag to refuse.
KeyValue numbers_of(const Json& config, const char* key, std::optional<double> otherwise = {});
KeyValue real_of(const Json& config, const char* key, double otherwise);
KeyValue word_of(const Json& config, const char* key, const Text& otherwise = "");
KeyValue image_size_of(const char* key, const Ints& sides);
KeyValue patch_size_of(const Json& config, int otherwise);

// A mean or a std, as one number or one for each channel.
KeyValue per_channel(const char* key, Doubles values, int channels);

// What a config says of a model for images.
struct ImageConfig {
  FlagValues values;
  int channels = 3;
  Texts class_names{};
  Texts warnings{};
};

}  // namespace ddp
