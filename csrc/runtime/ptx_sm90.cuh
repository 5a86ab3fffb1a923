// Clusters, mbarriers and TMA: instructions from compute capability 9.0 on.
// https://docs.nvidia.com/cuda/parallel-thread-execution/
#pragma once

#include <cuda.h>

#include "runtime/ptx.cuh"

namespace slotmap::ptx {

// The same place in the shared memory of the cluster's CTA `rank`.
// #data-movement-and-conversion-instructions-mapa
SLOTMAP_DEVICE uint32_t remote_address(const void* shared, int rank) {
  uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(address)
      : "r"(shared_address(shared)), "r"(rank));
  return address;
}

// Whole warps call these, in turn. They order no memory: a release here would wait for every
// store in flight. #parallel-synchronization-and-communication-instructions-barrier-cluster
SLOTMAP_DEVICE void cluster_arrive() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}

SLOTMAP_DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

// True in one lane of a whole warp, and the compiler knows that it is one.
// #parallel-synchronization-and-communication-instructions-elect-sync
SLOTMAP_DEVICE bool elect_one() {
  uint32_t is_elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(is_elected));
  return is_elected;
}

// An mbarrier, which lives in shared memory. A phase ends when its arrivals and its expected bytes
// are all in; bytes may come before they are expected. Phases count from 0, and a waiter must never
// fall two behind. #parallel-synchronization-and-communication-instructions-mbarrier
class Mbarrier {
 public:
  SLOTMAP_DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals)
                 : "memory");
  }

  // Makes this thread's init() calls visible to those who pass the next cluster barrier.
  static SLOTMAP_DEVICE void fence_init() {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }

  // Each thread arrives for its own accesses. One lane could speak for its warp after a
  // __syncwarp(), but compute-sanitizer cannot follow that.
  SLOTMAP_DEVICE void arrive(int expected_bytes = 0) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)),
                 "r"(expected_bytes)
                 : "memory");
  }

  SLOTMAP_DEVICE void wait(int phase) {
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1, %2;"
        "  @!done bra again; }" ::"r"(shared_address(this)),
        "r"(phase & 1), "n"(kLongestSleepNs)
        : "memory");
  }

  // wait() for bytes that other CTAs send with st_async().
  SLOTMAP_DEVICE void wait_for_cluster(int phase) {
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.acquire.cluster.shared.b64 done, [%0],"
        "  %1, %2; @!done bra again; }" ::"r"(shared_address(this)),
        "r"(phase & 1), "n"(kLongestSleepNs)
        : "memory");
  }

 private:
  static constexpr int kLongestSleepNs = 10'000'000;  // a waiter wakes when its phase ends

  uint64_t state_;
};

// Stores `value` at `to` in CTA `rank`, and counts its bytes on that CTA's `barrier`.
// #data-movement-and-conversion-instructions-st-async
SLOTMAP_DEVICE void st_async(float value, int rank, void* to, Mbarrier& barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2];" ::"r"(
          remote_address(to, rank)),
      "f"(value), "r"(remote_address(&barrier, rank))
      : "memory");
}

SLOTMAP_DEVICE void st_async(float4 value, int rank, void* to, Mbarrier& barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
      " [%0], {%1, %2, %3, %4}, [%5];" ::"r"(remote_address(to, rank)),
      "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w), "r"(remote_address(&barrier, rank))
      : "memory");
}

// Copies a multiple of 16 bytes, and counts them on `barrier`.
// #data-movement-and-conversion-instructions-cp-async-bulk
SLOTMAP_DEVICE void tma_load_1d(void* shared, const void* global, int bytes, Mbarrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(shared)),
      "l"(global), "r"(bytes), "r"(shared_address(&barrier))
      : "memory");
}

// Copies the box of a 4-D tensor that starts at (0, y, z, 0). What lies outside the tensor arrives
// as zeros, and counts. #data-movement-and-conversion-instructions-cp-async-bulk-tensor
SLOTMAP_DEVICE void tma_load(void* shared, const CUtensorMap& map, int y, int z, Mbarrier& barrier,
                             CachePolicy policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {0, %2, %3, 0}], [%4], %5;" ::"r"(shared_address(shared)),
      "l"(&map), "r"(y), "r"(z), "r"(shared_address(&barrier)), "l"(policy.bits)
      : "memory");
}

// Brings that box to L2. Safe before pdl_wait(), as prefetch_l2() is.
SLOTMAP_DEVICE void tma_prefetch(const CUtensorMap& map, int y, int z) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {0, %1, %2, 0}];" ::"l"(&map),
               "r"(y), "r"(z));
}

// Orders ordinary accesses to shared memory before TMA's.
// #parallel-synchronization-and-communication-instructions-membar
SLOTMAP_DEVICE void fence_proxy_async() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Moves a warpgroup from kFrom registers a thread to kTo, once others have given them up. sm_90a.
// #miscellaneous-instructions-setmaxnreg
template <int kFrom, int kTo>
SLOTMAP_DEVICE void setmaxnreg() {
  if constexpr (kTo > kFrom) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kTo));
  if constexpr (kTo < kFrom) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kTo));
}

}  // namespace slotmap::ptx
