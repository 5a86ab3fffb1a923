#pragma once
#include <cstdlib>
inline long knob(const char* name, long otherwise) {
  const char* v = getenv(name);
  return v ? atol(v) : otherwise;
}
#if defined(__CUDACC__) && defined(STAMPS)
#define STAMP(p, i)                                                                         \
  do {                                                                                      \
    if ((p).lab && threadIdx.x % 32 == 0) {                                                 \
      unsigned long long t_;                                                                \
      asm volatile("mov.u64 %0, %globaltimer;" : "=l"(t_)::"memory");                       \
      (p).lab[(i) * 64 + (blockIdx.x + blockIdx.y * gridDim.x + blockIdx.z * 7) % 64] = t_; \
    }                                                                                       \
  } while (0)
#else
#define STAMP(p, i)
#endif
