// The producer warp: it initializes the mbarriers, and keeps the pipeline full with TMA loads.
// The whole warp runs the loop, which keeps its values in the uniform registers that TMA takes. One
// elected lane issues the loads.
#pragma once

#include "mhc/sm90_fused/cta.cuh"
#include "mhc/tuning.h"

namespace slotmap::mhc::sm90_fused {

template <class Cta>
SLOTMAP_DEVICE void prefetch_tile(const Cta& cta, int tile) {
  const KernelParams& p = cta.params;
  if (ptx::elect_one()) {
    ptx::tma_prefetch(p.residual_map, cta.first_token(tile), cta.first_line());
    if (p.x) ptx::tma_prefetch(p.x_map, cta.first_token(tile), cta.first_line(cta.x_bytes()));
  }
  __syncwarp();
}

// Starts the first tile and its mixes towards L2 while the kernel ahead is still running.
template <class Cta>
SLOTMAP_DEVICE void prefetch_first_tile(const Cta& cta) {
  const KernelParams& p = cta.params;
  prefetch_tile(cta, 0);
  const int token = min(cta.first_token(0) + cta.rank() % Cta::kTokens, cta.num_tokens() - 1);
  if (p.x) ptx::prefetch_l2(p.post_mix + token * kStreams);
  if (p.comb_mix) ptx::prefetch_l2(p.comb_mix + token * kStreams * kStreams);
  if (p.pre_mix) ptx::prefetch_l2(p.pre_mix + token * kStreams);
}

template <class Cta>
SLOTMAP_DEVICE void load_tile(const Cta& cta, int tile, ptx::CachePolicy policy) {
  const KernelParams& p = cta.params;
  auto& shared = cta.shared;
  const int stage = typename Cta::StageState(tile).index;
  const int token = cta.first_token(tile), line = cta.first_line();
  const int mix_bytes = min(+Cta::kTokens, cta.num_tokens() - token) * kStreams * sizeof(float);
  const int64_t mix_offset = int64_t{token} * kStreams;
  ptx::Mbarrier& full = shared.full[stage];
  StagedMixes& mixes = shared.mixes[stage];

  ptx::pdl_wait();  // this late, so that the first tile's addresses are ready
  if (!ptx::elect_one()) return;
  int bytes = sizeof shared.streams[stage];
  ptx::tma_load(shared.streams[stage], p.residual_map, token, line, full, policy);
  if (p.is_broadcast) {
#pragma unroll 1
    for (int i = 1; i < kStreams; ++i) {
      ptx::tma_load(shared.streams[stage][i], p.residual_map, token, line, full, policy);
    }
  }
  if (p.x) {
    bytes += Cta::kTokens * Cta::kKTiles * kKTileColumns * cta.x_bytes() + mix_bytes;
    ptx::tma_load(shared.spare[stage], p.x_map, token, cta.first_line(cta.x_bytes()), full, policy);
    ptx::tma_load_1d(mixes.post, p.post_mix + mix_offset, mix_bytes, full);
  }
  if (p.comb_mix) {
    bytes += mix_bytes * kStreams;
    ptx::tma_load_1d(mixes.comb, p.comb_mix + mix_offset * kStreams, mix_bytes * kStreams, full);
  }
  if (p.pre_mix) {
    bytes += mix_bytes;
    ptx::tma_load_1d(mixes.pre, p.pre_mix + mix_offset, mix_bytes, full);
  }
  full.arrive(bytes);
  if (p.collapse == Collapse::kOwn) shared.pre_mix_ready[stage].arrive(sizeof mixes.pre);
}

template <class Cta>
SLOTMAP_DEVICE void run_producer_warp(const Cta& cta) {
  auto& shared = cta.shared;
  if (ptx::elect_one()) shared.init_barriers();
  __syncwarp();
  ptx::cluster_arrive();
  prefetch_first_tile(cta);
  const auto policy = ptx::CachePolicy::evict_first_if(cta.params.evicts_first);

  for (int tile = 0; tile < cta.num_tiles(); ++tile) {
    // No tile can be consumed until the weights are in, so later tiles wait for them. This one may
    // come as far as L2 meanwhile.
    if (tile == tuning::kTilesBeforeWeights) {
      prefetch_tile(cta, tile);
      shared.weights_loaded.wait(0);
    }
    if (const typename Cta::StageState stage(tile); stage.phase > 0) {
      shared.empty[stage.index].wait(stage.phase - 1);
      ptx::fence_proxy_async();
    }
    // A slot of `cta_stats` takes tile t, then tile t + 16. No CTA can get more than kMaxStages
    // tiles ahead of this one, so holding back tile t + 8 here keeps them all from overrunning it.
    if (const int finished = tile - (kRound - kMaxStages);
        finished >= 0 && cta.owner(finished) == cta.rank()) {
      shared.stats_read[cta.turn(finished)].wait(finished / kRound);
    }
    load_tile(cta, tile, policy);
    __syncwarp();
    // This warp initialized the mbarriers, so it loads the first tile before its cluster wait. It
    // must wait no later: racecheck holds the other warps at theirs until this one has come, so it
    // would block on them for ever.
    if (tile == 0) ptx::cluster_wait();
  }
  ptx::cluster_arrive();
}

}  // namespace slotmap::mhc::sm90_fused
