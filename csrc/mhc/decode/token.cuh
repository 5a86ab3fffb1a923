// All that the next sublayer needs of one token, by one CTA. A half-warp owns a slice, and a lane
// one leaf of each of its chunks, in every stream; the new residual never leaves the registers.
#pragma once

#include "mhc/coefficients.cuh"
#include "mhc/epilogue.cuh"
#include "mhc/projection/pass.cuh"

namespace slotmap::mhc::decode {

struct KernelParams : projection::PassParams {
  int finishing_ctas;  // the grid's first; none if a side stream finishes the mixes
};

// kChunks is the most that a slice may have.
template <int kChunks>
class Token {
 public:
  SLOTMAP_DEVICE Token(const KernelParams& params, int token)
      : p_(params),
        token_(token),
        chunks_(chunks_in_slice(params.hidden, slice())),
        first_column_(slice() * chunks_per_slice(params.hidden) * kChunkColumns +
                      threadIdx.x % kLeaves * kLeafColumns) {}

  // The projection ahead has had its wait, so the call's inputs can be read at once. Only two
  // things wait for it to end: a mix of the token's own, and a store over the residual it reads.
  SLOTMAP_DEVICE void run() {
    const bool is_in_place = p_.new_residual == p_.residual;
    ptx::see_past_predecessor();
    read_and_post();
    if (p_.x && !is_in_place) write_residual();
    if (has_optional_outputs(p_)) write_optional();
    if (p_.norm_weight.data) read_gain();
    if (p_.collapse == Collapse::kOwn) {
      write_layer_input(collapse(own_mix()));
    } else {
      write_layer_input(p_.pre_mix ? collapse(read_mix<kTunedStreams>(p_.pre_mix, token_))
                                   : first_stream());
      wait();
    }
    if (is_in_place) write_residual();
  }

 private:
  static_assert(projection::kThreads == kMaxSlices * kLeaves);
  using Leaf = Packed<bf16, kLeafColumns>;
  using Leaves = std::array<Leaf, kChunks>;
  using Mix = Floats<kTunedStreams>;

  static SLOTMAP_DEVICE int slice() { return threadIdx.x / kLeaves; }

  // This lane's leaf of a chunk, in row `index` of a [rows, H] tensor.
  SLOTMAP_DEVICE bf16* leaf(void* tensor, int index, int chunk) const {
    return static_cast<bf16*>(tensor) + (index * p_.hidden + first_column_) + chunk * kChunkColumns;
  }

  template <class Body>
  SLOTMAP_DEVICE void for_each_chunk(Body body) const {
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      if (chunk < chunks_) body(chunk);
    }
  }

  SLOTMAP_DEVICE void wait() const {
    ptx::wait_for_predecessor();
    if (p_.finishing_ctas == 0) ptx::start_successor();
  }

  SLOTMAP_DEVICE void read_and_post() {
    Leaf x[kChunks] = {};
    for_each_chunk([&](int chunk) {
#pragma unroll
      for (int i = 0; i < kTunedStreams; ++i) {
        streams_[chunk][i] =
            load<kLeafColumns>(leaf(p_.residual, token_ * kTunedStreams + i, chunk));
      }
      if (p_.x) x[chunk] = load<kLeafColumns>(leaf(p_.x, token_, chunk));
    });
    if (!p_.x) return;
    const auto mixes =
        read_post_mixes<kTunedStreams>(p_.post_mix, p_.comb_mix, p_.comb_mix, token_);
    for_each_chunk([&](int chunk) { streams_[chunk] = posted(streams_[chunk], x[chunk], mixes); });
  }

  SLOTMAP_DEVICE void write_residual() const {
    for_each_chunk([&](int chunk) {
#pragma unroll
      for (int j = 0; j < kTunedStreams; ++j) {
        store(leaf(p_.new_residual, token_ * kTunedStreams + j, chunk), streams_[chunk][j]);
      }
    });
  }

  SLOTMAP_DEVICE void write_optional() const {
    for_each_chunk([&](int chunk) {
      write_optional_outputs(p_, Columns(streams_[chunk]),
                             [&](void* to, Leaf value) { store(leaf(to, token_, chunk), value); });
    });
  }

  // Each thread's own, since the registers are full.
  static SLOTMAP_DEVICE Packed<float, kLeafColumns>& held_gain(int chunk) {
    __shared__ Packed<float, kLeafColumns> gain[kChunks][projection::kThreads];
    return gain[chunk][threadIdx.x];
  }

  SLOTMAP_DEVICE void read_gain() const {
    with_type(p_.norm_weight.dtype, [&]<class W>(W) {
      const W* const gain = static_cast<const W*>(p_.norm_weight.data) + first_column_;
      Packed<W, kLeafColumns> packed[kChunks] = {};
      for_each_chunk(
          [&](int chunk) { packed[chunk] = load<kLeafColumns>(gain + chunk * kChunkColumns); });
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk)
        held_gain(chunk) = narrow<float>(widen(packed[chunk]));
    });
  }

  // Each warp works it out for itself, which is quicker than a barrier: a lane adds one statistic.
  SLOTMAP_DEVICE Mix own_mix() const {
    const Coefficients<kTunedStreams> coefficients(p_, kTunedStreams);
    const int lane = threadIdx.x % kWarpSize;
    wait();
    const float total =
        projection::total<kTunedStreams>(p_.partials, token_, min(lane, kTunedStreams));
    return from_first_lanes<kTunedStreams>(
        coefficients.pre_mix([&](int stat) { return __shfl_sync(kFullMask, total, stat); }));
  }

  // These take no branch for the chunks that the slice lacks, which hold zeros.
  SLOTMAP_DEVICE Leaves collapse(const Mix& mix) const {
    Leaves leaves;
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      leaves[chunk] = narrow<bf16>(Columns(streams_[chunk]).collapse(mix));
    }
    return leaves;
  }

  SLOTMAP_DEVICE Leaves first_stream() const {
    Leaves leaves;
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) leaves[chunk] = streams_[chunk][0];
    return leaves;
  }

  SLOTMAP_DEVICE void write_layer_input(Leaves collapsed) const {
    __shared__ __align__(16) float slices[kMaxSlices];
    if (p_.norm_weight.data) {
      SliceSquares squares;
#pragma unroll
      for (const Leaf leaf : collapsed) squares.add(leaf);
      const float total = squares.total();
      if (threadIdx.x % kLeaves == 0) slices[slice()] = total;
      __syncthreads();
      const float inverse =
          inverse_rms(sum_of_slices(slices, kMaxSlices), p_.hidden, p_.config.norm_eps);
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        collapsed[chunk] = normalized(collapsed[chunk], inverse, widen(held_gain(chunk)));
      }
    }
    for_each_chunk(
        [&](int chunk) { store(leaf(p_.layer_input, token_, chunk), collapsed[chunk]); });
  }

  const KernelParams& p_;
  const int token_, chunks_, first_column_;
  std::array<Leaf, kTunedStreams> streams_[kChunks] = {};
};

}  // namespace slotmap::mhc::decode
