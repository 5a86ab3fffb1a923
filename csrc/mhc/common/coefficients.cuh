// From a token's statistics to its mixes: two sigmoids, a softmax and Sinkhorn's iteration.
#pragma once

#include <cfloat>

#include "mhc/common/arithmetic.cuh"

namespace slotmap::mhc {

constexpr float kLog2E = 1.44269504f;

SLOTMAP_DEVICE float exponential(float value) { return ptx::exp2(value * kLog2E); }

SLOTMAP_DEVICE float sigmoid(float value) { return ptx::reciprocal(1.f + exponential(-value)); }

// What a token's products with `fn` are multiplied by.
SLOTMAP_DEVICE float projection_factor(const Params& params, float squares) {
  const Config& config = params.config;
  if (!config.rms_eps_outside) return inverse_rms(squares, params.projection_size, config.rms_eps);
  const float rms = ptx::sqrt(squares * ptx::reciprocal(params.projection_size)) + config.rms_eps;
  return rms < FLT_MIN ? 0.f : ptx::reciprocal(rms);
}

// As torch.clamp, it lets NaN through. Written so that it compiles to selects, and not to branches.
SLOTMAP_DEVICE float clamp_comb(const Config& config, float logit) {
  const float low = config.comb_min, high = config.comb_max;
  logit = logit < low ? low : logit;
  return logit > high ? high : logit;
}

// With a tiny softmax_eps, a whole column of the softmax may underflow, although Sinkhorn would
// scale it back up. So until the first column normalization, each column is held multiplied by a
// factor of its own, its lift, and so are the epsilons added to it. A default Lift is a factor
// of 1.
class Lift {
 public:
  static SLOTMAP_DEVICE bool is_needed(const Config& config) {
    return config.softmax_eps < 0x1p-32f;
  }

  Lift() = default;
  // `peak` is the column's largest logit, after each row's largest was taken from that row.
  SLOTMAP_DEVICE Lift(const Config& config, float peak) : depth_(peak) {
    if (config.softmax_eps == 0.f) return;
    depth_ = fmaxf(peak, fmaxf(ptx::log2(config.softmax_eps) * (1 / kLog2E), kDeepest));
  }

  // A lifted entry is exponential(logit - depth()).
  SLOTMAP_DEVICE float depth() const { return depth_; }
  // The lift as it applies to the epsilons. It is capped, so that it stays finite.
  SLOTMAP_DEVICE float factor() const { return exponential(-fmaxf(depth_, kDeepest)); }

 private:
  static constexpr float kDeepest = -83.f;  // so that a factor is under 2^120

  float depth_ = 0.f;
};

// Hands what the warp's first kCount lanes have to all of them.
template <int kCount>
SLOTMAP_DEVICE Floats<kCount> from_first_lanes(float value) {
  Floats<kCount> values;
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = __shfl_sync(kFullMask, value, i);
  return values;
}

// kLanes neighbouring lanes share a token, and whole warps run together. Lane i has pre[i], post[i]
// and row i of comb, in the order comb[i][i ^ 0], comb[i][i ^ 1] and so on. In that order a shuffle
// by x pairs entry x with its column's scale, and transposes the matrix, with no indexed register.
template <int kLanes>
class Coefficients {
 public:
  // This lane's entries: pre, post, then comb.
  static constexpr int kPre = 0, kPost = 1, kComb = 2, kEntries = kComb + kLanes;

  using Logits = Floats<kEntries>;

  // Reads `scale` and `base`. n is the number of streams, at most kLanes.
  SLOTMAP_DEVICE Coefficients(const Params& params, int n)
      : params_(params), n_(n), i_(threadIdx.x % kLanes) {
    with_type(params.scale.dtype, [&]<class T>(T) {
#pragma unroll
      for (int k = 0; k <= kComb; ++k) {
        scale_[k] = static_cast<const T*>(params.scale.data)[min(k, params.num_kinds() - 1)];
      }
    });
    with_type(params.base.dtype, [&]<class T>(T) {
#pragma unroll
      for (int k = 0; k < kEntries; ++k) {
        base_[k] = static_cast<const T*>(params.base.data)[min(mix(k), params.num_mixes - 1)];
      }
    });
  }

  // stat(s) returns statistic s of this lane's token, or anything if that is past the last.
  template <class Stat>
  SLOTMAP_DEVICE Logits logits(Stat stat) const {
    const float factor = projection_factor(params_, stat(kSquaresStat));
    Logits logits;
#pragma unroll
    for (int k = 0; k < kEntries; ++k) logits[k] = logit(k, stat, factor);
    return logits;
  }

  SLOTMAP_DEVICE float pre_mix(const Logits& logits) const {
    return sigmoid(logits[kPre]) + params_.config.pre_eps;
  }

  // The same, from the sum of squares and the pre rows' products alone.
  template <class Stat>
  SLOTMAP_DEVICE float pre_mix(Stat stat) const {
    return pre_mix(Logits{logit(kPre, stat, projection_factor(params_, stat(kSquaresStat)))});
  }

