// The second pass over memory: back through the collapse, the projection and post at once.
// Grid: (parts of a row, token splits, groups of 24 rows of `fn`'s gradient).
//
// A CTA owns a few columns of every stream, a lane some of those for one token, and tiles of 8
// tokens stream past. So the weights' gradients, which are sums over tokens, stay in its registers.
// The gradient of the new residual is never stored:
//   d[i] = d_new_residual[i] + d_stream_mean / n + pre_mix[i] * d_collapse + d_flat[i]
//   d_x = sum_j post_mix[j] * d[j]           d_post_mix[j] = sum(x * d[j])
//   d_residual[i] = sum_j comb[i, j] * d[j]  d_comb_mix[i, j] = sum(residual[i] * d[j])
#pragma once

#include "mhc/backward/loader.cuh"

namespace slotmap::mhc::backward {

constexpr int kColumnWarps = 4;
constexpr int kColumnThreads = kColumnWarps * kWarpSize;

// The usual calls have their Work mask as a template argument. A tile is then straight-line code,
// whose mmas overlap. kAnyWork reads the mask at run time.
constexpr int kAnyWork = 0;

template <class T, int kStreams, int kWork>
class ColumnCta {
  static constexpr bool kIsTuned = kStreams == kTunedStreams;
  static constexpr int kWidth = kIsTuned ? 16 / sizeof(T) : 2;  // a lane's columns
  static constexpr int kPairs = kWidth / 2;
  static constexpr int kEntries = kStreams * (1 + kStreams);  // of post_mix, and then comb_mix
  static constexpr int kFoldedLanes = kIsTuned ? 1 : 4;       // by shuffles, to save shared memory
  static constexpr int kMixTerms = kColumnWarps * 4 / kFoldedLanes;
  using Loader = backward::Loader<T, kWidth, kStreams>;
  using Inputs = typename Loader::Inputs;

 public:
  static constexpr int kColumns = kColumnWarps * 4 * kWidth;
  static constexpr int kBlocks = Inputs::kBlocks;
  static constexpr int kCtasPerSm = kWork == kAnyWork || kWork & (kFlat | kFn) ? 2 : 3;

  struct Shared {
    typename Loader::Shared staged[kColumnWarps];
    alignas(16) float mix_grads[kTileTokens][kMixTerms][kEntries];
    alignas(8) float gain[kColumns];
    float2 gain_grads[kPairs][kColumnThreads];  // each thread's own: the registers are full
    WeightBlock<kStreams, kPairs> weights[kBlocks][kColumnWarps];  // a launch has those it needs
  };

  static size_t shared_bytes(const KernelParams& p) {
    const int blocks = !(p.work & kFlat) ? 0 : kIsTuned ? kBlocks : p.num_blocks();
    return sizeof(Shared) - (kBlocks - blocks) * sizeof(Shared::weights[0]);
  }

  SLOTMAP_DEVICE explicit ColumnCta(const KernelParams& params)
      : p_(params), shared_(*ptx::dynamic_shared<Shared>()), n_(TileAccessor::streams(params)) {}

  SLOTMAP_DEVICE void run() {
    const int first_column = blockIdx.x * kColumns;
    const WeightAccessor<kStreams, kPairs> in_fn{p_, first_column + warp() * 4 * kWidth};
    int64_t token = int64_t{blockIdx.y} * kTileTokens + row();
    if (has(kFlat)) {
      ptx::prefetch_and_pdl_wait([&] {
#pragma unroll 1
        for (int block = 0; block < blocks(); ++block) in_fn.prefetch(block);
      });
#pragma unroll 1
      for (int block = 0; block < blocks(); ++block) {
        shared_.weights[block][warp()].load(in_fn, block);
      }
    }
    ptx::pdl_wait_and_launch_dependents();
    const Loader loader(p_, shared_.staged[warp()], work(), column());
    loader.request(token);
    if (const int column = first_column + threadIdx.x; threadIdx.x < kColumns) {
      const bool has_gain = p_.has_norm && column < p_.hidden;
      shared_.gain[threadIdx.x] = has_gain ? load_weight(p_.norm_weight, column) : 1.f;
    }
#pragma unroll
    for (auto& sums : shared_.gain_grads) sums[threadIdx.x] = {};
    __syncthreads();

#pragma unroll 1
    for (; token - row() < p_.num_tokens; token += stride()) run_tile(loader, token);
    ptx::cp_async_wait<0>();  // of the tile past the last

    if (has(kFn)) {
      float* const partial = p_.partials.fn + int64_t{blockIdx.y} * p_.num_mixes * n_ * p_.hidden;
      fn_grad_.store(partial, in_fn, group() * kTileBlocks);
    }
    if (has(kCollapse) && p_.partials.norm_weight) store_gain_grad();
  }

