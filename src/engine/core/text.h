#pragma once

#include <string>
#include <string_view>

namespace ddp {

// With *** for the user, the password and the query of each URL, which may all be secret.
std::string without_secrets(std::string_view text);

// Without any of `blanks` at either end.
std::string_view trimmed(std::string_view text, std::string_view blanks = " \t\r\n");

// The first word after `label`. Empty if the label is not there.
std::string word_after(const std::string& text, const std::string& label);

// As people count: "img2" comes before "img10".
bool in_natural_order(const std::string& a, const std::string& b);

}  // namespace ddp
