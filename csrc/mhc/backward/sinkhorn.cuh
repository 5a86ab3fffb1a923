// The gradient of a comb's logits, exact through every round of Sinkhorn. One thread takes a token.
//
// A step divides each line of P by its sum plus eps. In terms of L = P * dP, the gradient of log P,
// the way back through it needs only the P that came out:
//   L -= P * L.sum(line);  P *= divisor
// So no round's matrix is kept, only its divisors.
#pragma once

#include "mhc/common/coefficients.cuh"

namespace slotmap::mhc::backward {

// Whole warps run together, a warp to a CTA. The matrices have zeros past row and column n.
template <int kSize>
class SinkhornGradient {
 public:
  using Matrix = std::array<Floats<kSize>, kSize>;

  SLOTMAP_DEVICE SinkhornGradient(const Config& config, int n)
      : config_(config), eps_(config.sinkhorn_eps), rounds_(config.sinkhorn_iters), n_(n) {}

  // logit(i, j) and comb_grad(i, j) are asked for the entries that exist.
  template <class Logit, class Grad>
  SLOTMAP_DEVICE Matrix of_logits(Logit logit, Grad comb_grad) const {
    // A longer iteration is undone in stretches, each run again from the start.
    constexpr int kStretch = 20;
    __shared__ Divisors divisors[kStretch][2];
    Lifts lifts{};
    const Matrix soft = lifted_softmax(logit, lifts);
    const auto added = [&](int j) { return config_.softmax_eps * lifts[j].factor(); };

    Matrix grads{};
    for (int end = rounds_; end > 0; end -= kStretch) {
      const int begin = max(end - kStretch, 0);
      Matrix comb{};
      for_each_entry([&](int i, int j) { comb[i][j] = soft[i][j] + added(j); });
      step<kColumns>(comb, [&](int j) { return eps_ * lifts[j].factor(); }, divisors[0][kColumns]);
#pragma unroll 1
      for (int round = 1; round < end; ++round) {
        auto& kept = divisors[max(round - begin, 0)];
        step<kRows>(comb, [&](int) { return eps_; }, kept[kRows]);
        step<kColumns>(comb, [&](int) { return eps_; }, kept[kColumns]);
      }
      if (end == rounds_) {
        for_each_entry([&](int i, int j) { grads[i][j] = comb[i][j] * comb_grad(i, j); });
      }
#pragma unroll 1
      for (int round = end - 1; round >= begin; --round) {
        step_back<kColumns>(comb, grads, divisors[round - begin][kColumns]);
        if (round > 0) step_back<kRows>(comb, grads, divisors[round - begin][kRows]);
      }
    }

    // Back through the added eps, and then the softmax, which is a step like the others.
    Floats<kSize> sums{};
    for_each_entry([&](int i, int j) {
      if (added(j) >= FLT_MIN) grads[i][j] *= soft[i][j] * ptx::reciprocal(soft[i][j] + added(j));
      sums[i] += grads[i][j];
    });
    for_each_entry(
        [&](int i, int j) { grads[i][j] -= soft[i][j] * exponential(lifts[j].depth()) * sums[i]; });
    return grads;
  }

 private:
  enum Lines { kRows, kColumns };
  using Lifts = std::array<Lift, kSize>;  // by column
  using Divisors = float[kSize][kWarpSize];

  template <Lines kLines>
  static SLOTMAP_DEVICE float& at(Matrix& matrix, int line, int entry) {
    return kLines == kRows ? matrix[line][entry] : matrix[entry][line];
  }

  template <class Body>
  SLOTMAP_DEVICE void for_each_entry(Body body) const {
#pragma unroll
    for (int k = 0; k < kSize * kSize; ++k) {
      if (k / kSize < n_ && k % kSize < n_) body(k / kSize, k % kSize);
    }
  }

  template <class Logit>
  SLOTMAP_DEVICE Matrix lifted_softmax(Logit logit, Lifts& lifts) const {
    Matrix soft{};
    Floats<kSize> tops, sums{};
    tops.fill(-INFINITY);
    for_each_entry([&](int i, int j) { tops[i] = fmaxf(tops[i], soft[i][j] = logit(i, j)); });
    for_each_entry([&](int i, int j) { sums[i] += exponential(soft[i][j] -= tops[i]); });
    if (Lift::is_needed(config_)) {
      Floats<kSize> peaks;
      peaks.fill(-INFINITY);
      for_each_entry([&](int i, int j) { peaks[j] = fmaxf(peaks[j], soft[i][j]); });
#pragma unroll
      for (int j = 0; j < kSize; ++j) lifts[j] = Lift(config_, peaks[j]);
    }
    for_each_entry([&](int i, int j) {
      soft[i][j] = exponential(soft[i][j] - lifts[j].depth()) * ptx::reciprocal(sums[i]);
    });
    return soft;
  }

  template <Lines kLines, class Eps>
  SLOTMAP_DEVICE void step(Matrix& comb, Eps eps, Divisors& divisors) const {
#pragma unroll
    for (int line = 0; line < kSize; ++line) {
      const float sum = pairwise_sum<kSize>([&](int e) { return at<kLines>(comb, line, e); });
      const float divisor = divisors[line][threadIdx.x] = line < n_ ? sum + eps(line) : 1.f;
      const float inverse = ptx::reciprocal(divisor);
#pragma unroll
      for (int e = 0; e < kSize; ++e) at<kLines>(comb, line, e) *= inverse;
    }
  }

  template <Lines kLines>
  static SLOTMAP_DEVICE void step_back(Matrix& comb, Matrix& grads, const Divisors& divisors) {
#pragma unroll
    for (int line = 0; line < kSize; ++line) {
      const float sum = pairwise_sum<kSize>([&](int e) { return at<kLines>(grads, line, e); });
#pragma unroll
      for (int e = 0; e < kSize; ++e) {
        float &entry = at<kLines>(comb, line, e), &grad = at<kLines>(grads, line, e);
        grad = fmaf(-entry, sum, grad);
        entry *= divisors[line][threadIdx.x];
      }
    }
  }

  const Config& config_;
  const float eps_;
  const int rounds_, n_;
};

}  // namespace slotmap::mhc::backward
