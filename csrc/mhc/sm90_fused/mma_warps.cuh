// The MMA warps: consumers that hold the CTA's weights in registers, and multiply each tile by
// them. A warp's K range is one stream's half of a slice. The eight warps add their sums in
// shared memory, and send the CTA's partial sums to the tile's owner.
#pragma once

#include "mhc/sm90_fused/cta.cuh"

namespace slotmap::mhc::sm90_fused {

// Starts the CTA's weights towards L2, which is safe whoever still writes them. Every cluster
// is about to load them all, so each asks for some of the lines.
template <class Cta>
SLOTMAP_DEVICE void prefetch_weights(const Cta& cta) {
  constexpr int kLineColumns = 32;  // of fp32
  constexpr int kRowLines =
      Cta::kKTiles * kKTileColumns / kLineColumns;  // with fn as [mixes * n, H]
  const int lines = cta.params.num_mixes * kStreams * kRowLines;
  const int stride = kMmaWarps * kWarpSize * gridDim.y;
#pragma unroll 1
  for (int line = threadIdx.x * gridDim.y + blockIdx.y; line < lines; line += stride) {
    const int column = cta.first_column() + line % kRowLines * kLineColumns;
    if (!cta.has_k_tile(line % kRowLines * kLineColumns / kKTileColumns)) continue;
    ptx::prefetch_l2(cta.params.fn.address(line / kRowLines * cta.hidden() + column));
  }
}

// Adds one vector of a slice's statistics over its warps, and sends it after the CTA's last slice.
template <class Cta>
SLOTMAP_DEVICE void add_warps(const Cta& cta, int tile, int slice, Stats* by_warp) {
  auto& shared = cta.shared;
  const int vector = threadIdx.x, turn = cta.turn(tile);
  float4 sum{};
#pragma unroll 1  // more would spill
  for (int first = 0; first < kMmaWarps; first += kStreams) {
    sum =
        sum + pairwise_sum<kStreams>([&](int warp) { return by_warp[warp].vector(vector); }, first);
  }
  float4& kept = shared.first_slice_stats.vector(vector);
  if (slice + 1 < Cta::kSlices) return void(kept = sum);
  ptx::st_async(slice == 0 ? sum : kept + sum, cta.owner(tile),
                &shared.cta_stats[turn * cta.ctas() + cta.rank()].vector(vector),
                shared.stats_ready[turn]);
}

template <class Cta>
SLOTMAP_DEVICE void run_mma_warp(const Cta& cta, int warp) {
  const KernelParams& p = cta.params;
  auto& shared = cta.shared;
  const int lane = threadIdx.x % kWarpSize;
  const int q = lane / 4, t = lane % 4;
  const int stream = warp % kStreams;
  constexpr int kSteps = Cta::kKTiles / Cta::kSlices;  // of a K range: half of a slice's
  const int first_step = warp / kStreams * kSteps;
  const int column = first_step * kStepColumns + t * kLaneColumns;  // this lane's first
  const auto past_first = [](int step) { return step + step / kSteps * kSteps; };

  prefetch_weights(cta);
  __syncwarp();
  if (!p.config.static_weights) ptx::pdl_wait();
  constexpr int kInRegisters = Cta::kRegisterKTiles;
  WarpMma<kInRegisters> mma;
  with_type(p.fn.dtype, [&]<class W>(W) {
    const auto read = [&](int step, int block) {
      const int mix =
          min(block * kBlockMixes + q, p.num_mixes - 1);  // later rows' sums are ignored
      const W* row = static_cast<const W*>(p.fn.data) +
                     ((mix * kStreams + stream) * cta.hidden() + cta.first_column() + column);
      return load_up_to<kLaneColumns, true>(row + past_first(step) * kStepColumns,
                                            cta.has_k_tile((first_step + past_first(step)) / 2));
    };
    if constexpr (Cta::kKTiles > kInRegisters) {
      shared.last_weights[threadIdx.x].load_weights(
          [&](int, int block) { return read(kInRegisters, block); });
    }
    mma.load_weights(read);
  });
  __syncwarp();
  ptx::cluster_wait();
  shared.weights_loaded.arrive();

  for (int tile = 0; tile < cta.num_tiles(); ++tile) {
    const typename Cta::StageState stage(tile);
    (p.x ? shared.posted : shared.full)[stage.index].wait(stage.phase);
    const auto read = [&](int step) {
      const unsigned at = first_step + past_first(step);
      const auto& k_tile = shared.streams[stage.index][stream][at / 2];
      const int offset = k_tile.offset(row_of(q) % Cta::kTokens, t * kLaneColumns);
      return k_tile.template read<kLaneColumns>(offset ^ k_tile.offset(0, at % 2 * kStepColumns));
    };
#pragma unroll
    for (int slice = 0; slice < Cta::kSlices; ++slice) {
      typename decltype(mma)::Sums sums{};
#pragma unroll
      for (int step = slice * kSteps; step < (slice + 1) * kSteps; ++step) {
        if (step < kInRegisters) mma.accumulate(sums, step, read(step));
        if constexpr (Cta::kKTiles > kInRegisters) {
          if (step == kInRegisters)
            shared.last_weights[threadIdx.x].accumulate(sums, 0, read(step));
        }
      }
      auto& warp_stats = shared.warp_stats[(tile * Cta::kSlices + slice) % 2];
      sums.for_each_stat([&](int stat, int token, float value) {
        warp_stats[warp].at[stat][row_of(token)] = value;
      });
      // One barrier a slice is enough: the next writes the other half of warp_stats.
      ptx::named_barrier_sync<kMmaBarrier>(kMmaWarps * kWarpSize);
      if (slice + 1 == Cta::kSlices && threadIdx.x == kMmaWarps * kWarpSize - 1) {
        shared.empty[stage.index].arrive();
      }
      if (threadIdx.x < Stats::kVectors) add_warps(cta, tile, slice, warp_stats);
      __syncwarp();
    }
  }
  ptx::cluster_arrive();
}

}  // namespace slotmap::mhc::sm90_fused
