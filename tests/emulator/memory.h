// Device memory. It starts as NaN, and the host crashes if it touches it.
#pragma once

#include <cstddef>

namespace ddp::emulator {

// Whether all the bytes lie in one allocation of the current GPU.
bool on_device(const void* first, size_t bytes);

// Queued work calls this before it reads or writes. It faults unless on_device().
void touch(const void* first, size_t bytes);

// For a kernel, since the compiler may leave out a check that it thinks another one covers.
void open_memory();

// Shuts what was opened, before the host goes on.
void lock_memory();

}  // namespace ddp::emulator
