// The loader of columns_kernel: a one-stage cp.async pipeline. An SM holds too few of its warps to
// hide a trip to memory, and too few registers for a second tile, so the next tile waits in shared
// memory. Rows that are not whole vectors cannot be copied there, and are prefetched into L2.
#pragma once

#include "mhc/backward/products.cuh"

namespace slotmap::mhc::backward {

// A lane's part of a tile: kWidth columns of one token, and what all its columns have in common.
template <class T, int kWidth, int kStreams>
struct TileInputs {
  static constexpr int kBlocks = ceil_div(kStreams * (kStreams + 2), kBlockMixes);
  using TileAccessor = backward::TileAccessor<T, kWidth, kStreams>;

  typename TileAccessor::Streams residual, given;
  typename TileAccessor::Vector x, output_grad, mean_grad;

  UsedMixes<kStreams> mixes;
  TokenFactors factors{.inverse = 1.f};
  SplitPair product_grads[kBlocks];
};

// Lane 4 * q + t of a warp asks for columns of token q. Past the batch the activations are zeros,
// and the rest is the last token's.
template <class T, int kWidth, int kStreams>
class Loader {
 public:
  using Inputs = TileInputs<T, kWidth, kStreams>;
  using TileAccessor = typename Inputs::TileAccessor;
  static constexpr bool kIsStaged = TileAccessor::kVectorized;

  struct alignas(16) StagedToken {
    float post[kStreams], comb[kStreams][kStreams], pre[kStreams], product_grads[kTileMixes];
    TokenFactors factors;
  };
  struct StagedTile {
    using Lanes = typename TileAccessor::Vector[kWarpSize];
    Lanes residual[kStreams], given[kStreams], x, output_grad, mean_grad;
    StagedToken tokens[kTileTokens];
  };
  struct Nothing {};
  using Shared = std::conditional_t<kIsStaged, StagedTile, Nothing>;  // a warp's own

  SLOTMAP_DEVICE Loader(const KernelParams& params, Shared& shared, int work, int column)
      : p_(params), shared_(shared), work_(work), column_(column) {}

  SLOTMAP_DEVICE void request(int64_t token) const {
    const TileAccessor accessor(p_, token, column_);
    const int t = threadIdx.x % 4;
    if constexpr (kIsStaged) {
      const int lane = threadIdx.x % kWarpSize;
#pragma unroll
      for (int i = 0; i < kStreams; ++i) {
        accessor.copy_stream(shared_.residual[i][lane], p_.residual, i);
        accessor.copy_stream(shared_.given[i][lane], p_.grads.new_residual, i);
      }
      if (has(kPost)) accessor.copy(shared_.x[lane], p_.x);
      if (has(kCollapse)) accessor.copy(shared_.output_grad[lane], p_.grads.layer_input);
      if (has(kMean)) accessor.copy(shared_.mean_grad[lane], p_.grads.stream_mean);
      __syncwarp();  // a token's four lanes share its terms
      copy_terms(shared_.tokens[lane / 4], terms_of(token), t);
      ptx::cp_async_commit();
    } else {
      accessor.prefetch_stream(p_.residual, t);
      accessor.prefetch_stream(p_.grads.new_residual, t);
      accessor.prefetch(t == 0 ? p_.x : t == 1 ? p_.grads.layer_input : p_.grads.stream_mean);
    }
  }

