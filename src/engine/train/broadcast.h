#pragma once

#include "engine/dist/world.h"
#include "engine/nn/model.h"

namespace ddp {

// Gives every rank rank 0's values of an array in backend memory, a piece at a time.
inline void broadcast(World& world, Backend& backend, std::span<float> array) {
  constexpr size_t kPiece = 1 << 18;
  for (size_t first = 0; world.size() > 1 && first < array.size(); first += kPiece) {
    std::string bytes(std::min(kPiece, array.size() - first) * sizeof(float), '\0');
    if (world.is_root()) backend.download(bytes.data(), &array[first], bytes.size());
    world.broadcast(bytes);
    if (!world.is_root()) backend.upload(&array[first], bytes.data(), bytes.size());
  }
}

// Its parameters and buffers, as DDP does when it starts.
inline void broadcast(World& world, Backend& backend, Model& model) {
  for (const std::span<float> array : model.arrays()) broadcast(world, backend, array);
  model.refresh_bf16_copies();
}

}  // namespace ddp
