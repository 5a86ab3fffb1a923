// The arithmetic on activations, written once. Kernels agree bit for bit because each takes its
// roundings from here, and its orders of reduction from reduction.cuh.
#pragma once

#include "mhc/common/reduction.cuh"

namespace slotmap::mhc {

// sum += weight * values
template <size_t kSize>
SLOTMAP_DEVICE void add_scaled(std::array<float, kSize>& sum, float weight,
                               const std::array<float, kSize>& values) {
#pragma unroll
  for (int e = 0; e < kSize; ++e) sum[e] = fmaf(weight, values[e], sum[e]);
}

template <size_t kSize>
SLOTMAP_DEVICE std::array<float, kSize> scaled(float weight, std::array<float, kSize> values) {
#pragma unroll
  for (int e = 0; e < kSize; ++e) values[e] *= weight;
  return values;
}

// One token's mixes for post, with zeros past the last stream.
template <size_t kStreams>
struct PostMixes {
  Floats<kStreams> post, comb[kStreams];
};

// Row `index` of a [rows, n] tensor. kVectorized promises that n is kStreams.
template <int kStreams, bool kVectorized = true>
SLOTMAP_DEVICE Floats<kStreams> read_mix(const float* mixes, int64_t index, int n = kStreams) {
  return widen(load_up_to<kStreams, kVectorized>(mixes + index * n, n));
}

// A model without a comb has the identity.
template <int kStreams, bool kVectorized = true>
SLOTMAP_DEVICE PostMixes<kStreams> read_post_mixes(const float* post, const float* comb,
                                                   bool has_comb, int64_t token, int n = kStreams) {
  PostMixes<kStreams> mixes{read_mix<kStreams, kVectorized>(post, token, n)};
#pragma unroll
  for (int i = 0; i < kStreams; ++i) {
    mixes.comb[i][i] = 1.f;
    if (has_comb && i < n) mixes.comb[i] = read_mix<kStreams, kVectorized>(comb, token * n + i, n);
  }
  return mixes;
}

// A few columns of one token, in each of its first `count` streams.
template <class T, int kSize, size_t kStreams>
struct Columns {
  Floats<kSize> streams[kStreams];
  int count;

  SLOTMAP_DEVICE explicit Columns(const std::array<Packed<T, kSize>, kStreams>& packed,
                                  int count = kStreams)
      : count(count) {
#pragma unroll
    for (int i = 0; i < kStreams; ++i) streams[i] = widen(packed[i]);
  }

  // Stream j after post: post[j] * x + sum_i comb[i, j] * residual[i], rounded.
  SLOTMAP_DEVICE Packed<T, kSize> post(int j, const Floats<kSize>& x,
                                       const PostMixes<kStreams>& mixes) const {
    Floats<kSize> sum = scaled(mixes.post[j], x);
#pragma unroll
    for (int i = 0; i < kStreams; ++i) {
      if (i < count) add_scaled(sum, mixes.comb[i][j], streams[i]);
    }
    return narrow<T>(sum);
  }

  // sum_i pre[i] * residual[i]
  SLOTMAP_DEVICE Floats<kSize> collapse(const Floats<kStreams>& pre_mix) const {
    Floats<kSize> sum = scaled(pre_mix[0], streams[0]);
#pragma unroll
    for (int i = 1; i < kStreams; ++i) {
      if (i < count) add_scaled(sum, pre_mix[i], streams[i]);
    }
    return sum;
  }

  SLOTMAP_DEVICE Floats<kSize> mean() const {
    Floats<kStreams> ones;
    ones.fill(1.f);
    return scaled(1.f / count, collapse(ones));
  }
};

// Post, on all of the first `count` streams.
template <class T, class X, int kSize, size_t kStreams>
SLOTMAP_DEVICE std::array<Packed<T, kSize>, kStreams> posted(
    std::array<Packed<T, kSize>, kStreams> streams, const Packed<X, kSize> x,
    const PostMixes<kStreams>& mixes, int count = kStreams) {
  const Columns before(streams, count);
#pragma unroll
  for (int j = 0; j < kStreams; ++j) {
    if (j < count) streams[j] = before.post(j, widen(x), mixes);
  }
  return streams;
}

// rsqrt(mean(values²) + eps), or 0 where that would be infinite: a row of zeros stays zeros.
SLOTMAP_DEVICE float inverse_rms(float squares, int count, float eps) {
  const float mean = fmaf(squares, ptx::reciprocal(count), eps);
  return mean == 0.f ? 0.f : ptx::reciprocal_sqrt(mean);
}

template <class T, int kSize, class Gain>
SLOTMAP_DEVICE Packed<T, kSize> normalized(const Packed<T, kSize> packed, float inverse,
                                           const Gain& gain) {
  Floats<kSize> values = widen(packed);
#pragma unroll
  for (int e = 0; e < kSize; ++e) values[e] = values[e] * inverse * gain[e];
  return narrow<T>(values);
}

}  // namespace slotmap::mhc