 private:
  using TileAccessor = backward::TileAccessor<T, kWidth, kStreams>;
  using Vector = typename TileAccessor::Vector;
  using Pair = Packed<T, 2>;
  using Grads = std::array<Floats<2>, kStreams>;

  static SLOTMAP_DEVICE int warp() { return threadIdx.x / kWarpSize; }
  static SLOTMAP_DEVICE int row() { return threadIdx.x % kWarpSize / 4; }  // of a tile
  static SLOTMAP_DEVICE int stride() { return gridDim.y * kTileTokens; }
  static SLOTMAP_DEVICE int group() { return kIsTuned ? 0 : blockIdx.z; }
  static SLOTMAP_DEVICE int column_in_cta() { return (warp() * 4 + threadIdx.x % 4) * kWidth; }
  static SLOTMAP_DEVICE int column() { return blockIdx.x * kColumns + column_in_cta(); }
  SLOTMAP_DEVICE int blocks() const { return kIsTuned ? kBlocks : p_.num_blocks(); }

  SLOTMAP_DEVICE int work() const {
    if (kWork != kAnyWork) return kWork;
    return p_.work & (group() == 0 ? ~0 : kPost | kFn);  // later groups only sum `fn`'s
  }
  SLOTMAP_DEVICE bool has(Work flag) const { return work() & flag; }

  static SLOTMAP_DEVICE Pair pair_of(const Vector& vector, int pair) {
    Pair words;
    memcpy(&words, vector.words + pair * Pair::kWords, sizeof words);
    return words;
  }
  static SLOTMAP_DEVICE void set_pair(Vector& vector, int pair, const Floats<2>& values) {
    const Pair words = narrow<T>(values);
    memcpy(vector.words + pair * Pair::kWords, &words, sizeof words);
  }

  // Works on two columns at a time, whose results reuse the registers of their inputs.
  SLOTMAP_DEVICE void run_tile(const Loader& loader, int64_t token) {
    const Inputs inputs = loader.take(token);
    loader.request(token + stride());
    auto streams = inputs.residual;
    auto x = inputs.x;
    if (has(kFn)) {
      fn_grad_.begin_tile([&](int block) {
        return kIsTuned ? inputs.product_grads[block]
                        : loader.product_grads(token, group() * kTileBlocks + block);
      });
    }

    GradOperand operands[kBlocks];
#pragma unroll
    for (int block = 0; block < kBlocks && has(kFlat); ++block)
      operands[block] = inputs.product_grads[block];

    Floats<kEntries> mix_grads{};
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) {
      std::array<Pair, kStreams> before;
#pragma unroll
      for (int i = 0; i < kStreams; ++i) before[i] = pair_of(streams[i], pair);
      const Pair x_pair = pair_of(x, pair);
      const auto packed = has(kPost) ? posted(before, x_pair, inputs.mixes.post, n_) : before;
      if (has(kFn)) fn_grad_.add(pair, packed, n_);
      const Columns after(packed, n_);

      const auto collapse_grad =
          through_norm(inputs, pair, after, widen(pair_of(inputs.output_grad, pair)));
      if (!has(kSources)) continue;
      Grads grads;
#pragma unroll
      for (int i = 0; i < kStreams; ++i) {
        grads[i] = widen(pair_of(inputs.given[i], pair));
        if (has(kMean)) add_scaled(grads[i], 1.f / n_, widen(pair_of(inputs.mean_grad, pair)));
        if (has(kCollapse)) add_scaled(grads[i], inputs.mixes.pre[i], collapse_grad);
      }
      if (has(kFlat)) add_flat_grads(grads, inputs, operands, pair, after);
      if (has(kPost)) {
        set_pair(x, pair, through_mix(inputs.mixes.post.post, widen(x_pair), grads, &mix_grads[0]));
      }
#pragma unroll
      for (int i = 0; i < kStreams; ++i) {
        if (i >= n_) break;
        set_pair(streams[i], pair,
                 has(kPost) ? through_mix(inputs.mixes.post.comb[i], widen(before[i]), grads,
                                          &mix_grads[(1 + i) * kStreams])
                            : grads[i]);
      }
    }
    if (!has(kSources)) return;
    const TileAccessor accessor(p_, token, column());
    accessor.write_streams(p_.grads.residual, streams);
    if (!has(kPost)) return;
    accessor.write(p_.grads.x, x);
    if (p_.partials.post_mix || p_.partials.comb_mix) store_mix_grads(mix_grads, token - row());
  }

