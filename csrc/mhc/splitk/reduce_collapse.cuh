// The second kernel of a sliced pass that has a collapse. Grid: tokens.
//
// A CTA's first warp adds the token's partial sums, hands its pre_mix to the others, and goes on to
// the mixes that only the next boundary needs. Of the others, a half-warp owns a slice, and a lane
// one leaf of each of its chunks. The sums may lie in the layer input, so nothing is stored there
// before the first warp has signalled.
#pragma once

#include "mhc/common/outputs.cuh"
#include "mhc/splitk/reduce.cuh"

namespace slotmap::mhc::splitk {

// Every fourth warp of a CTA has the same scheduler, and Sinkhorn's chain stalls whenever another
// warp has that. So a CTA with an SM to itself is spaced out: those warps have no work.
constexpr int kSchedulers = 4;

constexpr int count_spaced_warps(int collapse_warps) {
  return 1 + collapse_warps + (collapse_warps - 1) / (kSchedulers - 1);
}

struct CollapseParams : FinishParams {
  int threads;    // that have work
  bool finishes;  // the mixes; else a side stream does
  bool is_spaced;
};

struct alignas(16) CollapseShared {
  float pre_mix[kTunedStreams], slice_sums[kMaxSlices];
};

// The CTA's barriers. The streams take half a microsecond to reach an SM, so the sums go first.
constexpr int kSumsRequested = 1, kSumsRead = 2, kSquaresReady = 3;

SLOTMAP_DEVICE void make_mixes(const CollapseParams& p, int token, CollapseShared& shared) {
  const auto coefficients = await_partials<kTunedStreams>(p, kTunedStreams);
  const auto logits =
      read_logits(p, coefficients, token, [&] { ptx::signal_roles<kSumsRequested>(p.threads); });
  const bool is_live = threadIdx.x < kTunedStreams;
  if (is_live) shared.pre_mix[threadIdx.x] = coefficients.pre_mix(logits);
  ptx::signal_roles<kSumsRead>(p.threads);
  if (p.finishes) coefficients.finish(logits, token, is_live);
}

template <class T, int kChunks>
class TokenCollapse {
 public:
  SLOTMAP_DEVICE TokenCollapse(const CollapseParams& params, int token, int slice,
                               CollapseShared& shared)
      : p_(params),
        shared_(shared),
        token_(token),
        slice_(slice),
        first_column_(slice_ * kChunks * kChunkColumns + threadIdx.x % kLeaves * kLeafColumns) {}

  SLOTMAP_DEVICE void run() const {
    if (p_.norm_weight.data && blockIdx.x == 0) {  // one CTA does it for all
      const int column = slice_ * kChunks * kChunkColumns + threadIdx.x % kLeaves * kStepColumns;
      if (column < p_.hidden) ptx::prefetch_line(p_.norm_weight.address(column));
    }
    Mix mix;
    if (p_.pre_mix) {
      ptx::await_call_inputs([&] { ptx::prefetch_line(p_.pre_mix + token_ * kTunedStreams); });
      mix = read_mix<kTunedStreams>(p_.pre_mix, token_);
    }
    ptx::wait_for_predecessor();
    if (p_.releases) ptx::start_successor();

    ptx::sync_roles<kSumsRequested>(p_.threads);
    Streams streams[kChunks];
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) streams[chunk] = read_streams(chunk);
    ptx::sync_roles<kSumsRead>(p_.threads);
    if (!p_.pre_mix) mix = read_mix<kTunedStreams>(shared_.pre_mix, 0);

    Leaves collapsed;
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      collapsed[chunk] = narrow<T>(Columns(streams[chunk]).collapse(mix));
      if (p_.collapse == Collapse::kFirst) collapsed[chunk] = streams[chunk][0];
    }
    if (p_.norm_weight.data) {
      with_type(p_.norm_weight.dtype, [&]<class W>(W) { normalize<W>(collapsed); });
    }
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) write(p_.layer_input, chunk, collapsed[chunk]);
    // Read again, since the registers cannot keep the streams this long.
