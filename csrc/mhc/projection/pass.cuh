// What the kernels of one pass over the projection share. The first leaves each piece's statistics
// in scratch memory, and the second adds them.
#pragma once

#include "mhc/launch.h"
#include "mhc/tile_product.cuh"

namespace slotmap::mhc::projection {

constexpr int kWarps = kStrands;
constexpr int kThreads = kWarps * kWarpSize;

struct PassParams : Params {
  Partials partials;
  bool is_last;  // no kernel of the same call follows the pass
};

// Of the grid (pieces, shares of the tiles, groups of kBlocks * 8 mixes).
template <int kBlocks>
struct Share {
  static constexpr int kMixes = kBlocks * kBlockMixes, kStats = kFirstMixStat + kMixes;
  using WarpStats = float[kWarps][kTileTokens][kStats];

  const int first_token = blockIdx.y * kTileTokens, stride = gridDim.y * kTileTokens;
  const int first_mix = blockIdx.z * kMixes;

  // All threads call this with their warp's sums for the tile that starts at `token`. They must
  // pass another barrier before they use `stats` again.
  template <class Sums>
  SLOTMAP_DEVICE void hand_in(const Sums& sums, WarpStats& stats, int token,
                              const PassParams& p) const {
    const Partials& partials = p.partials;
    const int warp = threadIdx.x / kWarpSize;
    sums.hand_over([&](int stat, int row, float value) { stats[warp][row][stat] = value; });
    __syncthreads();

    const int row = threadIdx.x / kStats, stat = threadIdx.x % kStats;
    const bool is_mine = stat == kSquaresStat ? first_mix == 0 : first_mix + stat < p.num_stats();
    if (row < kTileTokens && token + row < partials.num_tokens && is_mine) {
      *partials.at(token + row, blockIdx.x, first_mix + stat) =
          sum_in_turn<kWarps>([&](int w) { return stats[w][row][stat]; });
    }
  }
};

template <int kMostStreams>
SLOTMAP_DEVICE float total(const Partials& partials, int token, int stat) {
  const float* const first = partials.at(token, 0, stat);
  return sum_in_turn<kMaxSlices>(
      [&](int piece) { return first[piece * Partials::stride_for(kMostStreams)]; },
      partials.num_pieces);
}

}  // namespace slotmap::mhc::projection
