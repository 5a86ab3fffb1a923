// Split-K GEMM for any shape, [T, K] @ fn.T -> partial sums [T, K splits, 1 + M], with nothing
// fused.
//
// Grid: (K splits, token splits, groups of 24 mixes). A CTA owns 1,024 columns of 24 rows of `fn`,
// and each warp keeps 128 of those columns in its registers. Tiles of 8 tokens come straight from
// global memory, loaded one tile ahead.
#pragma once

#include "mhc/splitk/params.cuh"

namespace slotmap::mhc::splitk {

constexpr int kGenericWarps = 8;
constexpr int kGenericThreads = kGenericWarps * kWarpSize;
constexpr int kGenericSteps = 4;
constexpr int kWarpColumns = kStepColumns * kGenericSteps;
constexpr int kGenericSplitColumns = kGenericWarps * kWarpColumns;

// A CTA's tokens and mixes.
struct TokenSplit {
  using WarpStats = float[kGenericWarps][kTileTokens][kTileStats];

  const int first_token = blockIdx.y * kTileTokens, stride = gridDim.y * kTileTokens;
  const int first_mix = blockIdx.z * kTileMixes;

  // All threads call this with their warp's sums for the tile that starts at `token`. They must
  // pass another barrier before they use `stats` again.
  SLOTMAP_DEVICE void store_partials(const Accumulators<kTileBlocks>& sums, WarpStats& stats,
                                     int token, const GemmParams& p) const {
    const Partials& partials = p.partials;
    const int warp = threadIdx.x / kWarpSize;
    sums.for_each_stat([&](int stat, int row, float value) { stats[warp][row][stat] = value; });
    __syncthreads();

    const int row = threadIdx.x / kTileStats, stat = threadIdx.x % kTileStats;
    const bool is_mine = stat == kSquaresStat ? first_mix == 0 : first_mix + stat < p.num_stats();
    if (row < kTileTokens && token + row < partials.num_tokens && is_mine) {
      *partials.at(token + row, blockIdx.x, first_mix + stat) =
          pairwise_sum<kGenericWarps>([&](int w) { return stats[w][row][stat]; });
    }
  }
};

// A lane's 8 columns, or as many as `count`, in loads of kWidth.
template <int kWidth, class T>
SLOTMAP_DEVICE Packed<T, kLaneColumns> load_lane(const T* from, int count) {
  if constexpr (kWidth == kLaneColumns / 2) {
    const Packed<T, kWidth> halves[] = {load_up_to<kWidth, true>(from, count),
                                        load_up_to<kWidth, true>(from + kWidth, count - kWidth)};
    Packed<T, kLaneColumns> whole;
    memcpy(&whole, halves, sizeof whole);
    return whole;
  } else {
    return load_up_to<kLaneColumns, kWidth == kLaneColumns>(from, count);
  }
}

// kWidth, the columns of a load, is 8, 4 or 1, and divides K.
template <class T, int kWidth>
__global__ __launch_bounds__(kGenericThreads) void generic_gemm_kernel(
    const __grid_constant__ GemmParams p) {
  constexpr int kPrefetchTiles = tuning::kGenericPrefetchTiles;
  __shared__ TokenSplit::WarpStats warp_stats[2];

  const TokenSplit split;
  const int warp = threadIdx.x / kWarpSize, q = threadIdx.x % kWarpSize / 4, t = threadIdx.x % 4;
  const int size = p.projection_size, num_tokens = p.partials.num_tokens;
  const int warp_column = blockIdx.x * kGenericSplitColumns + warp * kWarpColumns;
  const auto column = [&](int step) { return warp_column + (step * 4 + t) * kLaneColumns; };
  // Each of a quad's lanes prefetches a quarter of the warp's columns.
  const auto prefetch = [&](const void* row, int element_size) {
    const int quarter = warp_column + t * (kWarpColumns / 4);
    if (quarter < size) ptx::prefetch_l2(static_cast<const char*>(row) + quarter * element_size);
  };
  const T* const flat = static_cast<const T*>(p.projection_input ? p.projection_input : p.residual);
  const auto token_row = [&](int token) { return flat + int64_t{token} * size; };
  const auto prefetch_token = [&](int token) {
    if (token < num_tokens) prefetch(token_row(token), sizeof(T));
  };

  if (blockIdx.y == 0) {  // the first token split does it for all
    const int end = min(split.first_mix + kTileMixes, p.num_mixes);
    for (int mix = split.first_mix + q; mix < end; mix += kBlockMixes) {
      prefetch(p.fn.address(mix * size), size_of(p.fn.dtype));
    }
  }
  for (int ahead = 0; ahead < kPrefetchTiles; ++ahead) {
    prefetch_token(split.first_token + ahead * split.stride + q);
  }
  if (!p.config.static_weights) ptx::pdl_wait_and_launch_dependents();
  WarpMma<kGenericSteps> mma;
  with_type(p.fn.dtype, [&]<class W>(W) {
    mma.load_weights([&](int step, int block) {
      const int mix = split.first_mix + block * kBlockMixes + q, at = column(step);
      const W* from = static_cast<const W*>(p.fn.data) + mix * size + at;
      return load_lane<kWidth>(from, mix < p.num_mixes ? size - at : 0);
    });
  });
  if (p.config.static_weights) ptx::pdl_wait_and_launch_dependents();

  using Activations = std::array<Packed<T, kLaneColumns>, kGenericSteps>;
  const auto load_token = [&](int token) {
    Activations vectors;
#pragma unroll
    for (int v = 0; v < kGenericSteps; ++v) {
      const int count = token < num_tokens ? size - column(v) : 0;
      vectors[v] = load_lane<kWidth>(token_row(token) + column(v), count);
    }
    return vectors;
  };

  Activations next = load_token(split.first_token + q);
  for (int token = split.first_token, buffer = 0; token < num_tokens;
       token += split.stride, buffer ^= 1) {
    const Activations activations = next;
    next = load_token(token + split.stride + q);
    prefetch_token(token + kPrefetchTiles * split.stride + q);
    WarpMma<kGenericSteps>::Sums sums{};
#pragma unroll
    for (int step = 0; step < kGenericSteps; ++step) {
      mma.accumulate(sums, step, activations[step]);
    }
    split.store_partials(sums, warp_stats[buffer], token, p);
  }
}

}  // namespace slotmap::mhc::splitk
