#pragma once

// Both mark what GPU kernels may call too. The second is for code whose arrays must stay in
// registers, which they do only where it is inlined.
#ifdef __CUDACC__
#define DDP_ANYWHERE __host__ __device__
#define DDP_INLINE __host__ __device__ __forceinline__
#else
#define DDP_ANYWHERE
#define DDP_INLINE inline
#endif
