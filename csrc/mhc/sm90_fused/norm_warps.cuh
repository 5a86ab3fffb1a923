// The norm warps: once every CTA's sum of squares is in, they apply the RMSNorm, store the layer
// input and any FP8 copy, and release the stage. Eight lanes own one token of each tile, and a lane
// 8 columns of each of its K tiles.
#pragma once

#include "mhc/common/outputs.cuh"
#include "mhc/sm90_fused/cta.cuh"

namespace slotmap::mhc::sm90_fused {

constexpr int kNormLanes = kNormWarps * kWarpSize / kTileTokens;  // of a token
constexpr int kNormColumns = kKTileColumns / kNormLanes;          // of a lane
static_assert(kNormLanes == kMaxSlices / 2);

// Puts the CTA's gain in shared memory as fp32: ones, if the op has no norm.
template <class Cta>
SLOTMAP_DEVICE void load_gain(const Cta& cta, int thread) {
  const Weights& weights = cta.params.norm_weight;
  const int column = thread * kNormColumns, index = cta.first_column() + column;
  if (column < Cta::kKTiles * kKTileColumns) {
    Floats<kNormColumns> gain;
    gain.fill(1.f);
    if (weights.data && cta.has_k_tile(column / kKTileColumns)) {
      ptx::prefetch_l2(weights.address(index));
      if (!cta.params.config.static_weights) ptx::pdl_wait();
      gain = load_weights<kNormColumns>(weights, index);
    }
    store(cta.shared.gain + column, narrow<float>(gain));
  }
  __syncwarp();
  ptx::named_barrier_sync<kNormBarrier>(kNormWarps * kWarpSize);
}

// Stores a tile's layer input, layer_input(k_tile), and then its FP8 copy. The registers cannot
// keep it until the groups' amax is known, so it takes the place of the collapse. Rows past the
// batch take part, and store nothing.
template <class Cta, class Normalized>
SLOTMAP_DEVICE void store_with_fp8(const Cta& cta, int tile, unsigned thread,
                                   Normalized layer_input) {
  const unsigned row = thread / kNormLanes, column = thread % kNormLanes * kNormColumns;
  const int token = cta.first_token(tile) + row;
  const bool exists = cta.has_token(tile, row);
  auto& held = cta.shared.spare[tile % cta.kStages];
  const int offset = held[0].offset(row, column);

  const LayerInput<typename Cta::T> out(cta.params, cta.element(token, column));
  Floats<Cta::kKTiles> own;
#pragma unroll
  for (int k_tile = 0; k_tile < Cta::kKTiles; ++k_tile) {
    const auto vector = layer_input(k_tile);
    if (exists) out.store(vector, k_tile * kKTileColumns);
    held[k_tile].write(offset, vector);
    own[k_tile] = amax(vector);
  }
  const auto store_copy = [&](const auto& copy) {
    copy.store_slice(
        own, [&](int k_tile) { return held[k_tile].template read<kNormColumns>(offset); }, exists);
  };
  if constexpr (Cta::kKTiles % 2) {  // a large group would lie in two CTAs
    store_copy(Fp8Copy<Fp8Out::kSmallGroup>(cta.params, token, cta.first_column() + column));
  } else {
    with_fp8_copy(cta.params, token, cta.first_column() + column, store_copy);
  }
}

template <class Cta>
SLOTMAP_DEVICE void run_norm_warp(const Cta& cta) {
  const KernelParams& p = cta.params;
  auto& shared = cta.shared;
  const int thread = threadIdx.x - kFirstNormWarp * kWarpSize;
  const int row = thread / kNormLanes, lane = thread % kNormLanes, column = lane * kNormColumns;

  load_gain(cta, thread);
  ptx::cluster_wait();
  ptx::pdl_wait();

  for (int tile = 0; tile < cta.num_tiles(); ++tile) {
    const int stage = tile % cta.kStages, token = cta.first_token(tile) + row;
    const typename Cta::NormSlotState slot(tile);
    shared.norms_ready[slot.index].wait_for_cluster(slot.phase);
    const float squares = sum_of_slices(shared.norms[slot.index][row], cta.ctas(), lane);
    const float inverse =
        p.norm_weight.data ? inverse_rms(squares, cta.hidden(), p.config.norm_eps) : 1.f;
    const auto layer_input = [&](int k_tile) {
      const auto& held = shared.spare[stage][k_tile];
      const auto gain = widen(load<kNormColumns>(shared.gain + k_tile * kKTileColumns + column));
      return normalized(held.template read<kNormColumns>(held.offset(row, column)), inverse, gain);
    };
    if constexpr (Cta::kFp8) {
      store_with_fp8(cta, tile, thread, layer_input);
    } else if (p.layer_input && cta.has_token(tile, row)) {
      const LayerInput<typename Cta::T> out(p, cta.element(token, column));
#pragma unroll 2  // more would spill
      for (int k_tile = 0; k_tile < Cta::kKTiles && cta.has_k_tile(k_tile); ++k_tile) {
        out.store(layer_input(k_tile), k_tile * kKTileColumns);
      }
    }
    shared.empty[stage].arrive();
  }
  __syncwarp();
  ptx::cluster_arrive();
}

}  // namespace slotmap::mhc::sm90_fused
