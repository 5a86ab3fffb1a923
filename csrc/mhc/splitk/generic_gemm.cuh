// The projection of any shape. A CTA keeps 1,024 columns of 24 rows of `fn` in its registers, and
// streams tokens past them.
#pragma once

#include "mhc/splitk/params.cuh"

namespace slotmap::mhc::splitk {

constexpr int kSegmentWarps = 8;
constexpr int kSegmentThreads = kSegmentWarps * kWarpSize;
constexpr int kSegmentSteps = 4;
constexpr int kWarpColumns = kStepColumns * kSegmentSteps;
constexpr int kSegmentColumns = kSegmentWarps * kWarpColumns;

// Of the grid (segments, shares of the tiles, groups of 24 mixes).
struct Share {
  using WarpStats = float[kSegmentWarps][kTileTokens][kTileStats];

  const int first_token = blockIdx.y * kTileTokens, stride = gridDim.y * kTileTokens;
  const int first_mix = blockIdx.z * kTileMixes;

  // All threads call this with their warp's sums for the tile that starts at `token`. They must
  // pass another barrier before they use `stats` again.
  SLOTMAP_DEVICE void hand_in(const TileSums<kTileBlocks>& sums, WarpStats& stats, int token,
                              const PassParams& p) const {
    const Partials& partials = p.partials;
    const int warp = threadIdx.x / kWarpSize;
    sums.hand_over([&](int stat, int row, float value) { stats[warp][row][stat] = value; });
    __syncthreads();

    const int row = threadIdx.x / kTileStats, stat = threadIdx.x % kTileStats;
    const bool is_mine = stat == kSquaresStat ? first_mix == 0 : first_mix + stat < p.num_stats();
    if (row < kTileTokens && token + row < partials.num_tokens && is_mine) {
      *partials.at(token + row, blockIdx.x, first_mix + stat) =
          pairwise_sum<kSegmentWarps>([&](int w) { return stats[w][row][stat]; });
    }
  }
};

// kWhole: rows of whole vectors.
template <class T, bool kWhole>
__global__ __launch_bounds__(kSegmentThreads) void segment_kernel(
    const __grid_constant__ PassParams p) {
  constexpr int kPrefetchTiles = 2;  // how far ahead of the registers L2 is filled
  __shared__ Share::WarpStats warp_stats[2];

  const Share share;
  const int warp = threadIdx.x / kWarpSize, q = threadIdx.x % kWarpSize / 4, t = threadIdx.x % 4;
  const int size = p.projection_size, num_tokens = p.partials.num_tokens;
  const int warp_column = blockIdx.x * kSegmentColumns + warp * kWarpColumns;
  const auto column = [&](int step) { return warp_column + (step * 4 + t) * kLaneColumns; };
  // Each of a quad's lanes prefetches a quarter of the warp's columns.
  const auto prefetch = [&](const void* row, int element_size) {
    const int quarter = warp_column + t * (kWarpColumns / 4);
    if (quarter < size) ptx::prefetch_line(static_cast<const char*>(row) + quarter * element_size);
  };
  const T* const flat = static_cast<const T*>(p.projection_input ? p.projection_input : p.residual);
  const auto token_row = [&](int token) { return flat + int64_t{token} * size; };
  const auto prefetch_token = [&](int token) {
    if (token < num_tokens) prefetch(token_row(token), sizeof(T));
  };

  if (blockIdx.y == 0) {  // the first share to start does it for all
    const int end = min(share.first_mix + kTileMixes, p.num_mixes);
    for (int mix = share.first_mix + q; mix < end; mix += kBlockMixes) {
      prefetch(p.fn.address(mix * size), size_of(p.fn.dtype));
    }
  }
  for (int ahead = 0; ahead < kPrefetchTiles; ++ahead) {
    prefetch_token(share.first_token + ahead * share.stride + q);
  }
  if (!p.config.static_weights) ptx::take_turn();
  TileProduct<kSegmentSteps> product;
  with_type(p.fn.dtype, [&]<class W>(W) {
    product.load_weights([&](int step, int block) {
      const int mix = share.first_mix + block * kBlockMixes + q, at = column(step);
      const W* from = static_cast<const W*>(p.fn.data) + mix * size + at;
      return load_up_to<kLaneColumns, kWhole>(from, mix < p.num_mixes ? size - at : 0);
    });
  });
  if (p.config.static_weights) ptx::take_turn();

  using Activations = std::array<Packed<T, kLaneColumns>, kSegmentSteps>;
  const auto fetch = [&](int token) {
    Activations vectors;
#pragma unroll
    for (int v = 0; v < kSegmentSteps; ++v) {
      const int count = token < num_tokens ? size - column(v) : 0;
      vectors[v] = load_up_to<kLaneColumns, kWhole>(token_row(token) + column(v), count);
    }
    return vectors;
  };

  Activations next = fetch(share.first_token + q);
  for (int token = share.first_token, buffer = 0; token < num_tokens;
       token += share.stride, buffer ^= 1) {
    const Activations activations = next;
    next = fetch(token + share.stride + q);
    prefetch_token(token + kPrefetchTiles * share.stride + q);
    TileProduct<kSegmentSteps>::Sums sums{};
#pragma unroll
    for (int step = 0; step < kSegmentSteps; ++step) {
      product.accumulate(sums, step, activations[step]);
    }
    share.hand_in(sums, warp_stats[buffer], token, p);
  }
}

}  // namespace slotmap::mhc::splitk
