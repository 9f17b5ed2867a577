#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace ddp {

// What commas part, without the blanks round it.
std::vector<std::string> items_of(const std::string& list);

// Removes the first line, and returns it without its line feed.
std::string_view take_line(std::string_view& text);

// Makes a line feed of each carriage return that has none after it, as old Macs end their lines.
void mend_line_ends(std::string& text);

std::string lower_case(std::string_view text);

// With U+FFFD for bytes that are not UTF-8, as in names from older systems.
std::string valid_utf8(const std::string& text);

bool is_utf8(std::string_view text);

// On one line and harmless to a terminal: control codes, and bytes that are not UTF-8, as \x1b.
std::string printable(std::string_view text);

// With *** for the user, the password and the query of each URL, which may all be secret.
std::string without_secrets(std::string_view text);

// For a message: the first few, each printable, and how many more there are.
std::string some_of(const std::vector<std::string>& names);

// Empty if the label is not there.
std::string word_after(const std::string& text, const std::string& label);

// As people count: "img2" comes before "img10".
bool in_natural_order(const std::string& a, const std::string& b);

// The candidate that `typed` is a slip for; empty if none is close.
std::string nearest_word(const std::string& typed, const std::vector<std::string>& candidates);

}  // namespace ddp
