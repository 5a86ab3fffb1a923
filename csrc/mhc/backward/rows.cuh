// The first pass over the activations: the row reductions that columns_kernel needs at every
// column. Grid: tokens. A CTA owns a token, and its threads stride over the columns.
//
// With c the collapse, u = gain * d_output, r = rsqrt(mean(c²) + eps) and s[j] stream j:
//   d_collapse = r * u - pull * c, where pull = r³ * mean(u * c)
//   d_pre_mix[j] = sum(d_collapse * s[j]) = r * sum(u * s[j]) - pull * sum(c * s[j])
// The last form needs no sum to be known first, so one pass finds them all. And post is linear, so
// the pass takes the sums over its sources, and post then mixes those few numbers.
#pragma once

#include "mhc/backward/accessor.cuh"
#include "mhc/common/coefficients.cuh"

namespace slotmap::mhc::backward {

constexpr int kRowWarps = 4;
constexpr int kRowThreads = kRowWarps * kWarpSize;

// The collapse's weight for stream lane % kStreams.
template <int kStreams>
SLOTMAP_DEVICE float used_pre_mix(const Params& p, int64_t token) {
  const int n = p.num_streams, j = threadIdx.x % kStreams;
  if (j >= n || p.collapse == Collapse::kFirst) return j == 0;
  if (p.collapse == Collapse::kCarried) return p.pre_mix[token * n + j];
  const float own = Coefficients<kStreams>(p, n).pre_mix(
      [&](int stat) { return p.stats[token * p.num_stats() + stat]; });
  if (threadIdx.x < n) p.pre_mix[token * n + j] = own;
  return own;
}

template <class Layout>
__global__ __launch_bounds__(kRowThreads) void rows_kernel(const __grid_constant__ KernelParams p) {
  using Accessor = TileAccessor<Layout>;
  constexpr int kStreams = Layout::kStreams, kWidth = Layout::kWidth, kSources = 1 + kStreams;
  // Sums of u, and of c, times each source and then times c.
  constexpr int kTerms = kSources + 1;
  __shared__ float warp_sums[2 * kTerms][kRowWarps];
  // Last to first, so that the second pass finds its first tokens in L2.
  const int64_t token = p.num_tokens - 1 - blockIdx.x;
  const int j = threadIdx.x % kStreams;
  int column = threadIdx.x * kWidth;
  Accessor accessor(p, token, column);

  typename Accessor::Streams residual;
  typename Accessor::Vector x{}, output_grad;
  const auto request = [&] {
    residual = accessor.read_residual();
    if (p.x) x = accessor.read_row(p.x, p.x_dtype);
    output_grad = accessor.read_row(p.grads.layer_input, p.layer_input_dtype);
  };
  ptx::pdl_wait_and_launch_dependents();
  if (column < p.hidden) request();

  Floats<kSources> into_stream, into_collapse;  // each source's weight in stream j, and in c
#pragma unroll
  for (int k = 0; k < kSources; ++k) into_stream[k] = source_weight(p, token, k, j);
  const float pre_mix = used_pre_mix<kStreams>(p, token);
#pragma unroll
  for (int k = 0; k < kSources; ++k)
    into_collapse[k] = lane_sum<kStreams>(into_stream[k] * pre_mix);

  Floats<2 * kTerms> sums{};
#pragma unroll 1
  while (column < p.hidden) {
    Floats<kWidth> gain, terms[kTerms];
    gain.fill(1.f);
    if (p.has_norm) {
      gain = load_weights<kWidth, Layout::kVectorized>(p.norm_weight, column, p.hidden - column);
    }
    auto u = widen_raw(p.layer_input_dtype, output_grad);
#pragma unroll
    for (int e = 0; e < kWidth; ++e) u[e] *= gain[e];
    auto& c = terms[kSources];
    c = scaled(into_collapse[0], terms[0] = widen_raw(p.x_dtype, x));
#pragma unroll
    for (int k = 1; k < kSources; ++k)
      add_scaled(c, into_collapse[k], terms[k] = widen(residual[k - 1]));
#pragma unroll
    for (int k = 0; k < kTerms; ++k) {
      sums[k] = dot(u, terms[k], sums[k]);
      sums[kTerms + k] = dot(c, terms[k], sums[kTerms + k]);
    }
    column += kRowThreads * kWidth, accessor.skip_columns(kRowThreads * kWidth);
    if (column < p.hidden) request();
  }

  const float sum = scatter_lane_sums<1, kWarpSize>(sums)[0];
  if (const int lane = threadIdx.x % kWarpSize; lane < 2 * kTerms) {
    warp_sums[lane][threadIdx.x / kWarpSize] = sum;
  }
  __syncthreads();
  if (threadIdx.x >= p.num_streams) return;
  enum Factor { kU, kC };
  const auto total = [&](Factor factor, int term) {
    return pairwise_sum<kRowWarps>(
        [&](int warp) { return warp_sums[factor * kTerms + term][warp]; });
  };
  const auto with_stream = [&](Factor factor) {
    return sequential_sum<kSources>([&](int k) { return into_stream[k] * total(factor, k); });
  };
  float mix_grad = with_stream(kU);
  if (p.has_norm) {
    const float inverse = inverse_rms(total(kC, kSources), p.hidden, p.config.norm_eps);
    // In this order, since the cube alone may overflow.
    const float pull =
        total(kU, kSources) * ptx::reciprocal(p.hidden) * inverse * inverse * inverse;
    if (j == 0) p.norms[token] = {inverse, pull};
    mix_grad = fmaf(-pull, with_stream(kC), inverse * mix_grad);
  }
  if (p.grads.pre_mix) p.grads.pre_mix[token * p.num_streams + j] = mix_grad;
}

}  // namespace slotmap::mhc::backward
