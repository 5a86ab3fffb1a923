// The project warps: they hold the slice's weights, and send each tile's statistics on.
// A warp owns one strand of it.
#pragma once

#include "mhc/sm90_fused/cta.cuh"

namespace slotmap::mhc::sm90_fused {

// Starts the slice's weights towards L2, which is safe whoever still writes them. Every cluster
// is about to load them all, so each asks for a share of the lines.
template <class Cta>
SLOTMAP_DEVICE void prefetch_weights(const Cta& cta) {
  constexpr int kLineColumns = 32;  // of fp32
  constexpr int kRowLines =
      Cta::kChunks * kChunkColumns / kLineColumns;  // with fn as [mixes * n, H]
  const int lines = cta.params.num_mixes * kStreams * kRowLines;
  const int stride = kProjectWarps * kWarpSize * gridDim.y;
#pragma unroll 1
  for (int line = threadIdx.x * gridDim.y + blockIdx.y; line < lines; line += stride) {
    const int column = cta.first_column() + line % kRowLines * kLineColumns;
    if (!cta.has_chunk(line % kRowLines * kLineColumns / kChunkColumns)) continue;
    ptx::prefetch_line(cta.params.fn.address(line / kRowLines * cta.hidden() + column));
  }
}

template <class Cta>
SLOTMAP_DEVICE void project(const Cta& cta, int warp) {
  const KernelParams& p = cta.params;
  auto& shared = cta.shared;
  const int lane = threadIdx.x % kWarpSize;
  const int q = lane / 4, t = lane % 4;
  const int stream = warp % kStreams;
  const int first_step = warp / kStreams * Cta::kChunks;  // two steps a chunk, and two spans
  const int column = first_step * kStepColumns + t * kLaneColumns;  // this lane's first

  prefetch_weights(cta);
  __syncwarp();
  if (!p.config.static_weights) ptx::wait_for_predecessor();
  constexpr int kHeld = Cta::kHeldChunks;
  TileProduct<kHeld> product;
  with_type(p.fn.dtype, [&]<class W>(W) {
    const auto read = [&](int step, int block) {
      const int mix =
          min(block * kBlockMixes + q, p.num_mixes - 1);  // later rows' sums are ignored
      const W* row = static_cast<const W*>(p.fn.data) +
                     ((mix * kStreams + stream) * cta.hidden() + cta.first_column() + column);
      return load_up_to<kLaneColumns, true>(row + step * kStepColumns,
                                            cta.has_chunk((first_step + step) / 2));
    };
    if constexpr (Cta::kChunks > kHeld) {
      shared.last_weights[threadIdx.x].load_weights(
          [&](int, int block) { return read(kHeld, block); });
    }
    product.load_weights(read);
  });
  __syncwarp();
  ptx::cluster_wait();
  shared.weights_loaded.arrive();

  for (int tile = 0; tile < cta.num_tiles(); ++tile) {
    const typename Cta::Stage stage(tile);
    (p.x ? shared.posted : shared.fetched)[stage.index].wait(stage.phase);
    typename decltype(product)::Sums sums{};
    const auto read = [&](int step) {
      const unsigned at = first_step + step;
      const auto& chunk = shared.streams[stage.index][stream][at / 2];
      const int offset = chunk.offset(row_of(q) % Cta::kTokens, t * kLaneColumns);
      return chunk.template read<kLaneColumns>(offset ^ chunk.offset(0, at % 2 * kStepColumns));
    };
#pragma unroll
    for (int step = 0; step < kHeld; ++step) product.accumulate(sums, step, read(step));
    if constexpr (Cta::kChunks > kHeld)
      shared.last_weights[threadIdx.x].accumulate(sums, 0, read(kHeld));

    Stats& stats = shared.warp_stats[tile % 2][warp];
    sums.hand_over(
        [&](int stat, int token, float value) { stats.at[stat][row_of(token)] = value; });
    // One barrier a tile is enough: the next tile writes the other half of warp_stats.
    ptx::sync_roles<kProjectBarrier>(kProjectWarps * kWarpSize);
    if (threadIdx.x == kProjectWarps * kWarpSize - 1) shared.released[stage.index].arrive();
    if (const int vector = threadIdx.x; vector < Stats::kVectors) {
      const int turn = cta.turn(tile);
      float4 sum{};
#pragma unroll 1  // more would spill
      for (int first = 0; first < kProjectWarps; first += kStreams) {
        sum = sum +
              pairwise_sum<kStreams>(
                  [&](int strand) { return shared.warp_stats[tile % 2][strand].vector(vector); },
                  first);
      }
      ptx::send(sum, cta.owner(tile),
                &shared.cta_stats[turn * cta.slices() + cta.rank()].vector(vector),
                shared.stats_ready[turn]);
    }
    __syncwarp();
  }
  ptx::cluster_arrive();
}

}  // namespace slotmap::mhc::sm90_fused
