// Which files a --data-path means.
#pragma once

#include "engine/core/files.h"

namespace ddp {

struct TextSource {
  std::string prefix{};            // of a .bin and an .idx, if it means those
  std::vector<fs::path> files{};   // or else of raw text, in natural order
  std::vector<fs::path> unused{};  // what else in the folder could be data
};

// What a run has written, or will write into `output_dir`, is no text. Nor is the vocabulary.
TextSource find_raw_text(const fs::path& path, const fs::path& vocab_file,
                         const fs::path& output_dir);

// The same, unless the path is a corpus's prefix or one of its files, or a folder with a corpus.
TextSource find_text(const fs::path& path, const fs::path& vocab_file, const fs::path& output_dir);

}  // namespace ddp
