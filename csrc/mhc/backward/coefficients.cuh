// From the gradients of a token's mixes to those of its statistics, of `scale` and of `base`.
// Grid: tokens / 32. A thread owns a token. A CTA is one warp, so that a few thousand tokens reach
// every SM.
#pragma once

#include "mhc/backward/params.cuh"
#include "mhc/backward/sinkhorn.cuh"

namespace slotmap::mhc::backward {

template <int kStreams>
class TokenCoefficients {
 public:
  SLOTMAP_DEVICE explicit TokenCoefficients(const KernelParams& params)
      : p_(params),
        n_(kStreams == kTunedStreams ? kStreams : params.num_streams),
        is_live_(own_token() < params.num_tokens),
        token_(is_live_ ? own_token() : params.num_tokens - 1),
        stats_(params.stats + token_ * params.num_stats()),
        factor_(projection_factor(params, stats_[kSquaresStat])) {}

  SLOTMAP_DEVICE void run() {
    const Tensors& grads = p_.grads;
    const float* const used_pre_grad = p_.collapse == Collapse::kOwn ? grads.pre_mix : nullptr;
    through_sigmoids(kPre,
                     [&](int i) { return given(grads.new_pre_mix, i) + given(used_pre_grad, i); });
    if (p_.makes_post()) {
      through_sigmoids(
          kPost, [&](int i) { return given(grads.new_post_mix, i) * p_.config.post_multiplier; });
    }
    if (p_.makes_comb()) through_sinkhorn();

    if (!is_live_) return;
    for (int mix = p_.num_mixes; mix % kBlockMixes != 0; ++mix) product_grad(mix) = 0.f;
    // The factor is 1 / sqrt(mean + eps), or 1 / (sqrt(mean) + eps), which has no slope at zero.
    const float inverse_size = ptx::reciprocal(p_.projection_size);
    float inverse_root = factor_;
    if (p_.config.rms_eps_outside) {
      const float mean = stats_[kSquaresStat] * inverse_size;
      inverse_root = mean == 0.f ? 0.f : ptx::reciprocal_sqrt(mean);
    }
    TokenFactors factors = p_.has_norm ? p_.factors[token_] : TokenFactors{};
    factors.flat = -log_factor_grad_ * inverse_size * factor_ * inverse_root;
    p_.factors[token_] = factors;
  }

 private:
  enum Kind { kPre, kPost, kComb };

  static SLOTMAP_DEVICE int64_t own_token() {
    return int64_t{blockIdx.x} * kWarpSize + threadIdx.x;
  }
  SLOTMAP_DEVICE float given(const float* grads, int i) const {
    return grads ? grads[token_ * n_ + i] : 0.f;
  }
  SLOTMAP_DEVICE float& product_grad(int mix) const {
    return p_.product_grads[token_ * p_.num_blocks() * kBlockMixes + mix];
  }

  // The projection for the rows of one kind.
  template <int kCount>
  struct Rows {
    int first;
    float scale;
    Floats<kCount> products, logits;  // the products are times the token's factor
  };

  // index(k) is entry k's row among its kind, or negative if it has none.
  template <int kCount, class Index>
  SLOTMAP_DEVICE Rows<kCount> read_rows(Kind kind, Index index) const {
    Rows<kCount> rows{.first = kind * n_, .scale = load_weight(p_.scale, kind)};
    with_type(p_.base.dtype, [&]<class W>(W) {
#pragma unroll
      for (int k = 0; k < kCount; ++k) {
        const int mix = rows.first + max(index(k), 0);
        const float base = static_cast<const W*>(p_.base.data)[mix];
        rows.products[k] = stats_[kFirstMixStat + mix] * factor_;
        rows.logits[k] = fmaf(rows.products[k], rows.scale, base);
      }
    });
    return rows;
  }

  // Sends the gradient of each logit on to all that it came from.
  template <int kCount, class Index, class Grad>
  SLOTMAP_DEVICE void through_logits(Kind kind, const Rows<kCount>& rows, Index index,
                                     Grad logit_grad) {
    float scale_grad = 0.f;
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      if (index(k) < 0) continue;
      const int mix = rows.first + index(k);
      const float grad = logit_grad(k);
      scale_grad = fmaf(grad, rows.products[k], scale_grad);
      if (is_live_) product_grad(mix) = grad * rows.scale * factor_;
      add_over_tokens(p_.partials.base, p_.num_mixes, mix, grad);
    }
    add_over_tokens(p_.partials.scale, p_.num_kinds(), kind, scale_grad);
    log_factor_grad_ = fmaf(scale_grad, rows.scale, log_factor_grad_);
  }

  SLOTMAP_DEVICE void add_over_tokens(float* partials, int size, int index, float value) const {
    if (!partials) return;
    const float sum = lane_sum<kWarpSize>(is_live_ ? value : 0.f);
    if (threadIdx.x == 0) partials[int64_t{blockIdx.x} * size + index] = sum;
  }

  template <class Grad>
  SLOTMAP_DEVICE void through_sigmoids(Kind kind, Grad sigmoid_grad) {
    const auto index = [&](int i) { return i < n_ ? i : -1; };
    Floats<kStreams> grads;
#pragma unroll
    for (int i = 0; i < kStreams; ++i) grads[i] = i < n_ ? sigmoid_grad(i) : 0.f;
    const auto rows = read_rows<kStreams>(kind, index);
    through_logits(kind, rows, index, [&](int i) {
      return grads[i] * sigmoid(rows.logits[i]) * sigmoid(-rows.logits[i]);
    });
  }

  SLOTMAP_DEVICE void through_sinkhorn() {
    const auto index = [&](int k) {
      return max(k / kStreams, k % kStreams) < n_ ? k / kStreams * n_ + k % kStreams : -1;
    };
    const auto rows = read_rows<kStreams * kStreams>(kComb, index);
    typename SinkhornGradient<kStreams>::Matrix grads{};
    if (p_.grads.new_comb_mix) {
      const float* const comb_grad = p_.grads.new_comb_mix + token_ * n_ * n_;
      ptx::prefetch_l2(comb_grad);
      grads = SinkhornGradient<kStreams>(p_.config, n_)
                  .of_logits(
                      [&](int i, int j) {
                        return clamp_comb(p_.config, rows.logits[i * kStreams + j]);
                      },
                      [&](int i, int j) {
                        return comb_grad[p_.config.transpose_comb ? j * n_ + i : i * n_ + j];
                      });
    }
    // Read again, so that the products need no registers meanwhile.
    const auto again = read_rows<kStreams * kStreams>(kComb, index);
    through_logits(kComb, again, index, [&](int k) {
      const float logit = again.logits[k], grad = grads[k / kStreams][k % kStreams];
      return clamp_comb(p_.config, logit) == logit ? grad : 0.f;
    });
  }

  const KernelParams& p_;
  const int n_;
  const bool is_live_;
  const int64_t token_;
  const float* const stats_;
  const float factor_;
  float log_factor_grad_ = 0.f;
};

template <int kStreams>
__global__ __launch_bounds__(kWarpSize) void coefficients_kernel(
    const __grid_constant__ KernelParams p) {
  ptx::pdl_wait_and_launch_dependents();
  TokenCoefficients<kStreams>(p).run();
}

}  // namespace slotmap::mhc::backward
