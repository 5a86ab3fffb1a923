// The projection's two backward products on the tensor cores, for one warp and a tile of 8 tokens:
//   d_flat += product_grads @ fn        d_fn += product_grads.T @ flat
//
// Lane 4 * q + t has kPairs pairs of neighbouring columns of token q, in every stream. Pair w of
// the four lanes makes the 8 columns of one mma, so each lane gets back the very columns that it
// holds. As in the forward pass, an fp32 number goes in as two bf16 halves.
#pragma once

#include "mhc/backward/params.cuh"

namespace slotmap::mhc::backward {

// Two fp32 numbers, as two words of bf16.
struct SplitPair {
  uint32_t high = 0, low = 0;

  SplitPair() = default;
  SLOTMAP_DEVICE explicit SplitPair(Floats<2> values)
      : high(peel_bf16(values).words[0]), low(peel_bf16(values).words[0]) {}
};

// An mma's A fragment that has one SplitPair in both halves of its K dimension. If it named one
// register twice, ptxas would assemble the fragment anew for every mma.
struct GradOperand {
  uint32_t words[4];

  GradOperand() = default;
  SLOTMAP_DEVICE GradOperand(SplitPair pair)
      : words{pair.high, pair.low, ptx::opaque(pair.high), ptx::opaque(pair.low)} {}
};

// Addresses `fn` or its gradient, with columns along q and mixes along t.
template <int kStreams, int kPairs>
struct WeightAccessor {
  const KernelParams& p;
  const int warp_column;

  // Calls body(element, stream, pair, e) for those of the lane's two mixes e of a block that
  // exist, in each of its columns.
  template <class Value, class Body>
  SLOTMAP_DEVICE void for_each(Value* tensor, int block, Body body) const {
    const int q = threadIdx.x % kWarpSize / 4,
              n = kStreams == kTunedStreams ? kStreams : p.num_streams;
    // A lane's columns are all in the row or all outside: they are one, or part of a whole vector.
    const int column = warp_column + q / 2 * 2 * kPairs + q % 2;
#pragma unroll
    for (int e = 0; e < 2; ++e) {
      const int mix = block * kBlockMixes + threadIdx.x % 4 * 2 + e;
      if (mix >= p.num_mixes || column >= p.hidden) continue;
      Value* at = tensor + (mix * n * p.hidden + column);
#pragma unroll
      for (int stream = 0; stream < kStreams && stream < n; ++stream, at += p.hidden) {
#pragma unroll
        for (int pair = 0; pair < kPairs; ++pair) body(at[2 * pair], stream, pair, e);
      }
    }
  }

  SLOTMAP_DEVICE void prefetch(int block) const {
    with_type(p.fn.dtype, [&]<class W>(W) {
      for_each(static_cast<const W*>(p.fn.data), block, [](const W& weight, int, int pair, int) {
        if (pair == 0) ptx::prefetch_l2(&weight);
      });
    });
  }
};

// One block of 8 rows of `fn`, in shared memory. A lane reads only what it wrote.
template <int kStreams, int kPairs>
class WeightBlock {
 public:
  SLOTMAP_DEVICE void load(const WeightAccessor<kStreams, kPairs>& accessor, int block) {
    Floats<2> values[kStreams * kPairs];
    with_type(accessor.p.fn.dtype, [&]<class W>(W) {
      W raw[kStreams * kPairs][2] = {};  // so that no load waits for another's conversion
      accessor.for_each(
          static_cast<const W*>(accessor.p.fn.data), block,
          [&](W weight, int stream, int pair, int e) { raw[stream * kPairs + pair][e] = weight; });
#pragma unroll
      for (int i = 0; i < kStreams * kPairs; ++i) values[i] = {raw[i][0], raw[i][1]};
    });
#pragma unroll
    for (int i = 0; i < kStreams * kPairs; ++i) {
      const SplitPair halves(values[i]);
      uint32_t* const to = operands_[i % kPairs][i / kPairs / 2][threadIdx.x % kWarpSize].words;
      store(to + i / kPairs % 2 * 2, Packed<uint32_t, 2>{halves.high, halves.low});
    }
  }

  // For streams 2 * couple and the next. The mma's rows are the tokens' high halves and then their
  // low ones; its K dimension is the weights' two halves. So this lane's two columns of a stream
  // are sums[0] + sums[2] and sums[1] + sums[3].
  SLOTMAP_DEVICE void multiply(float (&sums)[2][4], const GradOperand& grads, int couple,
                               int pair) const {
    const Packed<uint32_t, 4> both = operands_[pair][couple][threadIdx.x % kWarpSize];
#pragma unroll
    for (int i = 0; i < 2; ++i)
      ptx::mma_bf16(sums[i], grads.words, {both.words[2 * i], both.words[2 * i + 1]});
  }

 private:
  Packed<uint32_t, 4> operands_[kPairs][kStreams / 2][kWarpSize];
};

// The gradient of 24 rows of `fn`, summed over tiles in the registers.
template <int kStreams, int kPairs>
class WeightGradient {
 public:
  // product_grads(block) is this lane's SplitPair.
  template <class Read>
  SLOTMAP_DEVICE void begin_tile(Read product_grads) {
#pragma unroll
    for (int block = 0; block < kTileBlocks; ++block) {
      const SplitPair grads = product_grads(block);
      grads_[block] = {ptx::transpose(grads.high), ptx::transpose(grads.low)};
    }
  }

  // The mma's rows are the columns of two streams; its K dimension is the tokens, once for each
  // half.
  template <class T>
  SLOTMAP_DEVICE void add(int pair, const std::array<Packed<T, 2>, kStreams>& streams, int n) {
#pragma unroll
    for (int i = 0; i < kStreams; i += 2) {
      if (i >= n) break;
      const auto multiply = [&](uint32_t even, uint32_t odd) {
        const uint32_t top = ptx::transpose(even), bottom = ptx::transpose(odd);
#pragma unroll
        for (int block = 0; block < kTileBlocks; ++block) {
          ptx::mma_bf16(sums_[i / 2][pair][block], {top, bottom, top, bottom}, grads_[block]);
        }
      };
      if constexpr (std::is_same_v<T, bf16>) {
        multiply(streams[i].words[0], streams[i + 1].words[0]);
      } else {
        const SplitPair even(widen(streams[i])), odd(widen(streams[i + 1]));
        multiply(even.high, odd.high);
        multiply(even.low, odd.low);
      }
    }
  }

  SLOTMAP_DEVICE void store(float* to, const WeightAccessor<kStreams, kPairs>& accessor,
                            int first_block) const {
#pragma unroll
    for (int block = 0; block < kTileBlocks; ++block) {
      accessor.for_each(to, first_block + block, [&](float& sum, int stream, int pair, int e) {
        sum = sums_[stream / 2][pair][block][stream % 2 * 2 + e];
      });
    }
  }

 private:
  uint2 grads_[kTileBlocks];
  float sums_[kStreams / 2][kPairs][kTileBlocks][4] = {};
};

}  // namespace slotmap::mhc::backward
