// Highway compiles a file of kernels once for each instruction set that the kernels are tiled
// for, and once as portable code for all other processors.
#pragma once

#define HWY_DISABLED_TARGETS (~(HWY_AVX2 | HWY_AVX3 | HWY_NEON | HWY_EMU128 | HWY_SCALAR))

// An array of vectors lives in registers only if every loop over it is unrolled.
#define DDP_UNROLL _Pragma("GCC unroll 32")
