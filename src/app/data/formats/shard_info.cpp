#include "app/data/formats/shard_info.h"

#include <regex>

#include "engine/core/json.h"
#include "engine/core/text.h"

namespace ddp {
namespace {

constexpr size_t kMostShards = 1 << 20;
constexpr size_t kMostInfoBytes = 1 << 26;

// A range, as in train-{0000..0127}.tar, stands for a name with each of its numbers.
void add_filenames(const std::string& name, std::vector<std::string>& names) {
  static const std::regex kRange(R"(\{(\d{1,9})\.\.(\d{1,9})\})");
  std::smatch range;
  if (name.size() > 4096 || !std::regex_search(name, range, kRange)) {
    names.push_back(name);
    return;
  }
  for (int i = std::stoi(range[1]), last = std::stoi(range[2]); i <= last; ++i) {
    if (names.size() >= kMostShards) throw bad_input("it names over {} shards", kMostShards);
    names.push_back(
        fmt::format("{}{:0{}}{}", range.prefix().str(), i, range.length(1), range.suffix().str()));
  }
}

SplitInfo split_info_of(const std::string& name, const nlohmann::json& fields) {
  const auto read = [&](const char* key, const char* expected, const auto& take) {
    try {
      if (fields.contains(key) && !fields[key].is_null()) take(fields[key]);
    } catch (const nlohmann::json::type_error&) {
      throw bad_input("the {} of '{}' must be {}", key, name, expected);
    }
  };
  using Value = const nlohmann::json&;
  SplitInfo split{name};
  read("filenames", "a list of names", [&](Value list) {
    // A single string is iterated as a list of one.
    for (Value filename : list) add_filenames(filename.get<std::string>(), split.filenames);
  });
  read("shard_lengths", "a list of numbers", [&](Value list) { list.get_to(split.shard_lengths); });
  read("num_samples", "a number", [&](Value count) { split.num_samples = count.get<int64_t>(); });
  read("alt_label", "a name", [&](Value field) { field.get_to(split.alt_label); });
  if (split.shard_lengths.size() != split.filenames.size()) split.shard_lengths.clear();
  return split;
}

}  // namespace

std::vector<SplitInfo> parse_shard_info(std::string_view text, const File& file) try {
  if (text.size() > kMostInfoBytes) throw bad_input("it is over {} MiB", kMostInfoBytes >> 20);
  const nlohmann::json info = parse_json(text);
  std::vector<SplitInfo> splits;
  if (!info.contains("splits") || !info["splits"].is_object()) return splits;
  for (const auto& split : info["splits"].items())
    splits.push_back(split_info_of(split.key(), split.value()));
  return splits;
} catch (const std::exception& error) {
  throw bad_input("cannot use {}: {}. Correct it, or remove it.", file.shown(),
                  printable(error.what()));
}

}  // namespace ddp
