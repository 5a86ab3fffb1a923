// The projection, flat @ fn.T and sum(flat²), on the tensor cores with fp32-like accuracy.
#pragma once

#include "mhc/common/arithmetic.cuh"

namespace slotmap::mhc {

constexpr int kTileTokens = 8;  // the columns of an mma
constexpr int kBlockMixes = 8;  // a block is the rows of `fn` that one mma takes
constexpr int kTileBlocks = 3;  // what four streams need
constexpr int kTileMixes = kTileBlocks * kBlockMixes;
constexpr int kLaneColumns = 8;  // so that four lanes ask for a whole line of fp32 weights at once
constexpr int kTileStats = kFirstMixStat + kTileMixes;

// Returns the values rounded to bf16, and leaves the rounding errors in their place.
template <size_t kSize>
SLOTMAP_DEVICE Packed<bf16, kSize> peel_bf16(std::array<float, kSize>& values) {
  const Packed<bf16, kSize> nearest = narrow<bf16>(values);
  add_scaled(values, -1.f, widen(nearest));
  return nearest;
}

// A lane's accumulators for a tile of tokens: the mma's C fragments, and the sums of squares.
template <int kBlocks>
struct Accumulators {
  float products[kBlocks][4];
  float squares[2];

  // Between them, the warp's lanes call write(stat, token, value) once for each pair.
  template <class Write>
  SLOTMAP_DEVICE void for_each_stat(Write write) const {
    for_each_product(write);
    for_each_square_sum(write);
  }

  template <class Write>
  SLOTMAP_DEVICE void for_each_product(Write write) const {
    const int q = threadIdx.x % kWarpSize / 4, t = threadIdx.x % 4;
#pragma unroll
    for (int i = 0; i < 2 * kBlocks; ++i) {
      const float (&halves)[4] = products[i / 2];
      write(kFirstMixStat + i / 2 * kBlockMixes + q, 2 * t + i % 2,
            halves[i % 2] + halves[i % 2 + 2]);
    }
  }

  template <class Write>
  SLOTMAP_DEVICE void for_each_square_sum(Write write) const {
    const float total = lane_sum<4>(squares[0] + squares[1]);
    if (threadIdx.x % 4 == 0) write(kSquaresStat, threadIdx.x % kWarpSize / 4, total);
  }
};

// One warp's product of kBlocks * 8 rows of `fn`, kSteps * 32 columns wide, with tiles of 8 tokens.
//
// The weights stay in registers, each as two bf16 halves that keep 16 of its bits: an mma's rows
// 0 to 7 hold the high halves of 8 mixes, and rows 8 to 15 their low halves. In a K step, lane
// 4 * q + t brings 8 columns of token q, and the same 8 columns of mixes q, 8 + q and 16 + q.
// Which columns those are is up to the caller, so neither side needs a transpose.
template <int kSteps, int kBlocks = kTileBlocks>
class WarpMma {
 public:
  using Sums = Accumulators<kBlocks>;

  // read(step, block) returns this lane's Packed weights.
  template <class Read>
  SLOTMAP_DEVICE void load_weights(Read read) {
    decltype(read(0, 0)) packed[kSteps][kBlocks];
#pragma unroll
    for (int i = 0; i < kSteps * kBlocks; ++i) {
      packed[i / kBlocks][i % kBlocks] = read(i / kBlocks, i % kBlocks);
    }
#pragma unroll
    for (int i = 0; i < kSteps * kBlocks; ++i) {
      Floats<kLaneColumns> rest = widen(packed[i / kBlocks][i % kBlocks]);
      const Halves high = peel_bf16(rest), low = peel_bf16(rest);
#pragma unroll
      for (int w = 0; w < Halves::kWords; ++w) {
        uint32_t* pair = &weights_[i / kBlocks][i % kBlocks][w / 2][w % 2 * 2];
        pair[0] = high.words[w], pair[1] = low.words[w];
      }
    }
  }

  template <class T>
  SLOTMAP_DEVICE void accumulate(Sums& sums, int step,
                                 const Packed<T, kLaneColumns> activations) const {
    Floats<kLaneColumns> values = widen(activations);
#pragma unroll
    for (int e = 0; e < kLaneColumns; ++e) {
      sums.squares[e % 2] = fmaf(values[e], values[e], sums.squares[e % 2]);
    }
    if constexpr (std::is_same_v<T, bf16>) {
      multiply(sums, step, activations);
    } else {
      multiply(sums, step, peel_bf16(values));  // two halves, like the weights
      multiply(sums, step, peel_bf16(values));
    }
  }

 private:
  using Halves = Packed<bf16, kLaneColumns>;
  static constexpr int kMmas = 2;  // in a K step, for each block of mixes

  SLOTMAP_DEVICE void multiply(Sums& sums, int step, const Halves b) const {
#pragma unroll
    for (int i = 0; i < kMmas * kBlocks; ++i) {
      const int mma = i / kBlocks, block = i % kBlocks;
      ptx::mma_bf16(sums.products[block], weights_[step][block][mma],
                    {b.words[2 * mma], b.words[2 * mma + 1]});
    }
  }

  alignas(16) uint32_t weights_[kSteps][kBlocks][kMmas][4];
};

}  // namespace slotmap::mhc
