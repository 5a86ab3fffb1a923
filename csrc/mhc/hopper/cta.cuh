// What the warps of a CTA share: its place in the grid, its memory and its barriers.
// docs/mhc-kernels.md draws the pipeline and argues why no buffer is overrun.
#pragma once

#include <algorithm>

#include "mhc/coefficients.cuh"
#include "mhc/tile_product.cuh"
#include "runtime/ptx_sm90.cuh"

namespace slotmap::mhc::hopper {

constexpr int kStreams = kTunedStreams;
constexpr int kMaxHeldChunks = 7;  // whose weights fit in the registers beside the other warps'
static_assert(kMaxSliceChunks == kMaxHeldChunks + 1);

// The roles. Each of the first two is whole warpgroups, and the rest share one.
constexpr int kProjectWarps = kStrands;
constexpr int kMixWarps = 4;
constexpr int kNormalizeWarps = 2;
constexpr int kFirstNormalizeWarp = kProjectWarps + kMixWarps;
constexpr int kFetchWarp = kFirstNormalizeWarp + kNormalizeWarps;
constexpr int kFinishWarp = kFetchWarp + 1;
constexpr int kThreads = (kFinishWarp + 1) * kWarpSize;
enum NamedBarrier { kProjectBarrier = 1, kNormalizeBarrier };

// A cluster has a CTA for each slice. They take turns to finish its tiles, and between them have
// room for the statistics of kRound tiles.
constexpr int kRound = kMaxSlices;
constexpr int kMaxTurns = kRound / kMinSlices;  // of one CTA in a round
constexpr int kMaxStages = kRound / 2;          // see fetch()
constexpr int kMaxSharedBytes = 227 * 1024;

struct KernelParams : Params {
  CUtensorMap residual_map, x_map;  // as [streams, chunks, tokens, 64], with a slice for a box
  bool evicts_first;
  int rounds, extra_tiles;  // every cluster has `rounds` tiles, and the first few one more
};

// One chunk of a tile's tokens, as the copy engine's 128-byte swizzle lays it out.
struct alignas(1024) Chunk {
  bf16 elements[kTileTokens * kChunkColumns];

  static SLOTMAP_DEVICE int offset(int row, int column) {
    return row * kChunkColumns + (column ^ row * 8);
  }
};

// A tile's mixes, as the caller gave them; `pre` may come from the tile's finish warp instead.
struct alignas(16) Mixes {
  float post[kTileTokens][kStreams];
  float comb[kTileTokens][kStreams][kStreams];
  float pre[kTileTokens][kStreams];
};

struct alignas(16) Stats {
  static constexpr int kVectors = kTileStats * kTileTokens / 4;
  float at[kTileStats][kTileTokens];

  SLOTMAP_DEVICE float4& vector(int index) { return reinterpret_cast<float4*>(at)[index]; }
};

// One vector of the sum of `parts`.
template <int kBatch>
SLOTMAP_DEVICE float4 sum_of(Stats* parts, int count, int vector) {
  return sums_in_turn<kBatch>([&](int part) { return parts[part].vector(vector); }, count);
}

// A thread's weights for an eighth chunk, padded so that a warp's loads cover all banks.
struct LastWeights : TileProduct<1> {
  uint4 padding;
};

template <int kChunks, int kDepth>
struct SharedWith {
  static constexpr int kStages = kDepth;
  // A CTA that sends tile t's norms has released tile t - kStages. So every CTA has fetched that
  // tile, and has released tile t - 2 * kStages, whose slot this is.
  static constexpr int kNormSlots = 2 * kStages;

  // A ring of stages, each a tile's slice.
  Chunk streams[kStages][kStreams][kChunks];  // the residual; the post step works in place
  Chunk spare[kStages][kChunks];              // x, then the collapse until its norm arrives
  Mixes mixes[kStages];
  ptx::Barrier fetched[kStages], posted[kStages], gated[kStages], released[kStages];

  std::array<LastWeights, (kChunks > kMaxHeldChunks) * kProjectWarps * kWarpSize> last_weights;
  Stats warp_stats[2][kProjectWarps];
  Stats cta_stats[kRound], total_stats;  // the first is [turns, slices]
  ptx::Barrier weights_loaded, stats_ready[kMaxTurns], stats_read[kMaxTurns];

