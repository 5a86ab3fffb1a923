// The first pass over the activations: the row reductions that columns_kernel needs at every
// column. Grid: tokens. A CTA owns a token, and its threads stride over the columns.
//
// With c the collapse, u = gain * d_output, r = rsqrt(mean(c²) + eps) and s[i] stream i:
//   d_collapse = r * u - pull * c, where pull = r³ * mean(u * c)
//   d_pre_mix[i] = sum(d_collapse * s[i]) = r * sum(u * s[i]) - pull * sum(c * s[i])
// The last form needs no sum to be known first, so one pass finds them all.
#pragma once

#include "mhc/backward/params.cuh"
#include "mhc/common/coefficients.cuh"

namespace slotmap::mhc::backward {

constexpr int kRowWarps = 4;
constexpr int kRowThreads = kRowWarps * kWarpSize;

// The forward pass's own mix, again from its statistics, for all lanes.
template <int kStreams>
SLOTMAP_DEVICE Floats<kStreams> own_mix(const Params& p, int64_t token, int n) {
  const float mine = Coefficients<kStreams>(p, n).pre_mix(
      [&](int stat) { return p.stats[token * p.num_stats() + min(stat, n)]; });
  if (threadIdx.x < n) p.pre_mix[token * n + threadIdx.x] = mine;
  return from_first_lanes<kStreams>(mine);
}

template <class T, int kStreams>
__global__ __launch_bounds__(kRowThreads) void rows_kernel(const __grid_constant__ KernelParams p) {
  constexpr int kWidth = kStreams == kTunedStreams ? 16 / sizeof(T) : 2;
  using TileAccessor = TileAccessor<T, kWidth, kStreams>;
  // Sums of u, and of c, times each stream and then times c.
  constexpr int kTerms = kStreams + 1;
  __shared__ float warp_sums[2][kTerms][kRowWarps];
  // Last to first, so that the second pass finds its first tokens in L2.
  const int64_t token = p.num_tokens - 1 - blockIdx.x;
  const int n = TileAccessor::streams(p);

  ptx::pdl_wait_and_launch_dependents();
  UsedMixes<kStreams> mixes;
  if (p.x) mixes.read_post(p.post_mix + token * n, p.comb_mix + token * n * n, p.comb_mix, n);
  if (p.collapse == Collapse::kCarried) mixes.read_pre(p.pre_mix + token * n, n);
  if (p.collapse == Collapse::kOwn) mixes.pre = own_mix<kStreams>(p, token, n);

  float sums[2][kTerms] = {};
#pragma unroll 1
  for (int column = threadIdx.x * kWidth; column < p.hidden; column += kRowThreads * kWidth) {
    const TileAccessor accessor(p, token, column);
    const auto streams = accessor.read_streams(p.residual);
    const auto x = accessor.read(p.x), output_grad = accessor.read(p.grads.layer_input);
    Floats<kWidth> gain;
    gain.fill(1.f);
    if (p.norm_weight.data) {
      gain =
          load_weights<kWidth, TileAccessor::kVectorized>(p.norm_weight, column, p.hidden - column);
    }
    const Columns after(p.x ? posted(streams, x, mixes.post, n) : streams, n);
    Floats<kWidth> factors[2] = {widen(output_grad),
                                 mixes.collapse(after, p.collapse == Collapse::kFirst)};
#pragma unroll
    for (int e = 0; e < kWidth; ++e) factors[0][e] *= gain[e];
#pragma unroll
    for (int i = 0; i < 2 * kTerms; ++i) {
      const int term = i % kTerms;
      add_dot(sums[i / kTerms][term], factors[i / kTerms],
              term < kStreams ? after.streams[term % kStreams] : factors[1]);
    }
  }

#pragma unroll
  for (int i = 0; i < 2 * kTerms; ++i) {
    const float sum = lane_sum<kWarpSize>(sums[i / kTerms][i % kTerms]);
    if (threadIdx.x % kWarpSize == 0)
      warp_sums[i / kTerms][i % kTerms][threadIdx.x / kWarpSize] = sum;
  }
  __syncthreads();
  const int i = threadIdx.x;
  if (i >= n) return;
  const auto total = [&](int factor, int term) {
    return pairwise_sum<kRowWarps>([&](int warp) { return warp_sums[factor][term][warp]; });
  };
  float mix_grad = total(0, i);
  if (p.norm_weight.data) {
    const float inverse = inverse_rms(total(1, kStreams), p.hidden, p.config.norm_eps);
    // In this order, since the cube alone may overflow.
    const float pull = total(0, kStreams) * ptx::reciprocal(p.hidden) * inverse * inverse * inverse;
    if (i == 0) p.factors[token] = {inverse, pull};
    mix_grad = fmaf(-pull, total(1, i), inverse * mix_grad);
  }
  if (p.grads.pre_mix) p.grads.pre_mix[token * n + i] = mix_grad;
}

}  // namespace slotmap::mhc::backward
