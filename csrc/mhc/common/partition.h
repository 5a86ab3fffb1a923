// How a row of H columns is cut up. The orders in reduction.cuh follow these cuts, so changing one
// changes the results' last bits.
//
//   vector   adjacent columns that one thread loads together: 4, unless a kernel names a width
//   K tile   64 columns: a vector for each of 16 lanes, or two K steps
//   K step   32 columns: what a warp feeds the tensor cores at a time
//   slice    3 or more K tiles: a CTA's columns in sm90_fused. A row has 4, 8 or 16 slices,
//            of which the last may be short or empty.
//   K split  half a slice, in every stream: a CTA's columns in splitk::gemm_kernel
//
// A plain "tile" is 8 tokens, and a token split is the tiles that one CTA takes.
#pragma once

#include <algorithm>

#include "mhc/common/params.h"

namespace slotmap::mhc {

constexpr int kVectorColumns = 4;
constexpr int kKTileLanes = 16;
constexpr int kKTileColumns = kKTileLanes * kVectorColumns;
constexpr int kStepColumns = kKTileColumns / 2;
constexpr int kMinSlices = 4, kMaxSlices = 16;
constexpr int kMinSliceKTiles = 3;  // a thinner slice takes sm90_fused just as long
constexpr int kMaxSliceKTiles = 8;  // of a fusable call: more weights outgrow an SM's registers
constexpr int kMaxKSplits = 2 * kMaxSlices;

SLOTMAP_HOST_DEVICE constexpr int log2_slices(int hidden) {
  return 2 + (hidden > 1280) + (hidden > 2560);
}

SLOTMAP_HOST_DEVICE constexpr int count_slices(int hidden) { return 1 << log2_slices(hidden); }

SLOTMAP_HOST_DEVICE constexpr int k_tiles_per_slice(int hidden) {
  return std::max(((hidden - 1) / kKTileColumns >> log2_slices(hidden)) + 1, +kMinSliceKTiles);
}

constexpr bool has_full_slices(int hidden) {
  return hidden == count_slices(hidden) * k_tiles_per_slice(hidden) * kKTileColumns;
}

// Whether the call has a projection into whose kernels post and the collapse can be fused: four
// streams, an H up to 8,192 that 64 divides, and no projection_input.
inline bool is_fusable(const Params& params) {
  return params.fn.data && !params.projection_input && params.num_streams == kTunedStreams &&
         params.hidden % kKTileColumns == 0 && k_tiles_per_slice(params.hidden) <= kMaxSliceKTiles;
}

}  // namespace slotmap::mhc