  // Computes the mixes, and stores them if `is_live`.
  SLOTMAP_DEVICE void store_mixes(const Logits& logits, int64_t token, bool is_live) const {
    const Config& config = params_.config;
    const float pre = pre_mix(logits);
    const float post = fmaf(sigmoid(logits[kPost]), config.post_multiplier, config.post_eps);
    Floats<kLanes> comb;
#pragma unroll
    for (int x = 0; x < kLanes; ++x) comb[x] = clamp_comb(config, logits[kComb + x]);
    const float lift = softmax(comb);

    is_live &= i_ < n_;
    if (is_live) params_.new_pre_mix[token * n_ + i_] = pre;
    if (is_live && params_.makes_post()) params_.new_post_mix[token * n_ + i_] = post;
    if (!params_.makes_comb()) return;
    sinkhorn(comb, lift);
    if (!is_live) return;
    const int row_step = config.transpose_comb ? 1 : n_, column_step = n_ + 1 - row_step;
    float* const row = ptx::opaque(params_.new_comb_mix + (token * n_ * n_ + i_ * row_step));
#pragma unroll
    for (int x = 0; x < kLanes; ++x) {
      if (has_comb(x)) row[(i_ ^ x) * column_step] = comb[x];
    }
  }

 private:
  SLOTMAP_DEVICE bool has_comb(int x) const { return n_ == kLanes || max(i_, i_ ^ x) < n_; }

  // The row of `fn` for entry k. An entry that does not exist is computed, and then ignored.
  SLOTMAP_DEVICE int mix(int k) const {
    return k < kComb ? k * n_ + i_ : (kComb + i_) * n_ + (i_ ^ (k - kComb));
  }

  template <class Stat>
  SLOTMAP_DEVICE float logit(int k, Stat stat, float factor) const {
    return fmaf(stat(kFirstMixStat + mix(k)) * factor, scale_[min(k, kComb)], base_[k]);
  }

  // comb.softmax(-1) + softmax_eps, lifted. Returns the factor on this lane's column. An identity
  // block pads the matrix to kLanes, and stays apart in sinkhorn().
  SLOTMAP_DEVICE float softmax(Floats<kLanes>& row) const {
    const Config& config = params_.config;
    float top = row[0];
#pragma unroll
    for (int x = 1; x < kLanes; ++x) top = has_comb(x) ? fmaxf(top, row[x]) : top;
#pragma unroll
    for (int x = 0; x < kLanes; ++x) row[x] = has_comb(x) ? row[x] - top : x == 0 ? 0.f : -INFINITY;
    const float inverse =
        ptx::reciprocal(pairwise_sum<kLanes>([&](int x) { return exponential(row[x]); }));
    const auto finish_entry = [&](int x, float depth, float factor) {
      row[x] = fmaf(exponential(row[x] - depth), inverse,
                    has_comb(x) ? config.softmax_eps * factor : 0.f);
    };
    if (!Lift::is_needed(config)) {
#pragma unroll
      for (int x = 0; x < kLanes; ++x) finish_entry(x, 0.f, 1.f);
      return 1.f;
    }

    float peak = row[0];
#pragma unroll
    for (int x = 1; x < kLanes; ++x) peak = fmaxf(peak, __shfl_xor_sync(kFullMask, row[x], x));
    const Lift lift(config, peak);
    const float factor = lift.factor();
#pragma unroll
    for (int x = 0; x < kLanes; ++x) {
      finish_entry(x, __shfl_xor_sync(kFullMask, lift.depth(), x),
                   __shfl_xor_sync(kFullMask, factor, x));
    }
    return factor;
  }

  // A lane's entry of u or v in sinkhorn().
  struct Scale {
    float value = 1.f, inverse = 1.f;
  };

  // line /= line.sum() + eps, for the line own * entries * across. Only its factor changes:
  // own / (own * sum + eps) is 1 / (sum + eps / own).
  SLOTMAP_DEVICE void rescale(Scale& own, const Floats<kLanes>& entries,
                              const Scale& across) const {
    float sum = fmaf(entries[0], across.value, params_.config.sinkhorn_eps * own.inverse);
#pragma unroll
    for (int x = 1; x < kLanes; ++x) {
      sum = fmaf(entries[x], __shfl_xor_sync(kFullMask, across.value, x), sum);
    }
    own = {ptx::reciprocal(sum), sum};
  }

  // Columns, then rows and columns in turn. These 39 dependent steps are the longest stretch of a
  // small batch, so the matrix is held as diag(u) @ comb @ diag(v), and a step changes u or v.
  SLOTMAP_DEVICE void sinkhorn(Floats<kLanes>& row, float lift) const {
    constexpr int kRoundsPerFold = 32;  // a factor can grow n-fold a round, and must not overflow
    const int rounds = params_.config.sinkhorn_iters;
    for (int round = 0; round < rounds;) {
      Floats<kLanes> column{row[0]};
#pragma unroll
      for (int x = 1; x < kLanes; ++x) column[x] = __shfl_xor_sync(kFullMask, row[x], x);
      Scale u, v;
      const int fold_at = min(round + kRoundsPerFold, rounds);
      if (round == 0) {
        v.inverse = lift;
        rescale(v, column, u), ++round;
      }
#pragma unroll 1
      for (; round < fold_at; ++round) rescale(u, row, v), rescale(v, column, u);
#pragma unroll
      for (int x = 0; x < kLanes; ++x) {
        row[x] = row[x] * u.value * __shfl_xor_sync(kFullMask, v.value, x);
      }
    }
  }

  const Params& params_;
  const int n_, i_;
  float scale_[kComb + 1];
  Floats<kEntries> base_;
};

}  // namespace slotmap::mhc
