// Every order of summation of the forward pass. None depends on the batch or on a grid, and each
// kernel follows them, so a token has the same bits whichever kernel it meets.
//
// A row is 4, 8 or 16 slices of whole chunks, of which the last may be short or empty. A chunk is
// 64 columns: 16 leaves of 4, or two steps of 32. A slice's left and right halves are its spans.
//
// The RMSNorm's sum of squares
//   1. A lane sums one leaf of each of a slice's chunks, and adds those from left to right.
//   2. The slice's 16 lanes add pairwise, and then the slices: sum_of_slices().
//
// The projection's statistics, where is_fusable() holds
//   1. A warp takes a strand: one span of one stream. Its WarpMma adds the steps from left to
//      right.
//   2. A span's four strands add pairwise, and then the spans.
// Any other shape only ever meets generic_gemm_kernel, which has an order of its own.
#pragma once

#include "mhc/common/partition.h"
#include "mhc/common/vectors.cuh"

namespace slotmap::mhc {

// The sum over each aligned group of kLanes lanes, neighbours first; or over every kStride-th.
template <int kLanes, int kStride = 1>
SLOTMAP_DEVICE float lane_sum(float value) {
#pragma unroll
  for (int step = kStride; step < kLanes; step *= 2) {
    value += __shfl_xor_sync(kFullMask, value, step);
  }
  return value;
}

// Sums side by side.
SLOTMAP_DEVICE float2 operator+(float2 a, float2 b) { return {a.x + b.x, a.y + b.y}; }
SLOTMAP_DEVICE float4 operator+(float4 a, float4 b) {
  return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}

// The sum of term(first) and the next kCount - 1, in the order of lane_sum().
template <int kCount, class Term>
SLOTMAP_DEVICE auto pairwise_sum(Term term, int first = 0) {
  if constexpr (kCount == 1) {
    return term(first);
  } else {
    return pairwise_sum<kCount / 2>(term, first) +
           pairwise_sum<kCount / 2>(term, first + kCount / 2);
  }
}

// The sum of `count` terms from left to right, with kBatch of their loads in flight together.
template <int kBatch, class Term>
SLOTMAP_DEVICE float sequential_sum(Term term, int count = kBatch) {
  float sum = 0.f;
#pragma unroll 1
  for (int first = 0; first < count; first += kBatch) {
    Floats<kBatch> terms;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) terms[i] = first + i < count ? term(first + i) : 0.f;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) sum += terms[i];
  }
  return sum;
}

class SliceSquares {
 public:
  template <class T>
  static SLOTMAP_DEVICE float of_vector(const Packed<T, kVectorColumns> vector) {
    float sum = 0.f;
#pragma unroll
    for (const float value : widen(vector)) sum = fmaf(value, value, sum);
    return sum;
  }

  template <class T>
  SLOTMAP_DEVICE void add(const Packed<T, kVectorColumns> vector) {
    add(of_vector(vector));
  }
  SLOTMAP_DEVICE void add(float vector_sum) { sum_ += vector_sum; }
  SLOTMAP_DEVICE float total() const { return lane_sum<kKTileLanes>(sum_); }

 private:
  float sum_ = 0.f;
};

SLOTMAP_DEVICE float sum_of_slices(const float* aligned, int slices) {
  return pairwise_sum<kMaxSlices / kMinSlices>([&](int group) {
    const int first = group * kMinSlices;
    const auto sums = widen(load_up_to<kMinSlices, true>(aligned + first, slices - first));
    return pairwise_sum<kMinSlices>([&](int slice) { return sums[slice]; });
  });
}

// The same, by kMaxSlices / 2 neighbouring lanes together.
SLOTMAP_DEVICE float sum_of_slices(const float* aligned, int slices, int lane) {
  const Floats<2> pair = widen(load_up_to<2, true>(aligned + 2 * lane, slices - 2 * lane));
  return lane_sum<kMaxSlices / 2>(pair[0] + pair[1]);
}

}  // namespace slotmap::mhc
