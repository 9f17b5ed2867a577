// The engine knows no program's flags. So where a message could name one, it takes that part from
// this list, and a program may say it in its own words by a Wording (error.h). An entry is a format
// for the values that its comment names, and no two have the same text.
#pragma once

#include <string_view>

namespace ddp {

struct Advice {
  std::string_view plain;
};

namespace advice {

// Memory and GPUs
constexpr Advice kMoreMemory{"Give the job more memory."};
constexpr Advice kSmallerBatch{"Use a smaller batch."};
constexpr Advice kSmallerFeed{"Use a smaller batch, or smaller samples."};
constexpr Advice kSmallerDataSet{"That is for the data set: use a smaller one."};
constexpr Advice kDebugCudnn{"{}; a smaller batch may help."};  // how to learn the cause
constexpr Advice kUseFp32{"Train in fp32."};

// Layers

// Launchers and the network

// Training

}  // namespace advice
}  // namespace ddp
