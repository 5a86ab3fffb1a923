// Instructions without an intrinsic that kernels for every GPU use. Hopper's are in ptx_sm90.cuh.
// https://docs.nvidia.com/cuda/parallel-thread-execution/
#pragma once

#include "runtime/common.h"

namespace slotmap::ptx {

// The shared memory that the launch asked for.
template <class T>
SLOTMAP_DEVICE T* dynamic_shared() {
  extern __shared__ __align__(1024) char dynamic_bytes[];
  return reinterpret_cast<T*>(dynamic_bytes);
}

SLOTMAP_DEVICE uint32_t shared_address(const void* shared) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(shared));
}

// Programmatic dependent launch (PDL). Waits until the kernels ahead in the stream have ended and
// their writes are visible. Never read their results through __ldg or a __restrict__ pointer: such
// a load may be moved above this.
// #parallel-synchronization-and-communication-instructions-griddepcontrol
SLOTMAP_DEVICE void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel in the stream run up to its own pdl_wait(). Other libraries' kernels read
// some inputs before their wait, so docs/mhc-kernels.md has two rules: call it only after
// pdl_wait(), and never in the last kernel of a call if that writes mixes. To exit has the same
// effect as to call it.
SLOTMAP_DEVICE void pdl_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

SLOTMAP_DEVICE void pdl_wait_and_launch_dependents() {
  pdl_wait();
  pdl_launch_dependents();
}

// pdl_wait(), behind a prefetch() of what the thread will load next. Without PDL there is no wait
// for the prefetch to overlap, so it is skipped.
template <class Prefetch>
SLOTMAP_DEVICE void prefetch_and_pdl_wait(Prefetch prefetch) {
#if __CUDA_ARCH__ >= 900
  prefetch();
  pdl_wait();
#endif
}

// Safe before pdl_wait(), whoever writes the line: L2 is where writes meet.
// #data-movement-and-conversion-instructions-prefetch-prefetchu
SLOTMAP_DEVICE void prefetch_l2(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

// An L2 eviction policy. #data-movement-and-conversion-instructions-createpolicy
struct CachePolicy {
  uint64_t bits;

  static SLOTMAP_DEVICE CachePolicy evict_first_if(bool condition) {
    CachePolicy policy = normal();
    if (condition) asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy.bits));
    return policy;
  }

  static SLOTMAP_DEVICE CachePolicy evict_last_if(bool condition) {
    CachePolicy policy = normal();
    if (condition) asm("createpolicy.fractional.L2::evict_last.b64 %0;" : "=l"(policy.bits));
    return policy;
  }

  static SLOTMAP_DEVICE CachePolicy normal() {
    CachePolicy policy;
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy.bits));
    return policy;
  }
};

// Loads 2 or 4 words that no other thread of this SM will want, past L1.
template <int kWords>
SLOTMAP_DEVICE void load_once(uint32_t* words, const void* global, CachePolicy policy) {
  if constexpr (kWords == 2) {
    asm volatile("ld.global.L1::no_allocate.L2::cache_hint.v2.b32 {%0, %1}, [%2], %3;"
                 : "=r"(words[0]), "=r"(words[1])
                 : "l"(global), "l"(policy.bits)
                 : "memory");
  } else {
    static_assert(kWords == 4);
    asm volatile("ld.global.L1::no_allocate.L2::cache_hint.v4.b32 {%0, %1, %2, %3}, [%4], %5;"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "l"(global), "l"(policy.bits)
                 : "memory");
  }
}

template <int kWords>
SLOTMAP_DEVICE void store(void* global, const uint32_t* words, CachePolicy policy) {
  if constexpr (kWords == 2) {
    asm volatile("st.global.L2::cache_hint.v2.b32 [%0], {%1, %2}, %3;" ::"l"(global), "r"(words[0]),
                 "r"(words[1]), "l"(policy.bits)
                 : "memory");
  } else {
    static_assert(kWords == 4);
    asm volatile("st.global.L2::cache_hint.v4.b32 [%0], {%1, %2, %3, %4}, %5;" ::"l"(global),
                 "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]), "l"(policy.bits)
                 : "memory");
  }
}

