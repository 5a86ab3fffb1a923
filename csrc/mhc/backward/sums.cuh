// Adds up the partial sums of each gradient that many CTAs contribute to. The order is fixed, which
// atomics would not keep. A CTA owns neighbouring vectors of one gradient. A thread has 8 terms of
// one in flight, so a vector with more has several threads.
#pragma once

#include <bit>

#include "mhc/backward/params.cuh"

namespace slotmap::mhc::backward {

constexpr int kSumThreads = 256, kSumTerms = 8, kSumWidth = 4;

struct Sum {
  const float* partials;  // [count, partial_pitch(size)]
  Weights total;          // [size]
  int64_t size;
  int count;
  int vectors, ctas;  // so many CTAs have so many vectors each

  static Sum of(const float* partials, Weights total, int64_t size, int count) {
    const unsigned threads = std::min(ceil_div(count, kSumTerms), kSumThreads);
    const int vectors = kSumThreads / std::bit_ceil(threads);
    return {partials, total,   size,
            count,    vectors, int(ceil_div<int64_t>(size, vectors * kSumWidth))};
  }
};

struct Sums {
  static constexpr int kMost = 5;
  Sum each[kMost];  // the grid's CTAs go to them in this order
  int count;

  // The Sum that has no `total` is of TokenTerms::mixes, and goes to these without its padding.
  float *post_mix, *comb_mix;
  int64_t num_tokens;
  int num_streams, padded_streams;

  SLOTMAP_DEVICE void store_mix_grads(int64_t first, const Floats<kSumWidth>& values) const {
    const int n = num_streams, entries = (1 + padded_streams) * padded_streams;
    int64_t token = first / entries;
    const int entry = first - token * entries;
    int i = entry / padded_streams - 1, j = entry % padded_streams;
#pragma unroll
    for (const float value : values) {
      float* const to = token < num_tokens && max(i, j) < n ? i < 0 ? post_mix : comb_mix : nullptr;
      if (to) to[(i < 0 ? token : token * n + i) * n + j] = value;
      if (++j == padded_streams) j = 0, ++i;
      if (i == padded_streams) i = -1, ++token;
    }
  }
};

__global__ __launch_bounds__(kSumThreads, 4) void sums_kernel(const __grid_constant__ Sums sums) {
  __shared__ Packed<float, kSumWidth> totals[kSumThreads];
  int cta = blockIdx.x;
  const Sum* sum = sums.each;
  for (; cta >= sum->ctas; ++sum) cta -= sum->ctas;
  const int vectors = sum->vectors, step = kSumThreads / vectors;
  const int64_t index = (int64_t{cta} * vectors + threadIdx.x % vectors) * kSumWidth;
  const int width = std::clamp<int64_t>(sum->size - index, 0, +kSumWidth);
  const int count = width > 0 ? sum->count : 0;

  ptx::pdl_wait();
  Floats<kSumWidth> total{};
#pragma unroll 1
  for (int first = threadIdx.x / vectors; first < count; first += kSumTerms * step) {
    Packed<float, kSumWidth> terms[kSumTerms];
    const auto read = [&]<bool kIsWhole>() {
#pragma unroll
      for (int k = 0; k < kSumTerms; ++k) {
        const int term = first + k * step;
        const float* const from = sum->partials + term * partial_pitch(sum->size) + index;
        terms[k] = load_up_to<kSumWidth, kIsWhole>(from, term < count ? width : 0);
      }
    };
    width == kSumWidth ? read.operator()<true>() : read.operator()<false>();
#pragma unroll
    for (const auto& term : terms) add_scaled(total, 1.f, widen(term));
  }
  for (int half = kSumThreads / 2; half >= vectors; half /= 2) {
    if (threadIdx.x >= half && threadIdx.x < 2 * half) totals[threadIdx.x] = narrow<float>(total);
    __syncthreads();
    if (threadIdx.x < half) add_scaled(total, 1.f, widen(totals[threadIdx.x + half]));
  }
  if (threadIdx.x >= vectors || count == 0) return;
  if (!sum->total.data) return sums.store_mix_grads(index, total);
  with_type(sum->total.dtype, [&]<class T>(T) {
    T* const to = static_cast<T*>(sum->total.data) + index;
    width == kSumWidth ? store(to, narrow<T>(total)) : store_up_to(to, width, narrow<T>(total));
  });
}

}  // namespace slotmap::mhc::backward
