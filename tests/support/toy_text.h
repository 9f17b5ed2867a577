// A vocabulary of 45 tokens, and text in which a word can be told from its neighbours.
#pragma once

#include <fmt/format.h>

#include <random>
#include <string>

namespace ddp {

inline std::string toy_vocabulary() {
  std::string lines = "[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\n.\n##s\n##ing\n";
  for (int i = 8; i < 45; ++i) lines += fmt::format("w{}\n", i);  // its id is its number
  return lines;
}

// Each document repeats three words, and the first is most of it.
inline std::string toy_text(int documents) {
  std::mt19937 random(1);
  std::string text;
  for (int d = 0; d < documents; ++d, text += '\n') {
    for (unsigned s = 2 + random() % 6; s > 0; --s, text += ".\n") {
      for (unsigned w = 2 + random() % 5; w > 0; --w)
        text += fmt::format("w{}{} ", 8 + d % 5 + (random() % 4 == 0 ? 5 + random() % 2 : 0),
                            random() % 4 == 0 ? "s" : "");
    }
  }
  return text;
}

}  // namespace ddp
