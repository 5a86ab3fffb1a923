// The project warps: they hold the slice's weights, and send each tile's statistics on.
// A warp owns one strand of it.
#pragma once

#include "mhc/hopper/cta.cuh"

namespace slotmap::mhc::hopper {

// The tile's row for an mma's token. With neighbours four rows apart, loads cover all banks.
SLOTMAP_DEVICE int row_of(int mma_token) { return mma_token % 2 * 4 + mma_token / 2; }

// Starts the slice's weights towards L2, which is safe whoever still writes them.
template <class Cta>
SLOTMAP_DEVICE void prefetch_weights(const Cta& cta) {
  constexpr int kLineColumns = 32;  // of fp32
  constexpr int kRowLines =
      Cta::kChunks * kChunkColumns / kLineColumns;  // with fn as [mixes * n, H]
  const int lines = cta.params.num_mixes * kStreams * kRowLines;
#pragma unroll 1
  for (int line = threadIdx.x; line < lines; line += kProjectWarps * kWarpSize) {
    const int column = cta.first_column() + line % kRowLines * kLineColumns;
    if (!cta.has_chunk(line % kRowLines * kLineColumns / kChunkColumns)) continue;
    ptx::prefetch_line(cta.params.fn.address(line / kRowLines * cta.hidden() + column));
  }
}

template <class Cta>
SLOTMAP_DEVICE void project(const Cta& cta) {
  const KernelParams& p = cta.params;
  auto& shared = cta.shared;
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const int q = lane / 4, t = lane % 4;
  const Strand strand(warp);
  const int column = strand.column + t * kLaneColumns;  // this lane's first, in every chunk

  if (!p.config.static_weights) {
    if (blockIdx.y == 0) prefetch_weights(cta);  // the first cluster to start does it for all
    __syncwarp();
    ptx::wait_for_predecessor();
  }
  constexpr int kHeld = Cta::kHeldChunks;
  TileProduct<kHeld> product;
  with_type(p.fn.dtype, [&]<class W>(W) {
    const auto read = [&](int chunk, int block) {
      const int mix =
          min(block * kBlockMixes + q, p.num_mixes - 1);  // later rows' sums are ignored
      const W* row =
          static_cast<const W*>(p.fn.data) +
          ((mix * kStreams + strand.stream) * cta.hidden() + cta.first_column() + column);
      return load_up_to<kLaneColumns, true>(row + chunk * kChunkColumns, cta.has_chunk(chunk));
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
    const auto read = [&](int chunk) {
      const bf16* elements = shared.streams[stage.index][strand.stream][chunk].elements;
      return load<kLaneColumns>(elements + Chunk::offset(row_of(q), column));
    };
#pragma unroll
    for (int chunk = 0; chunk < kHeld; ++chunk) product.accumulate(sums, chunk, read(chunk));
    if constexpr (Cta::kChunks > kHeld)
      shared.last_weights[threadIdx.x].accumulate(sums, 0, read(kHeld));

    Stats& stats = shared.warp_stats[tile % 2][warp];
    sums.hand_over(
        [&](int stat, int token, float value) { stats.at[stat][row_of(token)] = value; });
    // One barrier a tile is enough: the next tile writes the other half of warp_stats.
    ptx::sync_threads<kProjectBarrier, kProjectWarps * kWarpSize>();
    if (threadIdx.x == kProjectWarps * kWarpSize - 1) shared.released[stage.index].arrive();
    if (const int vector = threadIdx.x; vector < Stats::kVectors) {
      const int turn = cta.turn(tile);
      ptx::send(sum_of<kProjectWarps>(shared.warp_stats[tile % 2], kProjectWarps, vector),
                cta.owner(tile), &shared.cta_stats[turn * cta.slices() + cta.rank()].vector(vector),
                shared.stats_ready[turn]);
    }
    __syncwarp();
  }
  ptx::cluster_arrive();
}

}  // namespace slotmap::mhc::hopper
