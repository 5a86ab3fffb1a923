// The coefficient warp: for each tile that this CTA owns, it adds up the cluster's partial sums and
// makes the mixes. Four lanes own a token. The CTAs take turns, so that Sinkhorn's latency stalls
// no other tile.
#pragma once

#include "mhc/sm90_fused/cta.cuh"

namespace slotmap::mhc::sm90_fused {

// Hands a tile's pre_mix to every CTA. All have sent its statistics, so all hold it in a stage.
template <class Cta>
SLOTMAP_DEVICE void send_pre_mix(const Cta& cta, int tile, float mix) {
  const int lane = threadIdx.x % kWarpSize, stage = tile % cta.kStages;
  const auto of_stream = [&](int i) { return __shfl_sync(kFullMask, mix, i, kStreams); };
  const float4 mixes{of_stream(0), of_stream(1), of_stream(2), of_stream(3)};
  for (int first = 0; first < cta.ctas(); first += kStreams) {
    ptx::st_async(mixes, first + lane % kStreams, cta.shared.mixes[stage].pre[lane / kStreams],
                  cta.shared.pre_mix_ready[stage]);
  }
}

// One vector of the sum of the CTAs' statistics. It is pairwise, since neither loop has more than
// two rounds; unrolled, they would spill.
SLOTMAP_DEVICE float4 sum_of(Stats* by_cta, int ctas, int vector) {
  static_assert(kMaxSlices == 4 * kMinSlices);
  float4 sum{};
#pragma unroll 1
  for (int cta = 0; cta < ctas;) {
    float4 half{};
#pragma unroll 1
    do {
      half = half + pairwise_sum<kMinSlices>([&](int i) { return by_cta[i].vector(vector); }, cta);
      cta += kMinSlices;
    } while (cta % (2 * kMinSlices) != 0 && cta < ctas);
    sum = sum + half;
  }
  return sum;
}

template <class Cta>
SLOTMAP_DEVICE void run_coefficient_warp(const Cta& cta) {
  auto& shared = cta.shared;
  const int lane = threadIdx.x % kWarpSize, row = lane / kStreams;

  ptx::prefetch_l2(cta.params.scale.data);
  ptx::prefetch_l2(cta.params.base.data);
  if (!cta.params.config.static_weights) ptx::pdl_wait();
  const Coefficients<kStreams> coefficients(cta.params, kStreams);
  ptx::pdl_wait();
  ptx::cluster_wait();

  if (cta.rank() >= cta.num_tiles()) ptx::cluster_arrive();
  for (int tile = cta.rank(); tile < cta.num_tiles(); tile += cta.ctas()) {
    const int turn = cta.turn(tile);
    shared.stats_ready[turn].arrive(cta.ctas() * sizeof(Stats) / kWarpSize);
    shared.stats_ready[turn].wait_for_cluster(tile / kRound);
#pragma unroll 1
    for (int vector = lane; vector < Stats::kVectors; vector += kWarpSize) {
      shared.total_stats.vector(vector) =
          sum_of(shared.cta_stats + turn * cta.ctas(), cta.ctas(), vector);
    }
    shared.stats_read[turn].arrive();
    __syncwarp();

    const int token = cta.first_token(tile) + row;
    const auto stat = [&](int index) { return shared.total_stats.at[index][row]; };
    const auto logits = coefficients.logits(stat);
    if (cta.params.collapse == Collapse::kOwn) {
      send_pre_mix(cta, tile, coefficients.pre_mix(logits));
    }
    if (const Params& p = cta.params; p.stats && cta.has_token(tile, row)) {
#pragma unroll 1
      for (int s = lane % kStreams; s < p.num_stats(); s += kStreams) {
        p.stats[int64_t{token} * p.num_stats() + s] = stat(s);
      }
    }
    __syncwarp();
    // The other CTAs need not stay for the last Sinkhorn.
    if (tile + cta.ctas() >= cta.num_tiles()) ptx::cluster_arrive();
    coefficients.store_mixes(logits, token, cta.has_token(tile, row));
  }
}

}  // namespace slotmap::mhc::sm90_fused
