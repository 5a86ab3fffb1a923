// Adds up the partial sums of each gradient that many CTAs contribute to. The order is fixed, which
// atomics would not keep. Grid: all those gradients' elements / 256. A thread owns one element.
#pragma once

#include "mhc/common/reduction.cuh"

namespace slotmap::mhc::backward {

constexpr int kSumThreads = 256;

struct Sum {
  const float* partials;  // [count, size]
  Weights total;          // [size]
  int64_t size;
  int count;

  SLOTMAP_HOST_DEVICE int ctas() const { return ceil_div<int64_t>(size, kSumThreads); }
};

struct Sums {
  static constexpr int kMost = 6;
  Sum each[kMost];  // the grid's CTAs go to them in this order
  int count;
};

__global__ __launch_bounds__(kSumThreads) void sums_kernel(const __grid_constant__ Sums sums) {
  int cta = blockIdx.x;
  const Sum* sum = sums.each;
  for (; cta >= sum->ctas(); ++sum) cta -= sum->ctas();
  const int64_t index = int64_t{cta} * kSumThreads + threadIdx.x;

  ptx::pdl_wait();
  if (index >= sum->size) return;
  const float total = sequential_sum<16>(
      [&](int partial) { return sum->partials[partial * sum->size + index]; }, sum->count);
  with_type(sum->total.dtype, [&]<class T>(T) { static_cast<T*>(sum->total.data)[index] = total; });
}

}  // namespace slotmap::mhc::backward
