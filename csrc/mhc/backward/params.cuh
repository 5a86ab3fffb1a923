// What the backward kernels are handed, and how a thread addresses the activations.
#pragma once

#include "mhc/common/warp_mma.cuh"

namespace slotmap::mhc::backward {

// What the sums along a token's row leave for its columns.
struct alignas(16) TokenFactors {
  float inverse, pull;  // d_collapse = inverse * gain * d_output - pull * collapse
  float flat, unused;   // d_flat = product_grads @ fn + flat * the projection's input
};

// Partial sums of the gradients that gather from many CTAs. Each is [partial sums, *its tensor's
// shape].
struct PartialGrads {
  float *fn, *scale, *base, *norm_weight, *post_mix, *comb_mix;
};

// A bit mask of what columns_kernel has to do.
enum Work {
  kPost = 1,
  kCollapse = 2,  // and its result has a gradient
  kSources = 4,   // the streams want a gradient, or what post made them of does
  kFlat = 8,      // and the projection adds to it
  kFn = 16,       // `fn` wants one
  kMean = 32,     // the stream mean has one
};

// A pointer is null if nothing wants what it points to.
struct KernelParams : Params {
  Tensors grads;
  PartialGrads partials;
  int work;
  bool has_norm;  // whose result has a gradient

  // From rows_kernel, which for kOwn also writes `pre_mix` and `grads.pre_mix`, and from
  // coefficients_kernel.
  TokenFactors* factors;  // [T]
  float* product_grads;   // [T, num_blocks() * 8], padded with zeros

  SLOTMAP_HOST_DEVICE int num_blocks() const { return ceil_div(num_mixes, kBlockMixes); }
};

// kWidth columns of one token, in every tensor. What lies outside, or in a null tensor, reads as
// zeros and is not written. kTunedStreams promises just as many, and rows of whole vectors.
template <class T, int kWidth, int kStreams>
class TileAccessor {
 public:
  static constexpr bool kVectorized = kStreams == kTunedStreams;
  using Vector = Packed<T, kWidth>;
  using Streams = std::array<Vector, kStreams>;

  static SLOTMAP_DEVICE int streams(const Params& params) {
    return kVectorized ? kStreams : params.num_streams;
  }

  SLOTMAP_DEVICE TileAccessor(const Params& params, int64_t token, int column)
      : n_(streams(params)),
        hidden_(params.hidden),
        count_(token < params.num_tokens ? params.hidden - column : 0),
        in_row_(token * params.hidden + column),
        in_streams_(token * params.hidden * n_ + column) {}

  // Of a [T, H] tensor.
  SLOTMAP_DEVICE Vector read(void* tensor) const {
    return reaches(tensor) ? read_at(static_cast<T*>(tensor) + in_row_) : Vector{};
  }
  SLOTMAP_DEVICE void write(void* tensor, const Vector& vector) const {
    if (reaches(tensor)) write_at(static_cast<T*>(tensor) + in_row_, vector);
  }
  SLOTMAP_DEVICE void prefetch(void* tensor) const {
    if (reaches(tensor)) ptx::prefetch_l2(static_cast<T*>(tensor) + in_row_);
  }
  SLOTMAP_DEVICE void copy(Vector& shared, void* tensor) const {
    ptx::cp_async(&shared, static_cast<T*>(tensor) + in_row_, reaches(tensor));
  }

  // Of a [T, n, H] one.
  SLOTMAP_DEVICE Streams read_streams(void* tensor) const {
    Streams streams{};
    for_each_stream(tensor, [&](int i, T* at) { streams[i] = read_at(at); });
    return streams;
  }
  SLOTMAP_DEVICE void write_streams(void* tensor, const Streams& streams) const {
    for_each_stream(tensor, [&](int i, T* at) { write_at(at, streams[i]); });
  }
  SLOTMAP_DEVICE void prefetch_stream(void* tensor, int i) const {
    if (reaches(tensor) && i < n_)
      ptx::prefetch_l2(static_cast<T*>(tensor) + in_streams_ + i * hidden_);
  }
  SLOTMAP_DEVICE void copy_stream(Vector& shared, void* tensor, int i) const {
    ptx::cp_async(&shared, static_cast<T*>(tensor) + in_streams_ + i * hidden_, reaches(tensor));
  }

 private:
  SLOTMAP_DEVICE bool reaches(void* tensor) const { return (tensor != nullptr) & (count_ > 0); }

  template <class Body>
  SLOTMAP_DEVICE void for_each_stream(void* tensor, Body body) const {
    if (!reaches(tensor)) return;
    T* at = static_cast<T*>(tensor) + in_streams_;
#pragma unroll
    for (int i = 0; i < kStreams && i < n_; ++i, at += hidden_) body(i, at);
  }

  SLOTMAP_DEVICE Vector read_at(const T* at) const {
    return load_up_to<kWidth, kVectorized>(at, kVectorized ? kWidth : count_);
  }

  SLOTMAP_DEVICE void write_at(T* at, const Vector& vector) const {
    if constexpr (kVectorized) return store(ptx::opaque(at), vector);
    store_up_to(at, count_, vector);
  }

  const int n_, hidden_, count_;
  const int64_t in_row_, in_streams_;
};

// The mixes with which the forward pass made a token's new residual and its collapse. Neither is
// saved: the backward pass reads the old residual anyway, and makes them again with the same bits.
template <int kStreams>
struct UsedMixes {
  static constexpr bool kVectorized = kStreams == kTunedStreams;

  PostMixes<kStreams> post{};
  Floats<kStreams> pre{1.f};  // kFirst's

  // These take the token's own.
  SLOTMAP_DEVICE void read_post(const float* post_mix, const float* comb_mix, bool has_comb,
                                int n) {
    post = read_post_mixes<kStreams, kVectorized>(post_mix, comb_mix, has_comb, 0, n);
  }
  SLOTMAP_DEVICE void read_pre(const float* pre_mix, int n) {
    pre = read_mix<kStreams, kVectorized>(pre_mix, 0, n);
  }

  template <class T, int kSize>
  SLOTMAP_DEVICE Floats<kSize> collapse(const Columns<T, kSize, kStreams>& after,
                                        bool takes_first) const {
    return takes_first ? after.streams[0] : widen(narrow<T>(after.collapse(pre)));
  }
};

template <size_t kSize>
SLOTMAP_DEVICE void add_dot(float& sum, const std::array<float, kSize>& a,
                            const std::array<float, kSize>& b) {
#pragma unroll
  for (int e = 0; e < kSize; ++e) sum = fmaf(a[e], b[e], sum);
}

}  // namespace slotmap::mhc::backward
