// Streams, events and graphs. Work runs as late as it may: only when the host waits for it, or for
// work that is ordered after it. Where several orders are allowed, chance picks one.
#pragma once

#include <cuda_runtime_api.h>

#include <functional>
#include <string_view>

namespace ddp::emulator {

// Returns false while it waits for other ranks, and is then called again. A graph copies it for
// each replay, so what it holds by value is frozen.
using Work = std::function<bool()>;

// `kind` is the work's line in the trace, and a literal.
cudaError_t enqueue(cudaStream_t stream, std::string_view kind, Work work);

void finish_all_work();

// Whether this thread is capturing a stream.
bool capturing();

// Counts this process's captures from 1, and is 0 outside them.
int capture_number();

// Makes the capture end in failure, as a forbidden call does. Returns `error`.
cudaError_t spoil_capture(cudaError_t error);

}  // namespace ddp::emulator
