#include "app/data/class_order.h"

#include <fmt/format.h>
#include <utf8proc.h>

#include <algorithm>
#include <map>
#include <memory>

namespace ddp {
namespace {

constexpr const char* kDecimalDigits = "0123456789";

std::string case_folded(const std::string& name) {
  const std::unique_ptr<uint8_t, decltype(&std::free)> folded(
      utf8proc_NFKC_Casefold(reinterpret_cast<const uint8_t*>(name.c_str())), &std::free);
  return folded ? reinterpret_cast<const char*>(folded.get()) : name;
}

// These sort as timm's natural_key does: by letters without their case, and by numbers' values.
std::string timm_sort_key(const std::string& name) {
  const std::string text = case_folded(name);
  std::string key;
  for (size_t at = 0; at < text.size();) {
    const size_t number = std::min(text.find_first_of(kDecimalDigits, at), text.size());
    const size_t end = std::min(text.find_first_not_of(kDecimalDigits, number), text.size());
    key += text.substr(at, number - at);
    if (number < end) key += fmt::format("\1{:0>64}", text.substr(number, end - number));
    at = end;
  }
  return key;
}

}  // namespace

std::vector<std::string> in_class_order(std::vector<std::string> names, const std::string& order) {
  if (order == "natural") return names;
  std::multimap<std::string, std::string> sorted;
  for (const std::string& name : names)
    sorted.emplace(order == "timm" ? timm_sort_key(name) : name, name);
  names.clear();
  for (const auto& [key, name] : sorted) names.push_back(name);
  return names;
}

std::string folded_name(const std::string& name) {
  std::string folded = case_folded(name);
  std::ranges::replace_if(
      folded, [](char c) { return c == '_' || c == '-'; }, ' ');
  if (!folded.empty() && folded.find_first_not_of(kDecimalDigits) == std::string::npos)
    folded.erase(0, std::min(folded.find_first_not_of('0'), folded.size() - 1));
  return folded;
}

}  // namespace ddp