  alignas(16) float gain[kChunks * kChunkColumns];
  float norms[kNormSlots][kTileTokens][kMaxSlices];  // every slice's sum of squares
  ptx::Barrier collapsed[kNormSlots];

  SLOTMAP_DEVICE void init_barriers() {
    for (int stage = 0; stage < kStages; ++stage) {
      fetched[stage].init(1);
      posted[stage].init(kMixWarps * kWarpSize);
      gated[stage].init(1);
      released[stage].init(kNormalizeWarps * kWarpSize + 1);  // and one for the project warps
    }
    for (ptx::Barrier& barrier : collapsed) barrier.init(kMixWarps * kWarpSize);
    weights_loaded.init(kProjectWarps * kWarpSize);
    for (ptx::Barrier& barrier : stats_ready) barrier.init(kWarpSize);
    for (ptx::Barrier& barrier : stats_read) barrier.init(kWarpSize);
    ptx::Barrier::publish_inits();
  }
};

template <int kChunks, int kDepth = kMaxStages>
constexpr int deepest_ring() {
  if constexpr (sizeof(SharedWith<kChunks, kDepth>) <= kMaxSharedBytes) {
    static_assert(kDepth > 3, "the mix warps hold three stages, and one must be in flight");
    return kDepth;
  } else {
    return deepest_ring<kChunks, kDepth - 1>();
  }
}

// A tile's place in a ring of buffers, and the phase of that place's barriers.
template <int kSize>
struct RingPlace {
  int index, phase;

  SLOTMAP_DEVICE explicit RingPlace(unsigned tile) : index(tile % kSize), phase(tile / kSize) {}
};

// Clusters take the batch's tiles in turn. Each numbers its own from 0.
//
// kIsFull promises kMaxSlices slices with all their chunks. Otherwise those past the end of the row
// are fetched as zeros, meet weights of zero, and are not stored.
template <int kSliceChunks, bool kIsFull>
struct CtaOf {
  static constexpr int kChunks = kSliceChunks;
  static constexpr int kHeldChunks = std::min(kChunks, kMaxHeldChunks);
  using Shared = SharedWith<kChunks, deepest_ring<kChunks>()>;
  static constexpr int kStages = Shared::kStages;
  using Stage = RingPlace<kStages>;
  using NormSlot = RingPlace<Shared::kNormSlots>;

  const KernelParams& params;
  Shared& shared;

  SLOTMAP_DEVICE int hidden() const {
    return kIsFull ? kMaxSlices * kChunks * kChunkColumns : params.hidden;
  }
  SLOTMAP_DEVICE bool has_chunk(int chunk) const {
    return kIsFull || first_column() + chunk * kChunkColumns < params.hidden;
  }
  SLOTMAP_DEVICE int slices() const { return kIsFull ? kMaxSlices : gridDim.x; }
  SLOTMAP_DEVICE int rank() const { return blockIdx.x; }
  // The CTA that finishes a tile, and which of its turns in the round that is.
  SLOTMAP_DEVICE int owner(int tile) const { return tile & (slices() - 1); }
  SLOTMAP_DEVICE int turn(unsigned tile) const { return tile % kRound >> log2_slices(hidden()); }
  SLOTMAP_DEVICE int first_column() const { return rank() * kChunks * kChunkColumns; }
  SLOTMAP_DEVICE int num_tokens() const { return static_cast<int>(params.num_tokens); }
  SLOTMAP_DEVICE int first_token(int tile) const {
    return (tile * gridDim.y + blockIdx.y) * kTileTokens;
  }
  SLOTMAP_DEVICE int num_tiles() const { return params.rounds + (blockIdx.y < params.extra_tiles); }

  // This CTA's `column` in row `index` of a [rows, H] tensor.
  SLOTMAP_DEVICE bf16* address(void* tensor, int64_t index, int column) const {
    return ptx::opaque(static_cast<bf16*>(tensor) + index * hidden() + first_column() + column);
  }
};

}  // namespace slotmap::mhc::hopper
