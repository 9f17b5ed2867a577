// Checks every read and write of a kernel. The compiler, asked for ThreadSanitizer and for checks
// of alignment, inserts calls to the functions at the end of this file.
#include <link.h>

#include <atomic>
#include <cstring>
#include <vector>

#include "emulator/machine.h"
#include "emulator/memory.h"
#include "emulator/threads.h"

namespace ddp::emulator {
namespace {

// __shared__ stands for thread_local, so shared memory is the executable's thread-local block.
std::span<const std::byte> find_shared_memory() {
  std::span<const std::byte> block;
  const auto visit = [](dl_phdr_info* file, size_t /*size*/, void* found) {
    for (const auto& segment : std::span(file->dlpi_phdr, file->dlpi_phnum)) {
      if (segment.p_type != PT_TLS) continue;
      *static_cast<decltype(block)*>(found) = {static_cast<std::byte*>(file->dlpi_tls_data),
                                               segment.p_memsz};
    }
    return 1;  // the executable comes first
  };
  dl_iterate_phdr(visit, &block);
  return block;
}

const std::span<const std::byte> first_threads_shared = find_shared_memory();
const ptrdiff_t running_within_shared =
    reinterpret_cast<const std::byte*>(&running) - first_threads_shared.data();
std::vector<LatestUses> static_uses(first_threads_shared.size() / 4 + 1);

// Each host thread has a block of its own.
std::span<const std::byte> static_shared() {
  return {reinterpret_cast<const std::byte*>(&running) - running_within_shared,
          first_threads_shared.size()};
}

bool races(const Use& earlier, const Use& now) {
  if (earlier.phase != now.phase) return false;
  return earlier.warp != now.warp ||
         (earlier.lane != now.lane && earlier.warp_phase == now.warp_phase);
}

// Shared memory is watched by words, so two threads may not share one.
void use_word(const Running& now, LatestUses& word, bool write, bool must_be_written) {
  if (races(word.write, now.use) || (write && races(word.read, now.use)))
    fault("two threads use the same shared memory with no barrier between them");
  if (must_be_written && word.write.phase < now.first_phase)
    fault("a block reads shared memory that it has not written");
  Use& latest = write ? word.write : word.read;
  if (!races(latest, now.use)) {
    latest = now.use;
  } else {
    (latest.warp != now.use.warp ? latest.warp : latest.lane) = Use::kSeveral;
  }
}

void use_shared(const Running& now, LatestUses* uses, size_t offset, size_t bytes, bool write,
                bool must_be_written) {
  for (LatestUses& word : std::span(uses + offset / 4, (bytes + 3) / 4)) {
    // Most reads are of a word that several warps have read in this phase already.
    const bool is_known =
        !write && word.read.phase == now.use.phase && word.read.warp == Use::kSeveral;
    if (!is_known) use_word(now, word, write, must_be_written);
  }
}

size_t offset_in(std::span<const std::byte> range, const void* address) {
  return reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(range.data());
}

bool holds(std::span<const std::byte> range, const void* first, size_t bytes = 1) {
  const size_t offset = offset_in(range, first);
  return offset < range.size() && bytes <= range.size() - offset;
}

}  // namespace

void check_access(const void* first, size_t bytes, bool write) {
  const Running* now = running;
  if (now == nullptr || holds(now->stack, first) || holds(now->parameters, first)) return;
  if (holds(now->dynamic_shared, first, bytes)) {
    use_shared(*now, now->dynamic_uses, offset_in(now->dynamic_shared, first), bytes, write,
               !write);
  } else if (holds(static_shared(), first, bytes)) {
    if (now->config.is_cooperative) fault("a cooperative kernel's shared memory must be dynamic");
    use_shared(*now, static_uses.data(), offset_in(static_shared(), first), bytes, write, !write);
  } else {
    touch(first, bytes);
  }
}

void check_matrix_row(const void* first, size_t bytes) {
  const Running& now = *running;
  if (!holds(now.dynamic_shared, first, bytes)) fault("a matrix is not in dynamic shared memory");
  use_shared(now, now.dynamic_uses, offset_in(now.dynamic_shared, first), bytes, /*write=*/false,
             /*must_be_written=*/false);
}

#define CHECK_ACCESSES_OF(bytes)                                                               \
  [[gnu::flatten]] void __tsan_read##bytes(void* first) { check_access(first, bytes, false); } \
  void __tsan_write##bytes(void* first) { check_access(first, bytes, true); }                  \
  void __tsan_unaligned_read##bytes(void* first) { __tsan_read##bytes(first); }                \
  void __tsan_unaligned_write##bytes(void* first) { __tsan_write##bytes(first); }

// A program of one file has its host code compiled with its kernels, and so its atomics come here.
#define PASS_ATOMICS_OF(bits)                                                                    \
  uint##bits##_t __tsan_atomic##bits##_load(uint##bits##_t* at, int) {                           \
    return std::atomic_ref(*at).load();                                                          \
  }                                                                                              \
  void __tsan_atomic##bits##_store(uint##bits##_t* at, uint##bits##_t value, int) {              \
    std::atomic_ref(*at).store(value);                                                           \
  }                                                                                              \
  uint##bits##_t __tsan_atomic##bits##_exchange(uint##bits##_t* at, uint##bits##_t value, int) { \
    return std::atomic_ref(*at).exchange(value);                                                 \
  }                                                                                              \
  uint##bits##_t __tsan_atomic##bits##_fetch_add(uint##bits##_t* at, uint##bits##_t term, int) { \
    return std::atomic_ref(*at).fetch_add(term);                                                 \
  }                                                                                              \
  uint##bits##_t __tsan_atomic##bits##_fetch_sub(uint##bits##_t* at, uint##bits##_t term, int) { \
    return std::atomic_ref(*at).fetch_sub(term);                                                 \
  }

extern "C" {
PASS_ATOMICS_OF(8)
PASS_ATOMICS_OF(32)
PASS_ATOMICS_OF(64)
CHECK_ACCESSES_OF(1)
CHECK_ACCESSES_OF(2)
CHECK_ACCESSES_OF(4)
CHECK_ACCESSES_OF(8)
CHECK_ACCESSES_OF(16)
void __tsan_read_range(void* first, size_t bytes) { check_access(first, bytes, false); }
void __tsan_write_range(void* first, size_t bytes) { check_access(first, bytes, true); }

// Clang copies structures through these.
void* __tsan_memmove(void* to, const void* from, size_t bytes) {
  check_access(from, bytes, false);
  check_access(to, bytes, true);
  return std::memmove(to, from, bytes);
}
void* __tsan_memcpy(void* to, const void* from, size_t bytes) {
  return __tsan_memmove(to, from, bytes);
}
void* __tsan_memset(void* to, int value, size_t bytes) {
  check_access(to, bytes, true);
  return std::memset(to, value, bytes);
}

void __tsan_init() {}
void __tsan_vptr_update(void* /*object*/, void* /*table*/) {}
void __tsan_vptr_read(void* /*object*/) {}
void __tsan_func_entry(void* /*caller*/) {}
void __tsan_func_exit() {}
void __ubsan_handle_type_mismatch_v1(void* /*place*/, void* /*address*/) {
  fault("misaligned address");
}
}

}  // namespace ddp::emulator
