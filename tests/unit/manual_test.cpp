// The manual's tables of flags come from src/app/settings/settings.inc. UPDATE_MANUAL=1 writes them
// anew.
#include <fmt/format.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <regex>

#include "app/settings/table.h"
#include "engine/core/files.h"

namespace ddp {
namespace {

std::string manual_row(const Setting& setting) {
  std::string flag = fmt::format("`{}`", setting.flag());
  if (setting.alias != nullptr)
    flag += fmt::format(" (`{}`)", fmt::join(setting.aliases(), "`, `"));
  if (setting.is(kRare)) flag += " †";

  std::string initial = setting.has_value({}) ? setting.text({}) : "";
  if (setting.is_switch())
    initial = initial == "true" ? "on" : "off";
  else if (!initial.empty())
    initial = "`" + initial + "`";

  static const std::regex kFlag("--[a-z][a-z_-]*");
  std::string meaning = std::regex_replace(setting.help, kFlag, "`$&`");
  const Texts& choices = setting.accepted.choices;
  if (!choices.empty()) meaning += fmt::format(". One of `{}`", fmt::join(choices, "`, `"));
  return fmt::format("| {} | {} | {} |\n", flag, initial, meaning);
}

std::string manual_tables() {
  std::string tables;
  std::string group;
  for (const Setting& setting : all_flags()) {
    if (group != setting.group) {
      group = setting.group;
      tables += fmt::format("\n### {}\n\n| flag | default | meaning |\n|---|---|---|\n", group);
    }
    tables += manual_row(setting);
  }
  return tables + "\n";
}

TEST(Manual, ListsTheFlagsOfTheSettingsTable) {
  const fs::path path = fs::path(DDP_TESTS_DIR).parent_path() / "docs/flags.md";
  const std::string opening =
      "<!-- Made from src/app/settings/settings.inc, as code.md describes. -->\n";
  const std::string page = read_file(path);
  ASSERT_NE(page.find(opening), std::string::npos);
  const size_t begin = page.find(opening) + opening.size();
  const size_t end = page.find("<!-- End of what is made. -->", begin);
  ASSERT_NE(end, std::string::npos);

  const char* update = std::getenv("UPDATE_MANUAL");
  if (update != nullptr && update == std::string("1")) {
    return write_file(path, page.substr(0, begin) + manual_tables() + page.substr(end));
  }
  EXPECT_EQ(page.substr(begin, end - begin), manual_tables())
      << "Run this test with UPDATE_MANUAL=1 to rewrite " << path;
}

}  // namespace
}  // namespace ddp
