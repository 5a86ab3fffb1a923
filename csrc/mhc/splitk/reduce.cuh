// The split-K reduction: adds up a token's partial sums, and turns them into its mixes.
//
// Grid: tokens / 8. A warp owns a token. A lane adds one statistic over the K splits, and then the
// first lanes run the sigmoids and Sinkhorn.
#pragma once

#include "mhc/common/coefficients.cuh"
#include "mhc/splitk/launch.h"

namespace slotmap::mhc::splitk {

struct ReduceParams : Params {
  Partials partials;
  bool launches_dependents;  // false in a call's last kernel: see ptx::pdl_launch_dependents()
};

// Waits for the GEMM, and reads `scale` and `base`: before that wait if they are static.
template <int kLanes>
SLOTMAP_DEVICE Coefficients<kLanes> await_partials(const ReduceParams& p, int num_streams) {
  if (!p.config.static_weights) {
    ptx::prefetch_and_pdl_wait([&] {
      ptx::prefetch_l2(p.scale.data);
      ptx::prefetch_l2(p.base.address(min(threadIdx.x % kWarpSize * 4, p.num_mixes - 1)));
    });
  }
  const Coefficients<kLanes> coefficients(p, num_streams);
  ptx::pdl_wait();
  if (p.launches_dependents) ptx::pdl_launch_dependents();
  return coefficients;
}

// A lane adds the partial sums of one statistic, or of three if there may be eight streams. Calls
// meanwhile() whenever a batch of loads is in flight, which in a fusable call is once.
template <int kLanes, class Meanwhile>
SLOTMAP_DEVICE auto read_logits(const ReduceParams& p, const Coefficients<kLanes>& coefficients,
                                int token, Meanwhile meanwhile) {
  constexpr int kStride = Partials::stride_for(kLanes), kRounds = ceil_div(kStride, kWarpSize);
  Floats<kRounds> totals{};
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    const int stat = round * kWarpSize + threadIdx.x % kWarpSize;
    const float* from = p.partials.at(token, 0, min(stat, p.num_stats() - 1));
#pragma unroll 1
    for (int left = p.partials.k_splits; left > 0;
         left -= kMaxKSplits, from += kMaxKSplits * kStride) {
      Floats<kMaxKSplits> partials;
      // With meanwhile() behind the branch, ptxas would move the sum, and its wait, ahead of it.
      const auto read = [&](int count) {
#pragma unroll
        for (int i = 0; i < kMaxKSplits; ++i) partials[i] = i < count ? from[i * kStride] : 0.f;
        meanwhile();
      };
      left >= kMaxKSplits ? read(kMaxKSplits) : read(left);  // the usual case needs no tests
      totals[round] += pairwise_sum<kMaxKSplits>([&](int i) { return partials[i]; });
    }
    if (p.stats && stat < p.num_stats()) p.stats[token * p.num_stats() + stat] = totals[round];
  }
  return coefficients.logits([&](int stat) {
    float value = __shfl_sync(kFullMask, totals[0], stat);
#pragma unroll
    for (int round = 1; round < kRounds; ++round) {
      const float other = __shfl_sync(kFullMask, totals[round], stat);
      if (stat >= round * kWarpSize) value = other;
    }
    return value;
  });
}

constexpr int kReduceWarps = 8;

template <int kLanes>
__global__ __launch_bounds__(kReduceWarps* kWarpSize,
                             1) void reduce_kernel(const __grid_constant__ ReduceParams p) {
  const int token = __shfl_sync(kFullMask, (blockIdx.x * blockDim.x + threadIdx.x) / kWarpSize, 0);
  const auto coefficients = await_partials<kLanes>(p, p.num_streams);
  if (token >= p.partials.num_tokens) return;
  const auto logits = read_logits(p, coefficients, token, [] {});
  coefficients.store_mixes(logits, token, threadIdx.x % kWarpSize < kLanes);
}

}  // namespace slotmap::mhc::splitk
