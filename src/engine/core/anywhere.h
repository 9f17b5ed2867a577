#pragma once

// Marks what GPU kernels may call too.
#ifdef __CUDACC__
#define DDP_ANYWHERE __host__ __device__
#else
#define DDP_ANYWHERE
#endif
