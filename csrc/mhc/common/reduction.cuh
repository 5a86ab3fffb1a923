// Every order of reduction of the forward pass, in the units of partition.h. None depends on the
// batch or on a grid, and each kernel follows them, so a token has the same bits whichever kernel
// it meets.
//
// The RMSNorm's sum of squares
//   1. A lane sums one vector of each of a slice's K tiles, and adds those from left to right.
//   2. The slice's 16 lanes add pairwise, and then the slices do: sum_of_slices().
//
// The projection's statistics, in a fusable call
//   1. A warp's K range is one stream's columns of one K split. Its WarpMma adds the K steps from
//      left to right.
//   2. A K split's four warps add pairwise, and then the K splits do.
// Any other call only ever meets generic_gemm_kernel, which has an order of its own.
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

template <int kLanes>
SLOTMAP_DEVICE float lane_max(float value) {
#pragma unroll
  for (int step = 1; step < kLanes; step *= 2) {
    value = fmaxf(value, __shfl_xor_sync(kFullMask, value, step));
  }
  return value;
}

// So that pairwise_sum() can take several sums at once.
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

// A slice's sum of squares, as its 16 lanes gather it.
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
