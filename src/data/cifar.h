#pragma once

#include <array>

#include "data/dataset.h"
#include "util/files.h"

namespace ddp {

// In the binary version each name ends in .bin.
constexpr std::array<std::string_view, 6> kCifarBatches{
    "data_batch_1", "data_batch_2", "data_batch_3", "data_batch_4", "data_batch_5", "test_batch"};

// CIFAR-10's binary or Python version, from a folder of its batches or from a .tar.gz.
Splits read_cifar(const fs::path& place);

}  // namespace ddp