#pragma unroll 1
    for (int chunk = 0; has_optional_outputs(p_) && chunk < kChunks; ++chunk) {
      write_optional_outputs(p_, Columns(read_streams(chunk)),
                             [&](void* to, Leaf leaf) { write(to, chunk, leaf); });
    }
  }

 private:
  using Leaf = Packed<T, kLeafColumns>;
  using Leaves = std::array<Leaf, kChunks>;
  using Streams = std::array<Leaf, kTunedStreams>;
  using Mix = Floats<kTunedStreams>;

  SLOTMAP_DEVICE bool has(int chunk) const {
    return first_column_ + chunk * kChunkColumns < p_.hidden;
  }

  // This lane's first leaf, in row `index` of a [rows, H] tensor.
  SLOTMAP_DEVICE int64_t in_row(int index) const {
    return int64_t{index} * p_.hidden + first_column_;
  }

  template <class U>
  SLOTMAP_DEVICE Packed<U, kLeafColumns> read(const U* first_leaf, int chunk) const {
    return load_up_to<kLeafColumns, true>(first_leaf + chunk * kChunkColumns, has(chunk));
  }

  SLOTMAP_DEVICE Streams read_streams(int chunk) const {
    const T* const first_leaf = static_cast<T*>(p_.residual) + in_row(kTunedStreams * token_);
    Streams streams;
#pragma unroll
    for (int i = 0; i < kTunedStreams; ++i) streams[i] = read(first_leaf + i * p_.hidden, chunk);
    return streams;
  }

  SLOTMAP_DEVICE void write(void* tensor, int chunk, Leaf leaf) const {
    T* const first_leaf = ptx::opaque(static_cast<T*>(tensor) + in_row(token_));
    if (has(chunk)) store(first_leaf + chunk * kChunkColumns, leaf);
  }

  // The gain arrives while the squares are added.
  template <class W>
  SLOTMAP_DEVICE void normalize(Leaves& leaves) const {
    Packed<W, kLeafColumns> gain[kChunks];
    SliceSquares squares;
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      gain[chunk] = read(static_cast<const W*>(p_.norm_weight.data) + first_column_, chunk);
      squares.add(leaves[chunk]);
    }
    const float total = squares.total();
    const int threads = p_.threads - kWarpSize;
    if (threadIdx.x % kLeaves == 0) shared_.slice_sums[slice_] = total;
    ptx::sync_roles<kSquaresReady>(threads);
    const float inverse = inverse_rms(sum_of_slices(shared_.slice_sums, threads / kLeaves),
                                      p_.hidden, p_.config.norm_eps);
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      leaves[chunk] = normalized(leaves[chunk], inverse, widen(gain[chunk]));
    }
  }

  const CollapseParams& p_;
  CollapseShared& shared_;
  const int token_, slice_, first_column_;
};

// Enough for a thread to have all its loads in flight: the most with which 4, 3, 2 or 1 CTAs of
// nine warps fit an SM.
template <class T>
constexpr int collapse_registers(int chunks) {
  const int words = chunks * sizeof(T) * kLeafColumns * kTunedStreams / 4;
  return words <= 32 ? 56 : words <= 48 ? 72 : words <= 80 ? 96 : 168;
}

template <class T, int kChunks>
__global__ __maxnreg__(collapse_registers<T>(kChunks)) void collapse_kernel(
    const __grid_constant__ CollapseParams p) {
  __shared__ CollapseShared shared;
  const int token = gridDim.x - 1 - blockIdx.x;  // last to first: those are still in L2
  const int warp = __shfl_sync(kFullMask, threadIdx.x / kWarpSize, 0);  // known to be uniform
  if (warp == 0) return make_mixes(p, token, shared);
  if (p.is_spaced && warp % kSchedulers == 0) return ptx::wait_for_predecessor();
  const int rank = warp - 1 - (p.is_spaced ? warp / kSchedulers : 0);
  const int slice = (rank * kWarpSize + threadIdx.x % kWarpSize) / kLeaves;
  TokenCollapse<T, kChunks>(p, token, slice, shared).run();
}

}  // namespace slotmap::mhc::splitk
