// The sum of squares of a row that the CTAs of a cluster share, in the order of
// common/reduction.cuh.
#pragma once

#include "mhc/common/arithmetic.cuh"
#include "runtime/ptx_sm90.cuh"

namespace slotmap::mhc::post_collapse {

constexpr int kBatchKTiles = 8;  // whose loads are in flight together

// Adds the vector at `vector` and the same vector of the next K tiles, as far as `count` columns
// on.
template <class T>
SLOTMAP_DEVICE void add_batch(SliceSquares& squares, const T* vector, int count) {
  Packed<T, kVectorColumns> vectors[kBatchKTiles];
#pragma unroll
  for (int c = 0; c < kBatchKTiles; ++c) {
    vectors[c] =
        load_up_to<kVectorColumns, true>(vector + c * kKTileColumns, count - c * kKTileColumns);
  }
#pragma unroll
  for (const auto& packed : vectors) squares.add(packed);
}

// The row's slices are dealt evenly to `parts` CTAs along the grid's x: a power of two, and one
// cluster. Every thread calls begin(), wait_for_cluster(), total() and end(). Between
// wait_for_cluster() and total(), a half-warp must publish each of the CTA's slices.
struct RowSquares {
  struct Shared {
    alignas(16) float slices[kMaxSlices];
    ptx::Mbarrier slices_ready;
  };

  Shared& shared;
  int parts, slices;

  SLOTMAP_DEVICE int own_slices() const { return slices >> (__ffs(parts) - 1); }

  SLOTMAP_DEVICE void begin() const {
#if __CUDA_ARCH__ >= 900
    if (parts == 1) return;
    if (threadIdx.x == 0) {
      shared.slices_ready.init(1);
      ptx::Mbarrier::fence_init();
    }
    __syncwarp();
    ptx::cluster_arrive();
#endif
  }

  // Waits until every CTA has begun. They start one by one, so issue the row's loads first.
  SLOTMAP_DEVICE void wait_for_cluster() const {
#if __CUDA_ARCH__ >= 900
    if (parts == 1) return;
    __syncwarp();
    ptx::cluster_wait();
    if (threadIdx.x == 0) shared.slices_ready.arrive(slices * sizeof(float));
#endif
  }

  // Whole warps call this, for two slices at once.
  SLOTMAP_DEVICE void publish(int own_slice, const SliceSquares& squares) const {
    const int lane = threadIdx.x % kKTileLanes;
    const float sum = squares.total();
    float* const to = &shared.slices[blockIdx.x * own_slices() + own_slice];
    if (parts == 1 && lane == 0) *to = sum;
#if __CUDA_ARCH__ >= 900
    if (parts > 1 && lane < parts) ptx::st_async(sum, lane, to, shared.slices_ready);
#endif
  }

  SLOTMAP_DEVICE float total() const {
    if (parts == 1) __syncthreads();
#if __CUDA_ARCH__ >= 900
    if (parts > 1) {
      shared.slices_ready.wait_for_cluster(0);
      __syncwarp();
      ptx::cluster_arrive();
    }
#endif
    return sum_of_slices(shared.slices, slices);
  }

  // Keeps the CTA alive until what it sent has landed.
  SLOTMAP_DEVICE void end() const {
#if __CUDA_ARCH__ >= 900
    __syncwarp();
    if (parts > 1) ptx::cluster_wait();
#endif
  }
};

}  // namespace slotmap::mhc::post_collapse
