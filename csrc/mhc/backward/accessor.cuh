// How a thread of the backward pass reads and writes its columns of one token.
#pragma once

#include "mhc/backward/params.cuh"

namespace slotmap::mhc::backward {

// It must be inside the tensors, and stops at the end of a row.
template <class Layout>
class TileAccessor {
  using T = typename Layout::T;
  static constexpr int kStreams = Layout::kStreams, kWidth = Layout::kWidth;

 public:
  using Vector = Packed<T, kWidth>;
  using Streams = std::array<Vector, kStreams>;

  SLOTMAP_DEVICE TileAccessor(const KernelParams& params, int64_t token, int column)
      : p_(params),
        count_(Layout::kVectorized ? kWidth : params.hidden - column),
        in_row_(token * params.hidden + column),
        in_streams_(token * params.hidden * params.num_streams + column) {}

  SLOTMAP_DEVICE void skip_columns(int columns) {
    if (!Layout::kVectorized) count_ -= columns;
    in_row_ += columns, in_streams_ += columns;
  }
  SLOTMAP_DEVICE void skip_tokens(unsigned tokens) {
    in_row_ += uint64_t{tokens} * unsigned(p_.hidden);
    in_streams_ += uint64_t{tokens} * unsigned(p_.hidden * p_.num_streams);
  }

  // Of a [T, H] tensor, which may be narrower than fp32 streams. widen_raw() takes what was read.
  SLOTMAP_DEVICE Vector read_row(const void* tensor, DType dtype) const {
    return load_raw<T>(dtype,
                       [&]<class U>(U) { return read(static_cast<const U*>(tensor) + in_row_); });
  }
  SLOTMAP_DEVICE void write_row(void* tensor, DType dtype, const Floats<kWidth>& values) const {
    with_type_beside<T>(
        dtype, [&]<class U>(U) { write(static_cast<U*>(tensor) + in_row_, narrow<U>(values)); });
  }

  // Of a [T, n, H] one.
  SLOTMAP_DEVICE Streams read_residual() const {
    return read_streams(p_.residual, p_.is_broadcast ? in_row_ : in_streams_, p_.residual_offsets);
  }
  SLOTMAP_DEVICE Streams read_streams(void* tensor) const {
    return read_streams(tensor, in_streams_, p_.stream_offsets);
  }
  SLOTMAP_DEVICE void write_streams(void* tensor, const Streams& streams) const {
#pragma unroll
    for (int i = 0; i < kStreams; ++i) {
      if (i == 0 || i < p_.num_streams)
        write(stream(tensor, in_streams_, p_.stream_offsets, i), streams[i]);
    }
  }

 private:
  static SLOTMAP_DEVICE T* stream(void* tensor, int64_t first, const uint32_t* offsets, int i) {
    char* const start = reinterpret_cast<char*>(ptx::opaque(static_cast<T*>(tensor) + first));
    return reinterpret_cast<T*>(i == 0 ? start : start + offsets[i]);
  }
  SLOTMAP_DEVICE Streams read_streams(void* tensor, int64_t first, const uint32_t* offsets) const {
    Streams streams;
#pragma unroll
    for (int i = 0; i < kStreams; ++i) streams[i] = read(stream(tensor, first, offsets, i));
    return streams;
  }

  template <class U>
  SLOTMAP_DEVICE Packed<U, kWidth> read(const U* at) const {
    return load_up_to<kWidth, Layout::kVectorized>(at, count_);
  }
  template <class U>
  SLOTMAP_DEVICE void write(U* at, const Packed<U, kWidth>& vector) const {
    if constexpr (Layout::kVectorized) return store(ptx::opaque(at), vector);
    store_up_to(at, count_, vector);
  }

  const KernelParams& p_;
  int count_;
  int64_t in_row_, in_streams_;
};

// The weight of source k in stream j of the new residual, or 0 if the call lacks either. Without
// a comb, and without post, each stream keeps itself.
SLOTMAP_DEVICE float source_weight(const Params& p, int64_t token, int k, int j) {
  const int n = p.num_streams, i = k - 1;
  if (max(i, j) >= n) return 0.f;
  if (k == 0) return p.x ? p.post_mix[token * n + j] : 0.f;
  return p.comb_mix ? p.comb_mix[(token * n + i) * n + j] : i == j;
}

template <size_t kSize>
SLOTMAP_DEVICE float dot(const std::array<float, kSize>& a, const std::array<float, kSize>& b,
                         float sum) {
#pragma unroll
  for (int e = 0; e < kSize; ++e) sum = fmaf(a[e], b[e], sum);
  return sum;
}

// Sums each value over the lanes that differ only in their bits from kFirst up to kEnd, with one
// shuffle for two values. Of L such lanes, the l-th gets the sums of values l, L + l and so on.
template <int kFirst, int kEnd, size_t kCount>
SLOTMAP_DEVICE auto scatter_lane_sums(const std::array<float, kCount>& values) {
  if constexpr (kFirst == kEnd) {
    return values;
  } else {
    const bool is_odd = threadIdx.x & kFirst;
    Floats<(kCount + 1) / 2> sums;
#pragma unroll
    for (int i = 0; i < sums.size(); ++i) {
      const float even = values[2 * i], odd = values[min(2 * i + 1, int{kCount} - 1)];
      sums[i] = (is_odd ? odd : even) + __shfl_xor_sync(kFullMask, is_odd ? even : odd, kFirst);
    }
    return scatter_lane_sums<2 * kFirst, kEnd>(sums);
  }
}

}  // namespace slotmap::mhc::backward
