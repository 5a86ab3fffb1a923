// What the warps of a CTA share: its place in the grid, its memory and its barriers.
// docs/mhc-kernels.md draws the pipeline and argues why no buffer is overrun.
#pragma once

#include <algorithm>

#include "mhc/common/coefficients.cuh"
#include "mhc/common/warp_mma.cuh"
#include "runtime/ptx_sm90.cuh"

namespace slotmap::mhc::sm90_fused {

constexpr int kStreams = kTunedStreams;
constexpr int kMaxHeldChunks = 7;  // whose weights fit in the registers beside the other warps'
static_assert(kMaxSliceChunks == kMaxHeldChunks + 1);

// The roles. Each of the first two is whole warpgroups, and the rest share one.
constexpr int kProjectWarps = 2 * kStreams;  // one for each strand of the slice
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
  // As [streams, lines, tokens, 128 bytes], with a slice for a box.
  CUtensorMap residual_map, x_map;
  bool evicts_first;
  int rounds, extra_tiles;  // every cluster has `rounds` tiles, and the first few one more
};

constexpr int kLineBytes = 128;

// A tile of fp32 has half the tokens, and so the same bytes.
SLOTMAP_HOST_DEVICE constexpr int tokens_per_tile(int element_bytes) {
  return kTileTokens * sizeof(bf16) / element_bytes;
}

// The tile's row for the index-th of eight groups of lanes. With neighbours four rows apart, an
// mma's loads cover all banks, and each warp has one of the first four rows.
SLOTMAP_DEVICE int row_of(int index) { return index % 2 * 4 + index / 2; }

// One chunk of a tile's tokens: 8 lines, as the copy engine's 128-byte swizzle lays them out.
template <class T>
class alignas(1024) Chunk {
 public:
  static constexpr int kTokens = tokens_per_tile(sizeof(T));

  // Of a column in a row. It distributes over ^.
  static SLOTMAP_DEVICE int offset(int row, unsigned column) {
    const int line = column / kLineColumns * kTokens + row;
    return line * kLineColumns + (column % kLineColumns ^ line * kVectorColumns);
  }

  template <int kSize>
  SLOTMAP_DEVICE Packed<T, kSize> read(int offset) const {
    constexpr int kPart = std::min(kSize, +kVectorColumns);
    Packed<T, kPart> parts[kSize / kPart];
#pragma unroll
    for (int i = 0; i < kSize / kPart; ++i)
      parts[i] = load<kPart>(elements_ + (offset ^ i * kPart));
    Packed<T, kSize> whole;
    memcpy(&whole, parts, sizeof whole);
    return whole;
  }

  template <int kSize>
  SLOTMAP_DEVICE void write(int offset, Packed<T, kSize> values) {
    store(elements_ + offset, values);
  }

 private:
  static constexpr int kLineColumns = kLineBytes / sizeof(T), kVectorColumns = 16 / sizeof(T);

  T elements_[kTokens * kChunkColumns];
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

// A thread's weights for an eighth chunk, padded so that a warp's loads cover all banks.
struct LastWeights : TileProduct<1> {
  uint4 padding;
};

template <class T, int kChunks, int kDepth>
struct SharedWith {
  static constexpr int kStages = kDepth;
  // A CTA that sends tile t's norms has released tile t - kStages. So every CTA has fetched that
  // tile, and has released tile t - 2 * kStages, whose slot this is.
  static constexpr int kNormSlots = 2 * kStages;

  // A ring of stages, each a tile's slice.
  Chunk<T> streams[kStages][kStreams][kChunks];  // the residual; the post step works in place
  Chunk<T> spare[kStages][kChunks];              // x, then the collapse until its norm arrives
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

template <class T, int kChunks, int kDepth = kMaxStages>
constexpr int deepest_ring() {
  if constexpr (sizeof(SharedWith<T, kChunks, kDepth>) <= kMaxSharedBytes) {
    static_assert(kDepth > 3, "the mix warps hold three stages, and one must be in flight");
    return kDepth;
  } else {
    return deepest_ring<T, kChunks, kDepth - 1>();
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
template <class Element, int kSliceChunks, bool kIsFull>
struct CtaOf {
  using T = Element;
  static constexpr int kTokens = Chunk<T>::kTokens;
  static constexpr int kChunks = kSliceChunks;
  static constexpr int kHeldChunks = std::min(kChunks, kMaxHeldChunks);
  using Shared = SharedWith<T, kChunks, deepest_ring<T, kChunks>()>;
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
    return (tile * gridDim.y + blockIdx.y) * kTokens;
  }
  static SLOTMAP_DEVICE bool has_row(int row) { return kTokens == kTileTokens || row < kTokens; }
  SLOTMAP_DEVICE bool has_token(int tile, int row) const {
    return has_row(row) && first_token(tile) + row < num_tokens();
  }
  SLOTMAP_DEVICE int first_line() const { return first_column() * sizeof(T) / kLineBytes; }
  SLOTMAP_DEVICE int num_tiles() const { return params.rounds + (blockIdx.y < params.extra_tiles); }

  // This CTA's `column` in row `index` of a [rows, H] tensor.
  SLOTMAP_DEVICE T* address(void* tensor, int64_t index, int column) const {
    return ptx::opaque(static_cast<T*>(tensor) + index * hidden() + first_column() + column);
  }
};

}  // namespace slotmap::mhc::sm90_fused
