// What the backward kernels are handed, and what they hand each other.
//
// Post's sources are x and then the streams of the old residual.
#pragma once

#include "mhc/common/warp_mma.cuh"

namespace slotmap::mhc::backward {

constexpr int kColumnTileTokens = 16;  // of columns_kernel: the rows of an mma

// d_collapse = inverse * gain * d_output - pull * collapse
struct alignas(8) NormFactors {
  float inverse, pull;
};

// All that a token's columns have in common, with zeros past the last stream and the last mix.
template <int kStreams>
struct alignas(16) TokenTerms {
  static constexpr int kBlocks = kStreams * (kStreams + 2) / kBlockMixes;

  Packed<float, kStreams> mixes[1 + kStreams];  // each source's weight in each stream
  Packed<float, kStreams> pre_mix;
  NormFactors norm;
  float flat, unused;  // d_flat = product_grads @ fn + flat * the projection's input
  // The gradients of the token's products with `fn`, each as a high and a low half.
  bf16 product_grads[kBlocks][2][kBlockMixes];
};

// Partial sums of the gradients that gather from many CTAs.
struct PartialGrads {
  float *fn, *scale, *base, *norm_weight;  // [partial sums, *the weight's shape]
  float* mixes;  // [partial sums, whole tiles of tokens], each as TokenTerms::mixes
};

// A weight's partial sums are padded to whole vectors.
SLOTMAP_HOST_DEVICE int64_t partial_pitch(int64_t size) { return round_up<int64_t>(size, 4); }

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
  unsigned num_tiles;  // of columns_kernel
  bool has_norm;       // whose result has a gradient
  bool projects;       // a mix that the call made has a gradient, and something wants it

  NormFactors*
      norms;    // [T], from rows_kernel, which for kOwn also writes `pre_mix` and its gradient
  void* terms;  // TokenTerms for whole tiles, from coefficients_kernel

  // Where each stream starts in a token, in bytes. One that the call lacks repeats the last.
  uint32_t stream_offsets[kMaxStreams], residual_offsets[kMaxStreams];
};

// What a kernel is compiled for: up to kStreams streams, of which those that a call lacks meet
// mixes of zero, and kWidth columns a thread. kVectorized promises that kWidth divides H.
template <class Element, int kMostStreams, int kThreadColumns, bool kWholeVectors = true>
struct Layout {
  using T = Element;
  static constexpr int kStreams = kMostStreams, kWidth = kThreadColumns;
  static constexpr bool kVectorized = kWholeVectors;
};

}  // namespace slotmap::mhc::backward
