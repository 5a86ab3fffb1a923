// What the steps of columns_kernel share: the CTA's place in the grid, and its memory.
#pragma once

#include "mhc/backward/accessor.cuh"

namespace slotmap::mhc::backward {

constexpr int kTokenLanes = kWarpSize / 2;
constexpr int kColumnThreads = kColumnTileTokens * kTokenLanes;
constexpr int kColumnWarps = kColumnThreads / kWarpSize;
constexpr int kFragmentColumns = 16;

// The usual calls have their Work mask as a template argument. kAnyWork reads it at run time.
constexpr int kAnyWork = 0;

// Where the elementwise step and the tensor cores trade 16 columns of a token's stream. The
// projection's share of their gradient comes, and the new residual takes its place.
union alignas(16) Fragment {
  float flat_grad[kFragmentColumns];
  bf16 halves[2][kFragmentColumns];
};

template <class CtaLayout, int kWork>
struct ColumnCta : CtaLayout {
  using Layout = CtaLayout;
  using Layout::kStreams, Layout::kWidth;

  using Terms = TokenTerms<kStreams>;
  static constexpr int kColumns = kTokenLanes * kWidth;
  static constexpr int kStreamFragments = kColumns / kFragmentColumns;
  static constexpr int kHalves = std::is_same_v<typename Layout::T, bf16> ? 1 : 2;  // of a residual
  // Two, if that leaves registers for the weights, their gradient and a tile.
  static constexpr int kCtasPerSm =
      kWork != kAnyWork && kStreams * kWidth * Terms::kBlocks <= 48 ? 2 : 1;

  struct Row {
    Fragment fragments[kStreams * kStreamFragments];
    uint4 padding;
  };
  static_assert(sizeof(Terms) % 32 == 16 && sizeof(Row) % 128 == 16, "ldmatrix's banks");

  struct Shared {
    Row rows[2][kColumnTileTokens];
    Terms terms[4][kColumnTileTokens];  // from the tile before to the next but one
    alignas(16) float gain[kColumns], gain_grads[kColumnTileTokens][kColumns];
  };

  const KernelParams& p;
  Shared& shared;

  SLOTMAP_DEVICE bool has(int flags) const { return (kWork == kAnyWork ? p.work : kWork) & flags; }
  static SLOTMAP_DEVICE int first_column() { return blockIdx.x * kColumns; }

  // Token splits take the batch's tiles in turn. Each numbers its own from 0.
  static SLOTMAP_DEVICE unsigned batch_tile(int tile) { return tile * gridDim.y + blockIdx.y; }
  static SLOTMAP_DEVICE int64_t first_token() { return int64_t{blockIdx.y} * kColumnTileTokens; }
  static SLOTMAP_DEVICE unsigned stride() { return gridDim.y * kColumnTileTokens; }
  // Those that have a token in this row.
  SLOTMAP_DEVICE int count_tiles(int row = 0) const {
    const unsigned batch_tiles = (p.num_tokens - row + kColumnTileTokens - 1) / kColumnTileTokens;
    return ceil_div(batch_tiles - blockIdx.y, gridDim.y);
  }

  SLOTMAP_DEVICE Row* rows(unsigned tile) const { return shared.rows[tile % 2]; }
  SLOTMAP_DEVICE Terms* terms(unsigned tile) const {
    return shared.terms[tile % std::size(shared.terms)];
  }

  SLOTMAP_DEVICE void request_terms(unsigned tile) const {
    constexpr int kVectors = sizeof shared.terms[0] / sizeof(uint4);
    const auto* const from =
        static_cast<const uint4*>(p.terms) + uint64_t{batch_tile(tile)} * kVectors;
#pragma unroll
    for (int first = 0; first < kVectors; first += kColumnThreads) {
      const unsigned at = first + threadIdx.x;
      if (at < kVectors) ptx::cp_async(reinterpret_cast<uint4*>(terms(tile)) + at, from + at);
    }
    ptx::cp_async_commit();
  }
};

}  // namespace slotmap::mhc::backward