// Starts a copy of 16 bytes, which belongs to the group that cp_async_commit() next closes.
// #data-movement-and-conversion-instructions-cp-async
SLOTMAP_DEVICE void cp_async(void* shared, const void* global) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(shared)),
               "l"(global)
               : "memory");
}

// The same, but if the source does not exist, zeros arrive; and L2 gets the whole line. It takes no
// CachePolicy, with which ptxas 13.2 can emit an illegal instruction.
SLOTMAP_DEVICE void cp_async(void* shared, const void* global, bool exists) {
  asm volatile(
      "{ .reg .pred p; setp.eq.u32 p, %2, 0;"
      "  cp.async.cg.shared.global.L2::128B [%0], [%1], 16, p; }" ::"r"(shared_address(shared)),
      "l"(global), "r"(uint32_t{exists})
      : "memory");
}

SLOTMAP_DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's groups but the last kPending.
template <int kPending>
SLOTMAP_DEVICE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// A named barrier: __syncthreads() of some warps, which may each come to it in code of their own.
// That rules out bar.sync, which promises one instruction for the whole CTA.
// #parallel-synchronization-and-communication-instructions-bar
template <int kBarrier = 1>
SLOTMAP_DEVICE void named_barrier_sync(int threads) {
  asm volatile("barrier.sync %0, %1;" ::"n"(kBarrier), "r"(threads) : "memory");
}

// Counts towards named_barrier_sync(), and does not wait.
template <int kBarrier>
SLOTMAP_DEVICE void named_barrier_arrive(int threads) {
  asm volatile("barrier.arrive %0, %1;" ::"n"(kBarrier), "r"(threads) : "memory");
}

// Hides how an address in global memory was computed. Where nvcc 13.0 can rewrite the sum, it may
// lose sight of a vector store and emit one store for each word.
template <class T>
SLOTMAP_DEVICE T* opaque(T* global) {
  asm("" : "+l"(global));
  __builtin_assume(__isGlobal(global));
  return global;
}

// Hides a value from ptxas too, by a shuffle that moves nothing. Whole warps call it.
SLOTMAP_DEVICE uint32_t opaque(uint32_t value) {
  return __shfl_sync(kFullMask, value, threadIdx.x);
}

// Keeps an address in shared memory in a register. ptxas would work it out anew in each round of a
// loop, from special registers that are slow to read.
template <class T>
SLOTMAP_DEVICE T* keep_in_register(T* shared) {
  return static_cast<T*>(__cvta_shared_to_generic(opaque(shared_address(shared))));
}

// Each of these is within 2 ulp, or log2 within 2^-22. Those with "ftz" take subnormal numbers for
// zero. #floating-point-instructions-rcp, -rsqrt, -sqrt, -ex2, -lg2
SLOTMAP_DEVICE float reciprocal(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

SLOTMAP_DEVICE float reciprocal_sqrt(float value) {
  asm("rsqrt.approx.f32 %0, %0;" : "+f"(value));
  return value;
}

SLOTMAP_DEVICE float sqrt(float value) {
  asm("sqrt.approx.f32 %0, %0;" : "+f"(value));
  return value;
}

SLOTMAP_DEVICE float exp2(float value) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

SLOTMAP_DEVICE float log2(float value) {
  asm("lg2.approx.f32 %0, %0;" : "+f"(value));
  return value;
}

// c[16 x 8] += a[16 x 16] @ b[16 x 8], in bf16 with fp32 sums.
// #warp-level-matrix-fragment-mma-16816-float
SLOTMAP_DEVICE void mma_bf16(float (&c)[4], const uint32_t (&a)[4], uint2 b) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b.x), "r"(b.y));
}

// Loads four 8 x 8 matrices of bf16. Lane 8 * m + r points at row r of matrix m, and lane 4 * q + t
// gets columns 2t and 2t + 1 of row q of each. #warp-level-matrix-instructions-ldmatrix
template <bool kTransposed = false>
SLOTMAP_DEVICE void load_matrices(uint32_t (&words)[4], const void* shared_row) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(shared_address(shared_row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(shared_address(shared_row))
                 : "memory");
  }
}

}  // namespace slotmap::ptx
