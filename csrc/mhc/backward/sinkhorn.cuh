// The gradient of a comb's logits, exact through every round of Sinkhorn. kLanes neighbouring lanes
// share a token, and lane i has row i.
//
// A step divides each line of P by its sum plus eps. In terms of L = P * dP, the gradient of log P,
// the way back through it needs only the P that came out:
//   L -= P * L.sum(line);  P *= divisor
// So no round's matrix is kept, only its divisors.
#pragma once

#include "mhc/common/coefficients.cuh"

namespace slotmap::mhc::backward {

// Whole warps run together, a warp to a CTA. The matrices have zeros past row and column n.
template <int kLanes>
class SinkhornGradient {
 public:
  using Row = Floats<kLanes>;

  SLOTMAP_DEVICE SinkhornGradient(const Config& config, int n)
      : config_(config), eps_(config.sinkhorn_eps), rounds_(config.sinkhorn_iters), n_(n) {}

  SLOTMAP_DEVICE Row of_logits(const Row& logits, const Row& comb_grad) const {
    // A longer iteration is undone in stretches, each run again from the start.
    constexpr int kStretch = 20;
    __shared__ Divisors divisors[kStretch];
    Lifts lifts{};
    const Row soft = lifted_softmax(logits, lifts);
    const Row added =
        each([&](int j) { return has(j) ? config_.softmax_eps * lifts[j].factor() : 0.f; });

    Row grads;
    for (int end = rounds_; end > 0; end -= kStretch) {
      const int begin = max(end - kStretch, 0);
      Row comb = each([&](int j) { return soft[j] + added[j]; });
      divide_columns(comb, [&](int j) { return eps_ * lifts[j].factor(); }, divisors[0]);
#pragma unroll 1
      for (int round = 1; round < end; ++round) {
        Divisors& kept = divisors[max(round - begin, 0)];
        divide_row(comb, kept);
        divide_columns(comb, [&](int) { return eps_; }, kept);
      }
      if (end == rounds_) grads = each([&](int j) { return comb[j] * comb_grad[j]; });
#pragma unroll 1
      for (int round = end - 1; round >= begin; --round) {
        const Divisors& kept = divisors[round - begin];
        step_back(comb, grads, column_sums(grads), widen(kept.columns[threadIdx.x]));
        if (round == 0) break;
        const float sum = row_sum(grads), divisor = kept.rows[threadIdx.x];
        step_back(comb, grads, each([&](int) { return sum; }), each([&](int) { return divisor; }));
      }
    }

    // Back through the added eps, and then the softmax, which is a step like the others.
    grads = each([&](int j) {
      return added[j] >= FLT_MIN ? grads[j] * (soft[j] * ptx::reciprocal(soft[j] + added[j]))
                                 : grads[j];
    });
    const float sum = row_sum(grads);
    return each([&](int j) { return grads[j] - soft[j] * exponential(lifts[j].depth()) * sum; });
  }

 private:
  using Lifts = std::array<Lift, kLanes>;  // by column
  struct Divisors {                        // of one round, by lane
    Packed<float, kLanes> columns[kWarpSize];
    float rows[kWarpSize];
  };

  SLOTMAP_DEVICE bool has(int j) const { return max(int(threadIdx.x % kLanes), j) < n_; }

  template <class Entry>
  static SLOTMAP_DEVICE Row each(Entry entry) {
    Row row;
#pragma unroll
    for (int j = 0; j < kLanes; ++j) row[j] = entry(j);
    return row;
  }
  static SLOTMAP_DEVICE float row_sum(const Row& row) {
    return pairwise_sum<kLanes>([&](int j) { return row[j]; });
  }
  static SLOTMAP_DEVICE Row column_sums(const Row& row) {
    return each([&](int j) { return lane_sum<kLanes>(row[j]); });
  }

  SLOTMAP_DEVICE Row lifted_softmax(const Row& logits, Lifts& lifts) const {
    float top = logits[0];
#pragma unroll
    for (int j = 1; j < kLanes; ++j) top = j < n_ ? fmaxf(top, logits[j]) : top;
    const Row shifted = each([&](int j) { return has(j) ? logits[j] - top : -INFINITY; });
    const float inverse =
        ptx::reciprocal(row_sum(each([&](int j) { return exponential(shifted[j]); })));
#pragma unroll
    for (int j = 0; j < kLanes && Lift::is_needed(config_); ++j) {
      float peak = shifted[j];
#pragma unroll
      for (int step = 1; step < kLanes; step *= 2) {
        peak = fmaxf(peak, __shfl_xor_sync(kFullMask, peak, step));
      }
      lifts[j] = Lift(config_, peak);
    }
    return each(
        [&](int j) { return has(j) ? exponential(shifted[j] - lifts[j].depth()) * inverse : 0.f; });
  }

  SLOTMAP_DEVICE void divide_row(Row& comb, Divisors& kept) const {
    const float divisor = kept.rows[threadIdx.x] = has(0) ? row_sum(comb) + eps_ : 1.f;
    comb = scaled(ptx::reciprocal(divisor), comb);
  }

  template <class Eps>
  SLOTMAP_DEVICE void divide_columns(Row& comb, Eps eps, Divisors& kept) const {
    const Row sums = column_sums(comb);
    const Row divisors = each([&](int j) { return j < n_ ? sums[j] + eps(j) : 1.f; });
    kept.columns[threadIdx.x] = narrow<float>(divisors);
    comb = each([&](int j) { return comb[j] * ptx::reciprocal(divisors[j]); });
  }

  // Each entry comes with its line's sum of `grads`, and its line's divisor.
  static SLOTMAP_DEVICE void step_back(Row& comb, Row& grads, const Row& sums,
                                       const Row& divisors) {
    grads = each([&](int j) { return fmaf(-comb[j], sums[j], grads[j]); });
    comb = each([&](int j) { return comb[j] * divisors[j]; });
  }

  const Config& config_;
  const float eps_;
  const int rounds_, n_;
};

}  // namespace slotmap::mhc::backward
