#pragma once

#include "engine/dist/world.h"
#include "engine/nn/model.h"

namespace ddp {

// Gives every rank the source's bytes in backend memory.
inline void broadcast_from(int source, World& world, Backend& backend, std::span<char> bytes) {
  constexpr size_t kPiece = 4 << 20;
  if (world.size() == 1 || bytes.empty()) return;
  if (backend.device() == "cpu") return world.broadcast_in_place(source, bytes);
  if (backend.broadcast(source, bytes.data(), bytes.size())) return;
  std::vector<char> piece;
  for (size_t first = 0; first < bytes.size(); first += kPiece) {
    piece.resize(std::min(kPiece, bytes.size() - first));
    if (world.rank() == source) backend.download(piece.data(), &bytes[first], piece.size());
    world.broadcast_in_place(source, piece);
    if (world.rank() != source) backend.upload(&bytes[first], piece.data(), piece.size());
  }
}

inline void broadcast(World& world, Backend& backend, std::span<float> array) {
  broadcast_from(0, world, backend, {reinterpret_cast<char*>(array.data()), array.size_bytes()});
}

// Its parameters and buffers, as DDP does when it starts.
inline void broadcast(World& world, Backend& backend, Model& model) {
  for (const std::span<float> array : model.arrays()) broadcast(world, backend, array);
  model.refresh_bf16_copies();
}

}  // namespace ddp
