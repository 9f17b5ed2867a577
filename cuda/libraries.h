#pragma once

#include <string>

namespace ddp::cuda {

enum class Library { cublas, cudnn, nccl };

// Loads it if need be. Throws, with the fix, where that fails.
std::string loaded_file(Library library);

}  // namespace ddp::cuda
