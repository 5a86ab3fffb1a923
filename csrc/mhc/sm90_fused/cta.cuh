// What the warps of a CTA share: its place in the grid, its memory and its barriers.
// docs/mhc-kernels.md draws the pipeline and argues why no buffer is overrun.
#pragma once

#include <algorithm>

#include "mhc/common/coefficients.cuh"
#include "mhc/common/warp_mma.cuh"
#include "runtime/ptx_sm90.cuh"

namespace slotmap::mhc::sm90_fused {

constexpr int kStreams = kTunedStreams;
constexpr int kMaxRegisterKTiles = 7;  // whose weights fit in the registers beside the other warps'
static_assert(kMaxSliceKTiles == kMaxRegisterKTiles + 1);

// The roles. Each of the first two is whole warpgroups, and the rest share one.
constexpr int kMmaWarps = 2 * kStreams;  // one for each stream in each of the slice's two K splits
constexpr int kPostWarps = 4;
constexpr int kNormWarps = 2;
constexpr int kFirstNormWarp = kMmaWarps + kPostWarps;
constexpr int kProducerWarp = kFirstNormWarp + kNormWarps;
constexpr int kCoefficientWarp = kProducerWarp + 1;
constexpr int kThreads = (kCoefficientWarp + 1) * kWarpSize;
enum NamedBarrier { kMmaBarrier = 1, kNormBarrier };

// A cluster has a CTA for each slice, or for each pair of slices: a pair is the first sum in every
// order of reduction, so that gives the same bits. The CTAs take turns to own a tile, which means
// to add up its partial sums and make its mixes. Between them they have buffers for the partial
// sums of kRound tiles.
constexpr int kRound = kMaxSlices;
constexpr int kMaxTurns = kRound / kMinSlices;  // of one CTA in a round
constexpr int kMaxStages = kRound / 2;          // see run_producer_warp()
constexpr int kMaxSharedBytes = 227 * 1024;

struct KernelParams : Params {
  // TMA descriptors, as [streams, lines, tokens, 128 bytes]. A box is a CTA's part of a tile.
  // x has one stream, and so does a broadcast residual.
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

// One K tile of a tile's tokens: 8 lines, as TMA's 128-byte swizzle lays them out.
template <class T>
class alignas(1024) SwizzledKTile {
 public:
  static constexpr int kTokens = tokens_per_tile(sizeof(T));

  // The element offset of (row, column). offset(r ^ s, a ^ b) is offset(r, a) ^ offset(s, b).
  static SLOTMAP_DEVICE int offset(int row, unsigned column) {
    const int line = column / kLineColumns * kTokens + row;
    return line * kLineColumns + (column % kLineColumns ^ line * kSwizzleColumns);
  }

  template <int kSize>
  SLOTMAP_DEVICE Packed<T, kSize> read(int offset) const {
    constexpr int kPart = std::min(kSize, +kSwizzleColumns);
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
  static constexpr int kLineColumns = kLineBytes / sizeof(T), kSwizzleColumns = 16 / sizeof(T);

  T elements_[kTokens * kKTileColumns];
};

// A tile's mixes, as the caller gave them; `pre` may come from the tile's owner instead.
struct alignas(16) StagedMixes {
  float post[kTileTokens][kStreams];
  float comb[kTileTokens][kStreams][kStreams];
  float pre[kTileTokens][kStreams];
};

struct alignas(16) Stats {
  static constexpr int kVectors = kTileStats * kTileTokens / 4;
  float at[kTileStats][kTileTokens];

  SLOTMAP_DEVICE float4& vector(int index) { return reinterpret_cast<float4*>(at)[index]; }
};

// A thread's weights for an eighth K tile, padded so that a warp's loads cover all banks.
struct LastWeights : WarpMma<1> {
  uint4 padding;
};

template <class T, int kKTiles, int kNumStages>
struct SharedWith {
  static constexpr int kStages = kNumStages;
  // A CTA that sends tile t's norms has released tile t - kStages. So every CTA has loaded that
  // tile, and has released tile t - 2 * kStages, whose slot this is.
  static constexpr int kNormSlots = 2 * kStages;

  // The pipeline. A stage holds this CTA's columns of one tile: the residual, on which post works
  // in place, and in `spare` first x and then the collapse, until its norm arrives.
  SwizzledKTile<T> streams[kStages][kStreams][kKTiles];
  SwizzledKTile<T> spare[kStages][kKTiles];
  StagedMixes mixes[kStages];
  ptx::Mbarrier full[kStages], posted[kStages], pre_mix_ready[kStages], empty[kStages];

  std::array<LastWeights, (kKTiles > kMaxRegisterKTiles) * kMmaWarps * kWarpSize> last_weights;
  Stats warp_stats[2][kMmaWarps], first_slice_stats;
  Stats cta_stats[kRound], total_stats;  // the first is [turns, CTAs]
  ptx::Mbarrier weights_loaded, stats_ready[kMaxTurns], stats_read[kMaxTurns];

  alignas(16) float gain[kKTiles * kKTileColumns];
  float norms[kNormSlots][kTileTokens][kMaxSlices];  // every CTA's sum of squares
  ptx::Mbarrier norms_ready[kNormSlots];

