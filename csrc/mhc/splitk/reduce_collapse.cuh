// The split-K reduction with the collapse and its norm fused in, for a fusable call.
//
// Grid: tokens. A CTA owns a token. Its first warp adds the partial sums, hands pre_mix to the
// others, and goes on to Sinkhorn, which only the next boundary needs. In the other warps, a
// half-warp owns a slice, and a lane one vector of each of its K tiles.
//
// The partial sums may lie in the layer input's memory, so nothing is stored there before
// kSumsRead. With kFp8 the kernel also makes the FP8 copy, and every slice must be full.
#pragma once

#include "mhc/common/outputs.cuh"
#include "mhc/splitk/reduce.cuh"

namespace slotmap::mhc::splitk {

// Warps 0, 4 and 8 share a warp scheduler, and Sinkhorn's dependent chain in warp 0 stalls whenever
// another of them issues. So a CTA that has an SM to itself leaves warps 4 and 8 without work.
constexpr int kSchedulers = 4;

constexpr int count_warps_with_gaps(int collapse_warps) {
  return 1 + collapse_warps + (collapse_warps - 1) / (kSchedulers - 1);
}

struct CollapseParams : ReduceParams {
  int threads;        // that have work
  bool stores_mixes;  // else reduce_kernel does, on a side stream
  bool reserves_scheduler;
};

struct alignas(16) CollapseShared {
  float pre_mix[kTunedStreams], slice_sums[kMaxSlices];
};

// The CTA's named barriers. The loads of the streams take half a microsecond, and those of the
// partial sums would queue behind them. So the other warps load only after kSumsRequested.
constexpr int kSumsRequested = 1, kSumsRead = 2, kSquaresReady = 3;

SLOTMAP_DEVICE void make_mixes(const CollapseParams& p, int token, CollapseShared& shared) {
  const auto coefficients = await_partials<kTunedStreams>(p, kTunedStreams);
  const auto logits = read_logits(p, coefficients, token,
                                  [&] { ptx::named_barrier_arrive<kSumsRequested>(p.threads); });
  const bool is_live = threadIdx.x < kTunedStreams;
  if (is_live) shared.pre_mix[threadIdx.x] = coefficients.pre_mix(logits);
  ptx::named_barrier_arrive<kSumsRead>(p.threads);
  if (p.stores_mixes) coefficients.store_mixes(logits, token, is_live);
}

template <class T, int kKTiles, bool kFp8>
class TokenCollapse {
 public:
  SLOTMAP_DEVICE TokenCollapse(const CollapseParams& params, int token, int slice,
                               CollapseShared& shared)
      : p_(params),
        shared_(shared),
        token_(token),
        slice_(slice),
        first_column_(slice_ * kKTiles * kKTileColumns +
                      threadIdx.x % kKTileLanes * kVectorColumns) {}

  SLOTMAP_DEVICE void run() const {
    if (p_.norm_weight.data && blockIdx.x == 0) {  // one CTA does it for all
      const int column =
          slice_ * kKTiles * kKTileColumns + threadIdx.x % kKTileLanes * kStepColumns;
      if (column < p_.hidden) ptx::prefetch_l2(p_.norm_weight.address(column));
    }
    ptx::prefetch_and_pdl_wait([&] {
      if (p_.pre_mix) ptx::prefetch_l2(p_.pre_mix + token_ * kTunedStreams);
    });
    if (p_.launches_dependents) ptx::pdl_launch_dependents();
    Mix mix;
    if (p_.pre_mix) mix = read_mix<kTunedStreams>(p_.pre_mix, token_);

    ptx::named_barrier_sync<kSumsRequested>(p_.threads);
    Streams streams[kKTiles];
#pragma unroll
    for (int k_tile = 0; k_tile < kKTiles; ++k_tile) streams[k_tile] = read_streams(k_tile);
    ptx::named_barrier_sync<kSumsRead>(p_.threads);
    if (!p_.pre_mix) mix = read_mix<kTunedStreams>(shared_.pre_mix, 0);

    Vectors collapsed;
#pragma unroll
    for (int k_tile = 0; k_tile < kKTiles; ++k_tile) {
      collapsed[k_tile] = narrow<T>(Columns(streams[k_tile]).collapse(mix));
      if (p_.collapse == Collapse::kFirst) collapsed[k_tile] = streams[k_tile][0];
    }
    if (p_.norm_weight.data) {
      with_type(p_.norm_weight.dtype, [&]<class W>(W) { normalize<W>(collapsed); });
    }
#pragma unroll
    for (int k_tile = 0; k_tile < kKTiles; ++k_tile) {
      const LayerInput<T> out(p_, in_row(token_));
      if (has(k_tile)) out.store(collapsed[k_tile], k_tile * kKTileColumns);
    }
    if constexpr (kFp8) store_fp8(collapsed);
    // Read again, since the registers cannot keep the streams this long.
#pragma unroll 1
    for (int k_tile = 0; has_stream_outputs(p_) && k_tile < kKTiles; ++k_tile) {
      store_stream_outputs(p_, Columns(read_streams(k_tile)),
                           [&](void* to, Vector vector) { write(to, k_tile, vector); });
    }
  }

