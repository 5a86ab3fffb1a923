// The projection's two backward products, on the tensor cores:
//   d_flat = product_grads @ fn        d_fn += product_grads.T @ flat
//
// Here a warp owns a few Fragments of all the tile's tokens. It keeps their weights and their
// part of d_fn in registers. As in the forward pass, an fp32 number goes in as two bf16 halves.
#pragma once

#include "mhc/backward/cta.cuh"

namespace slotmap::mhc::backward {

template <class Cta>
class Products : Cta {
  using Cta::p, Cta::kStreams, Cta::kHalves;
  static constexpr int kFragments = kStreams * Cta::kStreamFragments / kColumnWarps;
  static constexpr int kBlocks = Cta::Terms::kBlocks;

 public:
  SLOTMAP_DEVICE explicit Products(const Cta& cta) : Cta(cta) {}

  SLOTMAP_DEVICE void prefetch_weights() const {
#pragma unroll 1
    for (int mix = lane(); mix < p.num_mixes; mix += kWarpSize) {
      if (has_column(0)) ptx::prefetch_l2(p.fn.address(index(mix, 0)));
    }
  }

  // An mma makes one side of a Fragment, 8 columns.
  SLOTMAP_DEVICE void load_weights() {
    constexpr int kCount = kFragments * 2 * kBlocks;
    Floats<2> pairs[kCount];
    with_type(p.fn.dtype, [&]<class W>(W) {
      W raw[kCount][2] = {};  // so that no load waits for another's conversion
#pragma unroll
      for (int k = 0; k < 2 * kCount; ++k) {
        const int side = k / 2 / kBlocks, mix = k / 2 % kBlocks * kBlockMixes + 2 * t() + k % 2;
        const int column = side * 8 + q();
        const W* const from = static_cast<const W*>(p.fn.data) + index(mix, 0) + column;
        if (has_column(column) & (mix < p.num_mixes)) raw[k / 2][k % 2] = *from;
      }
#pragma unroll
      for (int k = 0; k < kCount; ++k) pairs[k] = {raw[k][0], raw[k][1]};
    });
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      const uint32_t high = peel_bf16(pairs[k]).words[0], low = peel_bf16(pairs[k]).words[0];
      weights_[k / kBlocks][k % kBlocks] = {high, has_low_halves() ? low : high};
    }
  }

  // An mma's K dimension is the two halves of a block's mixes. A second one, with the gradients'
  // halves swapped, adds the cross terms. Weights of bf16 need none: they stand for both halves.
  SLOTMAP_DEVICE void make_flat_grad(int tile) const {
    float sums[2 * kFragments][4] = {};
    const auto multiply = [&](int first_half) {
      const auto& terms = this->terms(tile)[token_of(lane() % 16)];
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        uint32_t grads[4];
        ptx::load_matrices(grads, terms.product_grads[block][lane() / 16 ^ first_half]);
#pragma unroll
        for (int side = 0; side < 2 * kFragments; ++side) {
          ptx::mma_bf16(sums[side], grads, weights_[side][block]);
        }
      }
    };
    multiply(0);
    if (has_low_halves()) multiply(1);
    __syncwarp();  // add_fn_grad() has read these Fragments
#pragma unroll
    for (int k = 0; k < kFragments * 4; ++k) {
      const int fragment = k / 4, side = k / 2 % 2, half = k % 2;
      const float* const pair = sums[k / 2] + 2 * half;
      store(own(tile, token_of(q()) + 8 * half, fragment).flat_grad + 8 * side + 2 * t(),
            narrow<float>(Floats<2>{pair[0], pair[1]}));
    }
  }

  // An mma's rows are a Fragment's columns, and its K dimension is the tokens.
  SLOTMAP_DEVICE void add_fn_grad(int tile) {
    uint32_t flat[kFragments * kHalves][4];
#pragma unroll
    for (int k = 0; k < kFragments * kHalves; ++k) {
      const Fragment& from = own(tile, lane() / 16 * 8 + lane() % 8, k / kHalves);
      ptx::load_matrices</*kTransposed=*/true>(flat[k], from.halves[k % kHalves] + (lane() & 8));
    }
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      const auto& halves = this->terms(tile)[lane() % 16].product_grads[block];
      uint32_t grads[4];
      ptx::load_matrices<true>(grads, halves[lane() / 16]);
#pragma unroll
      for (int k = 0; k < 2 * kFragments * kHalves; ++k) {
        const int left = k % (kFragments * kHalves), right = k / (kFragments * kHalves) * 2;
        ptx::mma_bf16(fn_grad_[left / kHalves][block], flat[left],
                      {grads[right], grads[right + 1]});
      }
    }
  }

  SLOTMAP_DEVICE void store_fn_grad() const {
    float* const partial = p.partials.fn + blockIdx.y * partial_pitch(index(p.num_mixes));
#pragma unroll
    for (int k = 0; k < kFragments * kBlocks * 4; ++k) {
      const int fragment = k / 4 / kBlocks, block = k / 4 % kBlocks;
      const int column = fragment * kFragmentColumns + k / 2 % 2 * 8 + q();
      const int mix = block * kBlockMixes + 2 * t() + k % 2;
      if (has_column(column) & (mix < p.num_mixes)) {
        partial[index(mix, column)] = fn_grad_[fragment][block][k % 4];
      }
    }
  }

 private:
  static SLOTMAP_DEVICE int lane() { return threadIdx.x % kWarpSize; }
  static SLOTMAP_DEVICE int q() { return lane() / 4; }
  static SLOTMAP_DEVICE int t() { return threadIdx.x % 4; }
  static SLOTMAP_DEVICE int first_fragment() { return threadIdx.x / kWarpSize * kFragments; }
  static SLOTMAP_DEVICE int stream() { return first_fragment() / Cta::kStreamFragments; }
  static SLOTMAP_DEVICE int first_column() {
    return Cta::first_column() + first_fragment() % Cta::kStreamFragments * kFragmentColumns;
  }

  SLOTMAP_DEVICE bool has_low_halves() const { return p.fn.dtype != DType::kBFloat16; }

  // The token in a row of d_flat's mma. With neighbours two apart, their stores cover all banks.
  static SLOTMAP_DEVICE int token_of(unsigned row) { return (row & 8) + row % 4 * 2 + row % 8 / 4; }

  SLOTMAP_DEVICE Fragment& own(int tile, int token, int fragment) const {
    return this->rows(tile)[token].fragments[first_fragment() + fragment];
  }

  // These count columns from the warp's first.
  SLOTMAP_DEVICE bool has_column(int column) const {
    return (stream() < p.num_streams) & (first_column() + column < p.hidden);
  }
  SLOTMAP_DEVICE int index(int mix) const { return mix * p.num_streams * p.hidden; }
  SLOTMAP_DEVICE int index(int mix, int column) const {
    return index(mix) + stream() * p.hidden + first_column() + column;
  }

  uint2 weights_[2 * kFragments][kBlocks];
  float fn_grad_[kFragments][kBlocks][4] = {};
};

}  // namespace slotmap::mhc::backward