  // Returns the token that was last requested.
  SLOTMAP_DEVICE Inputs take(int64_t token) const {
    Inputs inputs{};
    if constexpr (kIsStaged) {
      const int lane = threadIdx.x % kWarpSize;
      ptx::cp_async_wait<0>();
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kStreams; ++i) {
        inputs.residual[i] = shared_.residual[i][lane];
        inputs.given[i] = shared_.given[i][lane];
      }
      if (has(kPost)) inputs.x = shared_.x[lane];
      if (has(kCollapse)) inputs.output_grad = shared_.output_grad[lane];
      if (has(kMean)) inputs.mean_grad = shared_.mean_grad[lane];
      const StagedToken& own = shared_.tokens[lane / 4];
      read_terms(inputs, {own.post, own.comb[0], own.pre, own.product_grads, &own.factors});
    } else {
      const TileAccessor accessor(p_, token, column_);
      inputs.residual = accessor.read_streams(p_.residual);
      inputs.given = accessor.read_streams(p_.grads.new_residual);
      if (has(kPost)) inputs.x = accessor.read(p_.x);
      if (has(kCollapse)) inputs.output_grad = accessor.read(p_.grads.layer_input);
      if (has(kMean)) inputs.mean_grad = accessor.read(p_.grads.stream_mean);
      read_terms(inputs, terms_of(token));
    }
    return inputs;
  }

  // For the blocks of mixes that take() leaves out.
  SLOTMAP_DEVICE SplitPair product_grads(int64_t token, int block) const {
    return read_product_grads(terms_of(token).product_grads, block);
  }

 private:
  struct Terms {
    const float *post, *comb, *pre, *product_grads;
    const TokenFactors* factors;
  };

  SLOTMAP_DEVICE bool has(int work) const { return work_ & work; }
  SLOTMAP_DEVICE int n() const { return TileAccessor::streams(p_); }
  SLOTMAP_DEVICE bool has_pre_mix() const {
    return has(kCollapse) && p_.collapse != Collapse::kFirst;
  }

  SLOTMAP_DEVICE Terms terms_of(int64_t token) const {
    token = min(token, p_.num_tokens - 1);
    return {p_.post_mix + token * n(), p_.comb_mix + token * n() * n(), p_.pre_mix + token * n(),
            p_.product_grads + token * p_.num_blocks() * kBlockMixes, p_.factors + token};
  }

  // Four lanes share the work.
  SLOTMAP_DEVICE void copy_terms(StagedToken& to, const Terms& from, int t) const {
    if (has(kPost) && p_.comb_mix) ptx::cp_async(to.comb[t], from.comb + 4 * t);
    if (has(kPost) && t == 0) ptx::cp_async(to.post, from.post);
    if (has_pre_mix() && t == 0) ptx::cp_async(to.pre, from.pre);
    if (p_.factors && t == 0) ptx::cp_async(&to.factors, from.factors);
    if (has(kFlat | kFn) && t < p_.num_blocks()) {
#pragma unroll
      for (int at = 0; at < kBlockMixes; at += 4) {
        ptx::cp_async(to.product_grads + t * kBlockMixes + at,
                      from.product_grads + t * kBlockMixes + at);
      }
    }
  }

  SLOTMAP_DEVICE SplitPair read_product_grads(const float* of_token, int block) const {
    const float* const mine = of_token + block * kBlockMixes + threadIdx.x % 4 * 2;
    return SplitPair(widen(load_up_to<2, true>(mine, p_.num_blocks() - block)));
  }

  SLOTMAP_DEVICE void read_terms(Inputs& inputs, const Terms& from) const {
    if (has(kPost)) inputs.mixes.read_post(from.post, from.comb, p_.comb_mix, n());
    if (has_pre_mix()) inputs.mixes.read_pre(from.pre, n());
    if (has(kCollapse) && p_.has_norm) {
      inputs.factors.inverse = from.factors->inverse, inputs.factors.pull = from.factors->pull;
    }
    if (has(kFlat)) inputs.factors.flat = from.factors->flat;
    if (!has(kFlat | kFn)) return;
#pragma unroll
    for (int block = 0; block < Inputs::kBlocks; ++block) {
      inputs.product_grads[block] = read_product_grads(from.product_grads, block);
    }
  }

  const KernelParams& p_;
  Shared& shared_;
  const int work_, column_;
};

}  // namespace slotmap::mhc::backward
