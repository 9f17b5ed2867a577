// The parsers written here, for libFuzzer (`make fuzz`) and for unit/mutation_test.cpp.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

namespace ddp {

struct Parser {
  std::vector<std::string> valid_inputs;

  // Reads all that it has parsed. It may throw an Error of bad input, and nothing else.
  std::function<void(const std::string&)> parse;
};

std::map<std::string, Parser> parsers();

}  // namespace ddp
