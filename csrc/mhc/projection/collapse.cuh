// The second kernel of a sliced pass that has a collapse.
// Grid: (a finishing CTA and a CTA for each of its tokens, groups of tokens).
//
// A finishing CTA makes its group's mixes, unless a side stream does. Sinkhorn takes longer
// than all else here, so the other CTAs do not wait for it: each takes a token, and works out its
// pre_mix for itself. A half-warp owns a slice, and a lane one leaf of each of its chunks.
#pragma once

#include "mhc/epilogue.cuh"
#include "mhc/projection/finish.cuh"

namespace slotmap::mhc::projection {

constexpr int kCollapseThreads = kMaxSlices * kLeaves;

struct CollapseParams : FinishParams {
  bool finishes;
};

template <class T, int kChunks>
class TokenCollapse {
 public:
  SLOTMAP_DEVICE TokenCollapse(const CollapseParams& params, int token)
      : p_(params),
        token_(token),
        first_column_(slice() * kChunks * kChunkColumns + threadIdx.x % kLeaves * kLeafColumns) {}

  SLOTMAP_DEVICE void run() const {
    if (p_.norm_weight.data) {
      const int column = slice() * kChunks * kChunkColumns + threadIdx.x % kLeaves * kStepColumns;
      if (column < p_.hidden) ptx::prefetch_line(p_.norm_weight.address(column));
    }
    ptx::see_past_predecessor();
    const Coefficients<kTunedStreams> coefficients(p_, kTunedStreams);
    Mix mix;
    if (p_.pre_mix) mix = read_mix<kTunedStreams>(p_.pre_mix, token_);
    // Four lanes share each of the five statistics that a pre_mix takes.
    const PieceReader<kTunedStreams, 4> reader(p_.partials, token_,
                                               min(threadIdx.x % 8, +kTunedStreams));
    ptx::wait_for_predecessor();
    if (p_.releases) ptx::start_successor();

    const auto pieces = reader.read();
    Streams streams[kChunks];
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) streams[chunk] = read_streams(chunk);
    const float total = reader.sum(pieces);
    const Mix own = from_first_lanes<kTunedStreams>(
        coefficients.pre_mix([&](int stat) { return __shfl_sync(kFullMask, total, stat); }));
    if (!p_.pre_mix) mix = own;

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

  static SLOTMAP_DEVICE int slice() { return threadIdx.x / kLeaves; }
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

  static SLOTMAP_DEVICE float* slice_sums() {
    __shared__ __align__(16) float sums[kMaxSlices];
    return sums;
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
    if (threadIdx.x % kLeaves == 0) slice_sums()[slice()] = total;
    __syncthreads();
    const float inverse = inverse_rms(sum_of_slices(slice_sums(), blockDim.x / kLeaves), p_.hidden,
                                      p_.config.norm_eps);
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      leaves[chunk] = normalized(leaves[chunk], inverse, widen(gain[chunk]));
    }
  }

  const CollapseParams& p_;
  const int token_, first_column_;
};

// As many CTAs an SM as leave a thread the registers to have all its loads in flight.
template <class T, int kChunks>
constexpr int kCollapseCtas = 256 / round_up<int>(kChunks * sizeof(T) * kLeafColumns + 32, 8);

template <class T, int kChunks>
__global__ __launch_bounds__(kCollapseThreads, kCollapseCtas<T, kChunks>) void collapse_kernel(
    const __grid_constant__ CollapseParams p) {
  const int group = gridDim.y - 1 - blockIdx.y;  // last to first: those are still in L2
  const int member = static_cast<int>(blockIdx.x) - p.finishes;
  if (member < 0) return finish<kTunedStreams>(p, kTunedStreams, group);
  const int token = group * (blockDim.x / kWarpSize) + member;
  if (token >= p.partials.num_tokens) return ptx::wait_for_predecessor();
  TokenCollapse<T, kChunks>(p, token).run();
}

}  // namespace slotmap::mhc::projection
