// From the gradients of a token's mixes to those of its statistics, of `scale` and of `base`.
//
// Grid: tokens * kLanes / 32. A CTA is one warp, so that a few thousand tokens reach every SM.
// kLanes neighbouring lanes share a token, and lane i has pre[i], post[i] and row i of comb.
#pragma once

#include "mhc/backward/accessor.cuh"
#include "mhc/backward/sinkhorn.cuh"

namespace slotmap::mhc::backward {

template <int kLanes>
class TokenCoefficients {
 public:
  SLOTMAP_DEVICE explicit TokenCoefficients(const KernelParams& params)
      : p_(params),
        n_(params.num_streams),
        i_(threadIdx.x % kLanes),
        is_live_(own_token() < params.num_tokens),
        token_(is_live_ ? own_token() : params.num_tokens - 1) {}

  SLOTMAP_DEVICE void run() const {
    Floats<1 + kLanes> weights;  // in stream i
#pragma unroll
    for (int k = 0; k <= kLanes; ++k) weights[k] = source_weight(p_, token_, k, i_);
    const float pre_mix = p_.collapse == Collapse::kFirst ? i_ == 0 : read(p_.pre_mix);
    const NormFactors norm = p_.has_norm && is_live_ ? p_.norms[token_] : NormFactors{};
    const float flat = p_.projects ? through_projection() : 0.f;
    for (int mix = p_.projects * p_.num_mixes + i_; mix < kLanes * (kLanes + 2); mix += kLanes) {
      store_product_grad(mix, 0.f);
    }

#pragma unroll
    for (int k = 0; k <= kLanes; ++k)
      terms().mixes[k].words[i_] = __float_as_uint(is_live_ ? weights[k] : 0.f);
    terms().pre_mix.words[i_] = __float_as_uint(is_live_ ? pre_mix : 0.f);
    if (i_ == 0) terms().norm = norm, terms().flat = is_live_ ? flat : 0.f, terms().unused = 0.f;
  }

 private:
  // This lane's entries: pre, post, then comb.
  static constexpr int kPre = 0, kPost = 1, kComb = 2, kKinds = 3;
  using Entries = Floats<kComb + kLanes>;

  // Stores the gradients of the products, and returns TokenTerms::flat.
  SLOTMAP_DEVICE float through_projection() const {
    // Every load comes first, so that they are in flight together.
    const float* const stats = p_.stats + token_ * p_.num_stats();
    const float squares = stats[kSquaresStat];
    Entries products, given, base;
    for_each_entry([&](int k) { products[k] = stats[kFirstMixStat + mix_or_first(k)]; });
    for_each_entry([&](int k) { given[k] = read_given(k); });
    const float used_pre_grad = p_.collapse == Collapse::kOwn ? read(p_.grads.pre_mix) : 0.f;
    Floats<kKinds> scale;
    with_type(p_.base.dtype, [&]<class W>(W) {
      for_each_entry(
          [&](int k) { base[k] = static_cast<const W*>(p_.base.data)[mix_or_first(k)]; });
    });
    with_type(p_.scale.dtype, [&]<class W>(W) {
#pragma unroll
      for (int kind = 0; kind < kKinds; ++kind) {
        scale[kind] = static_cast<const W*>(p_.scale.data)[min(kind, p_.num_kinds() - 1)];
      }
    });

    const float factor = projection_factor(p_, squares);
    products = scaled(factor, products);
    Entries logits;
    for_each_entry([&](int k) { logits[k] = fmaf(products[k], scale[kind(k)], base[k]); });
    given[kPre] += used_pre_grad;
    given[kPost] *= p_.config.post_multiplier;
    const Entries grads = logit_grads(logits, given);

    // Sends the gradient of each logit on to all that it came from.
    Floats<kKinds> scale_grads{};
    for_each_entry([&](int k) {
      const float grad = exists(k) ? grads[k] : 0.f;
      scale_grads[kind(k)] = fmaf(grad, products[k], scale_grads[kind(k)]);
      if (exists(k)) store_product_grad(mix(k), grad * scale[kind(k)] * factor);
      add_over_tokens(p_.partials.base, p_.num_mixes, mix(k), exists(k), grad);
    });
    float log_factor_grad = 0.f;
#pragma unroll
    for (int kind = 0; kind < kKinds; ++kind) {
      const float grad = lane_sum<kLanes>(scale_grads[kind]);
      add_over_tokens(p_.partials.scale, p_.num_kinds(), kind, i_ == 0 && kind < p_.num_kinds(),
                      grad);
      log_factor_grad = fmaf(grad, scale[kind], log_factor_grad);
    }

    // The factor is 1 / sqrt(mean + eps), or 1 / (sqrt(mean) + eps), which has no slope at zero.
    const float inverse_size = ptx::reciprocal(p_.projection_size), mean = squares * inverse_size;
    float inverse_root = factor;
    if (p_.config.rms_eps_outside) inverse_root = mean == 0.f ? 0.f : ptx::reciprocal_sqrt(mean);
    return -log_factor_grad * inverse_size * factor * inverse_root;
  }