 private:
  using Vector = Packed<T, kVectorColumns>;
  using Vectors = std::array<Vector, kKTiles>;
  using Streams = std::array<Vector, kTunedStreams>;
  using Mix = Floats<kTunedStreams>;

  SLOTMAP_DEVICE bool has(int k_tile) const {
    return kFp8 || first_column_ + k_tile * kKTileColumns < p_.hidden;
  }

  // This lane's first vector, in row `index` of a [rows, H] tensor.
  SLOTMAP_DEVICE int64_t in_row(int index) const {
    return int64_t{index} * p_.hidden + first_column_;
  }

  template <class U>
  SLOTMAP_DEVICE Packed<U, kVectorColumns> read(const U* first_vector, int k_tile) const {
    return load_up_to<kVectorColumns, true>(first_vector + k_tile * kKTileColumns, has(k_tile));
  }

  SLOTMAP_DEVICE Streams read_streams(int k_tile) const {
    const T* const first_vector = static_cast<T*>(p_.residual) + in_row(kTunedStreams * token_);
    Streams streams;
#pragma unroll
    for (int i = 0; i < kTunedStreams; ++i) streams[i] = read(first_vector + i * p_.hidden, k_tile);
    return streams;
  }

  SLOTMAP_DEVICE void write(void* tensor, int k_tile, Vector vector) const {
    T* const first_vector = ptx::opaque(static_cast<T*>(tensor) + in_row(token_));
    if (has(k_tile)) store(first_vector + k_tile * kKTileColumns, vector);
  }

  // The gain arrives while the squares are added.
  template <class W>
  SLOTMAP_DEVICE void normalize(Vectors& vectors) const {
    Packed<W, kVectorColumns> gain[kKTiles];
    SliceSquares squares;
#pragma unroll
    for (int k_tile = 0; k_tile < kKTiles; ++k_tile) {
      gain[k_tile] = read(static_cast<const W*>(p_.norm_weight.data) + first_column_, k_tile);
      squares.add(vectors[k_tile]);
    }
    const float total = squares.total();
    const int threads = p_.threads - kWarpSize;
    if (threadIdx.x % kKTileLanes == 0) shared_.slice_sums[slice_] = total;
    ptx::named_barrier_sync<kSquaresReady>(threads);
    const float inverse = inverse_rms(sum_of_slices(shared_.slice_sums, threads / kKTileLanes),
                                      p_.hidden, p_.config.norm_eps);
#pragma unroll
    for (int k_tile = 0; k_tile < kKTiles; ++k_tile) {
      vectors[k_tile] = normalized(vectors[k_tile], inverse, widen(gain[k_tile]));
    }
  }

  // A warp's two slices are whole groups.
  SLOTMAP_DEVICE void store_fp8(const Vectors& vectors) const {
    Floats<kKTiles> own;
#pragma unroll
    for (int k_tile = 0; k_tile < kKTiles; ++k_tile) own[k_tile] = amax(vectors[k_tile]);
    with_fp8_copy(p_, token_, first_column_, [&](const auto& copy) {
      copy.store_slice(own, [&](int k_tile) { return vectors[k_tile]; });
    });
  }

  const CollapseParams& p_;
  CollapseShared& shared_;
  const int token_, slice_, first_column_;
};

// Registers for a thread to have all its loads in flight. Each value is the most with which 4, 3, 2
// or 1 CTAs of nine warps fit an SM.
template <class T>
constexpr int collapse_registers(int k_tiles) {
  const int words = k_tiles * sizeof(T) * kVectorColumns * kTunedStreams / 4;
  return words <= 32 ? 56 : words <= 48 ? 72 : words <= 80 ? 96 : 168;
}

template <class T, int kKTiles, bool kFp8>
__global__ __maxnreg__(collapse_registers<T>(kKTiles)) void reduce_collapse_kernel(
    const __grid_constant__ CollapseParams p) {
  __shared__ CollapseShared shared;
  const int token = gridDim.x - 1 - blockIdx.x;  // last to first: the last are still in L2
  const int warp = __shfl_sync(kFullMask, threadIdx.x / kWarpSize, 0);  // known to be uniform
  if (warp == 0) return make_mixes(p, token, shared);
  if (p.reserves_scheduler && warp % kSchedulers == 0) return ptx::pdl_wait();
  const int rank = warp - 1 - (p.reserves_scheduler ? warp / kSchedulers : 0);
  const int slice = (rank * kWarpSize + threadIdx.x % kWarpSize) / kKTileLanes;
  TokenCollapse<T, kKTiles, kFp8>(p, token, slice, shared).run();
}

}  // namespace slotmap::mhc::splitk