  SLOTMAP_DEVICE void init_barriers() {
    for (int stage = 0; stage < kStages; ++stage) {
      full[stage].init(1);
      posted[stage].init(kPostWarps * kWarpSize);
      pre_mix_ready[stage].init(1);
      empty[stage].init(kNormWarps * kWarpSize + 1);  // and one for the MMA warps
    }
    for (ptx::Mbarrier& barrier : norms_ready) barrier.init(kPostWarps * kWarpSize);
    weights_loaded.init(kMmaWarps * kWarpSize);
    for (ptx::Mbarrier& barrier : stats_ready) barrier.init(kWarpSize);
    for (ptx::Mbarrier& barrier : stats_read) barrier.init(kWarpSize);
    ptx::Mbarrier::fence_init();
  }
};

template <class T, int kKTiles, int kNumStages = kMaxStages>
constexpr int most_stages() {
  if constexpr (sizeof(SharedWith<T, kKTiles, kNumStages>) <= kMaxSharedBytes) {
    static_assert(kNumStages > 3, "the post warps hold three stages, and one must be in flight");
    return kNumStages;
  } else {
    return most_stages<T, kKTiles, kNumStages - 1>();
  }
}

// A tile's buffer in a ring of kSize, and the phase of that buffer's mbarriers.
template <int kSize>
struct PipelineState {
  int index, phase;

  SLOTMAP_DEVICE explicit PipelineState(unsigned tile) : index(tile % kSize), phase(tile / kSize) {}
};

// Clusters take the batch's tiles in turn. Each numbers its own from 0.
//
// kIsFull promises kMaxSlices slices with all their K tiles. Otherwise those past the end of the
// row are loaded as zeros, meet weights of zero, and are not stored. With kWithFp8 the norm warps
// also make the FP8 copy, whose groups must each lie in one CTA.
template <class Element, int kSliceKTiles, bool kIsFull, int kOwnSlices, bool kWithFp8 = false>
struct CtaOf {
  static_assert(kIsFull || !kWithFp8);
  using T = Element;
  static constexpr bool kFp8 = kWithFp8;
  static constexpr int kTokens = SwizzledKTile<T>::kTokens;
  static constexpr int kSlices = kOwnSlices, kKTiles = kSlices * kSliceKTiles;
  static constexpr int kRegisterKTiles = std::min(kKTiles, kMaxRegisterKTiles);
  using Shared = SharedWith<T, kKTiles, most_stages<T, kKTiles>()>;
  static constexpr int kStages = Shared::kStages;
  using StageState = PipelineState<kStages>;
  using NormSlotState = PipelineState<Shared::kNormSlots>;

  const KernelParams& params;
  Shared& shared;

  SLOTMAP_DEVICE int hidden() const {
    return kIsFull ? kMaxSlices * kSliceKTiles * kKTileColumns : params.hidden;
  }
  SLOTMAP_DEVICE bool has_k_tile(int k_tile) const {
    return kIsFull || first_column() + k_tile * kKTileColumns < params.hidden;
  }
  SLOTMAP_DEVICE int ctas() const { return kIsFull ? kMaxSlices / kSlices : gridDim.x; }
  SLOTMAP_DEVICE int rank() const { return blockIdx.x; }
  // The CTA that owns a tile, and which of its turns in the round that is.
  SLOTMAP_DEVICE int owner(int tile) const { return tile & (ctas() - 1); }
  SLOTMAP_DEVICE int turn(unsigned tile) const {
    return tile % kRound * kSlices >> log2_slices(hidden());
  }
  SLOTMAP_DEVICE int first_column() const { return rank() * kKTiles * kKTileColumns; }
  SLOTMAP_DEVICE int num_tokens() const { return static_cast<int>(params.num_tokens); }
  SLOTMAP_DEVICE int first_token(int tile) const {
    return (tile * gridDim.y + blockIdx.y) * kTokens;
  }
  static SLOTMAP_DEVICE bool has_row(int row) { return kTokens == kTileTokens || row < kTokens; }
  SLOTMAP_DEVICE bool has_token(int tile, int row) const {
    return has_row(row) && first_token(tile) + row < num_tokens();
  }
  SLOTMAP_DEVICE int first_line(unsigned element_bytes = sizeof(T)) const {
    return first_column() * element_bytes / kLineBytes;
  }
  SLOTMAP_DEVICE int x_bytes() const { return size_of(dtype_beside<T>(params.x_dtype)); }
  SLOTMAP_DEVICE int num_tiles() const { return params.rounds + (blockIdx.y < params.extra_tiles); }

  // This CTA's `column` in a row of a [rows, H] tensor.
  SLOTMAP_DEVICE int64_t element(int64_t row, int column) const {
    return row * hidden() + first_column() + column;
  }
  SLOTMAP_DEVICE T* address(void* tensor, int64_t row, int column) const {
    return ptx::opaque(static_cast<T*>(tensor) + element(row, column));
  }
};

}  // namespace slotmap::mhc::sm90_fused