  SLOTMAP_DEVICE TokenTerms<kLanes>& terms() const {
    return static_cast<TokenTerms<kLanes>*>(p_.terms)[own_token()];
  }
  static SLOTMAP_DEVICE int64_t own_token() {
    return (int64_t{blockIdx.x} * kWarpSize + threadIdx.x) / kLanes;
  }
  template <class Body>
  static SLOTMAP_DEVICE void for_each_entry(Body body) {
#pragma unroll
    for (int k = 0; k < kComb + kLanes; ++k) body(k);
  }

  // An entry's kind of mix, and its row of `fn`.
  static SLOTMAP_DEVICE int kind(int k) { return min(k, kComb); }
  SLOTMAP_DEVICE int mix(int k) const {
    return k < kComb ? k * n_ + i_ : (kComb + i_) * n_ + k - kComb;
  }
  SLOTMAP_DEVICE bool exists(int k) const {
    return max(i_, k - kComb) < n_ && kind(k) < p_.num_kinds();
  }
  SLOTMAP_DEVICE int mix_or_first(int k) const { return exists(k) ? mix(k) : 0; }

  SLOTMAP_DEVICE float read(const float* mix) const {
    return mix && i_ < n_ ? mix[token_ * n_ + i_] : 0.f;
  }
  SLOTMAP_DEVICE float read_given(int k) const {
    if (k < kComb) return read(k == kPre ? p_.grads.new_pre_mix : p_.grads.new_post_mix);
    const int j = k - kComb, at = p_.config.transpose_comb ? j * n_ + i_ : i_ * n_ + j;
    return p_.grads.new_comb_mix && exists(k) ? p_.grads.new_comb_mix[token_ * n_ * n_ + at] : 0.f;
  }

  SLOTMAP_DEVICE Entries logit_grads(const Entries& logits, const Entries& given) const {
    Entries grads{};
    for (const int k : {kPre, kPost})
      grads[k] = given[k] * sigmoid(logits[k]) * sigmoid(-logits[k]);
    if (!p_.grads.new_comb_mix) return grads;
    Floats<kLanes> clamped, comb_grad;
#pragma unroll
    for (int j = 0; j < kLanes; ++j) {
      clamped[j] = clamp_comb(p_.config, logits[kComb + j]), comb_grad[j] = given[kComb + j];
    }
    const auto found = SinkhornGradient<kLanes>(p_.config, n_).of_logits(clamped, comb_grad);
#pragma unroll
    for (int j = 0; j < kLanes; ++j) {
      grads[kComb + j] = clamped[j] == logits[kComb + j] ? found[j] : 0.f;
    }
    return grads;
  }

  SLOTMAP_DEVICE void store_product_grad(unsigned mix, float grad) const {
    auto& [high, low] = terms().product_grads[mix / kBlockMixes];
    const bf16 nearest = is_live_ ? grad : 0.f;
    high[mix % kBlockMixes] = nearest;
    low[mix % kBlockMixes] = is_live_ ? grad - float(nearest) : 0.f;
  }

  SLOTMAP_DEVICE void add_over_tokens(float* partials, int size, int index, bool stores,
                                      float value) const {
    const float sum = lane_sum<kWarpSize, kLanes>(is_live_ ? value : 0.f);
    if (partials && stores && threadIdx.x < kLanes)
      partials[blockIdx.x * partial_pitch(size) + index] = sum;
  }

  const KernelParams& p_;
  const int n_, i_;
  const bool is_live_;
  const int64_t token_;
};

template <int kLanes>
__global__ __launch_bounds__(kWarpSize) void coefficients_kernel(
    const __grid_constant__ KernelParams p) {
  ptx::pdl_wait_and_launch_dependents();
  TokenCoefficients<kLanes>(p).run();
}

}  // namespace slotmap::mhc::backward