  // Returns the gradient of the collapse, and adds to the gain's.
  SLOTMAP_DEVICE Floats<2> through_norm(const Inputs& inputs, int pair,
                                        const Columns<T, 2, kStreams>& after, Floats<2> grad) {
    // A kernel with a fixed mask does not branch on the norm or on kFirst: neutral factors stand
    // in. That differs only for values that are not finite, which its projection spreads over the
    // whole token anyway.
    if (!has(kCollapse) || (kWork == kAnyWork && !p_.has_norm)) return grad;
    const Floats<2> collapse =
        inputs.mixes.collapse(after, kWork == kAnyWork && p_.collapse == Collapse::kFirst);
    const Floats<2> gain = widen(load<2>(shared_.gain + column_in_cta() + 2 * pair));
    grad = scaled(inputs.factors.inverse, grad);
    float2& sums = shared_.gain_grads[pair][threadIdx.x];
    sums = {fmaf(grad[0], collapse[0], sums.x), fmaf(grad[1], collapse[1], sums.y)};
#pragma unroll
    for (int e = 0; e < 2; ++e)
      grad[e] = fmaf(grad[e], gain[e], -inputs.factors.pull * collapse[e]);
    return grad;
  }

  SLOTMAP_DEVICE void add_flat_grads(Grads& grads, const Inputs& inputs,
                                     const GradOperand (&operands)[kBlocks], int pair,
                                     const Columns<T, 2, kStreams>& after) const {
#pragma unroll
    for (int couple = 0; couple < kStreams / 2; ++couple) {
      if (2 * couple >= n_) break;
      float sums[2][4] = {};
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        if (block >= blocks()) break;
        shared_.weights[block][warp()].multiply(sums, operands[block], couple, pair);
      }
#pragma unroll
      for (int k = 0; k < 2; ++k) {
        const int i = 2 * couple + k;
        add_scaled(grads[i], inputs.factors.flat, after.streams[i]);
#pragma unroll
        for (int e = 0; e < 2; ++e) grads[i][e] += sums[k][e] + sums[k][e + 2];
      }
    }
  }

  // Back through new_residual[j] += mix[j] * source: returns the source's gradient, and adds to
  // the mix's.
  SLOTMAP_DEVICE Floats<2> through_mix(const Floats<kStreams>& mix, const Floats<2>& source,
                                       const Grads& grads, float* mix_grads) const {
    Floats<2> source_grad{};
#pragma unroll
    for (int j = 0; j < kStreams; ++j) {
      if (j >= n_) break;
      add_scaled(source_grad, mix[j], grads[j]);
      add_dot(mix_grads[j], source, grads[j]);
    }
    return source_grad;
  }

  // Adds over the CTA's columns. Sixteen lanes take a token, and each two entries at a time.
  SLOTMAP_DEVICE void store_mix_grads(Floats<kEntries> mine, int64_t first_token) const {
#pragma unroll
    for (float& entry : mine) entry = lane_sum<kFoldedLanes>(entry);
    __syncthreads();
    if (threadIdx.x % kFoldedLanes == 0) {
      const int term = (warp() * 4 + threadIdx.x % 4) / kFoldedLanes;
      store(shared_.mix_grads[row()][term], narrow<float>(mine));
    }
    __syncthreads();

    const auto& terms = shared_.mix_grads[threadIdx.x / 16];
    const int64_t token = first_token + threadIdx.x / 16, line = blockIdx.x * p_.num_tokens + token;
#pragma unroll
    for (int first = 0; first < kEntries; first += 2 * 16) {
      const int entry = first + threadIdx.x % 16 * 2;
      const int i = entry / kStreams - 1, j = entry % kStreams;
      float* const partials = i < 0 ? p_.partials.post_mix : p_.partials.comb_mix;
      if (!partials | (token >= p_.num_tokens) | (max(i, j) >= n_)) continue;
      const float2 sums = pairwise_sum<kMixTerms>(
          [&](int term) { return *reinterpret_cast<const float2*>(&terms[term][entry]); });
      float* const to = partials + (i < 0 ? line : line * n_ + i) * n_ + j;
      to[0] = sums.x;
      if (kIsTuned || j + 1 < n_) to[1] = sums.y;
    }
  }

  SLOTMAP_DEVICE void store_gain_grad() const {
#pragma unroll
    for (int e = 0; e < kWidth; ++e) {
      const float2 pair = shared_.gain_grads[e / 2][threadIdx.x];
      const float sum = lane_sum<kWarpSize, 4>(e % 2 ? pair.y : pair.x);
      if (row() == 0 && column() + e < p_.hidden) {
        p_.partials.norm_weight[blockIdx.y * p_.hidden + column() + e] = sum;
      }
    }
  }

  const KernelParams& p_;
  Shared& shared_;
  const int n_;
  WeightGradient<kStreams, kPairs> fn_grad_;
};

template <class Cta>
__global__ __launch_bounds__(kColumnThreads, Cta::kCtasPerSm) void columns_kernel(
    const __grid_constant__ KernelParams p) {
  Cta(p).run();
}

}  // namespace slotmap::mhc::backward
