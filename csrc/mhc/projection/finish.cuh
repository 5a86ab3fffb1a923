// From a pass's partial statistics to its mixes. A warp takes a token.
#pragma once

#include "mhc/coefficients.cuh"
#include "mhc/launch.h"

namespace slotmap::mhc::projection {

struct FinishParams : Params {
  Partials partials;
  bool releases;  // the next kernel, early
};

// Adds kMaxSpans pieces of one statistic. kSharers lanes, evenly spaced over the warp, share them.
template <int kMostStreams, int kSharers>
class PieceReader {
  static constexpr int kLoads = kMaxSpans / kSharers, kSpacing = kWarpSize / kSharers;

 public:
  SLOTMAP_DEVICE PieceReader(const Partials& partials, int token, int stat, int first_piece = 0) {
    const int own = first_piece + threadIdx.x % kWarpSize / kSpacing * kLoads;
    first_ = partials.at(token, own, stat);
    count_ = partials.num_pieces - own;
  }

  SLOTMAP_DEVICE Floats<kLoads> read() const {
    Floats<kLoads> pieces;
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      pieces[i] = i < count_ ? first_[i * Partials::stride_for(kMostStreams)] : 0.f;
    }
    return pieces;
  }

  static SLOTMAP_DEVICE float sum(const Floats<kLoads>& pieces) {
    return lane_sum<kWarpSize, kSpacing>(pairwise_sum<kLoads>([&](int i) { return pieces[i]; }));
  }

 private:
  const float* first_;
  int count_;
};

// A lane adds one statistic, or three if there may be eight streams. The kernel ahead is the pass's
// first. It has had its wait, so the weights can be read at once.
template <int kLanes>
SLOTMAP_DEVICE void finish(const FinishParams& p, int num_streams, int cta) {
  constexpr int kRounds = ceil_div(Partials::stride_for(kLanes), kWarpSize);
  const int lane = threadIdx.x % kWarpSize;
  const int token = __shfl_sync(kFullMask, (cta * blockDim.x + threadIdx.x) / kWarpSize, 0);
  ptx::see_past_predecessor();
  const Coefficients<kLanes> coefficients(p, num_streams);
  ptx::wait_for_predecessor();
  if (p.releases) ptx::start_successor();
  if (token >= p.partials.num_tokens) return;

  Floats<kRounds> totals{};
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    const int stat = round * kWarpSize + lane;
#pragma unroll 1
    for (int first = 0; first < p.partials.num_pieces; first += kMaxSpans) {
      const PieceReader<kLanes, 1> reader(p.partials, token, min(stat, p.num_stats() - 1), first);
      totals[round] += reader.sum(reader.read());
    }
    if (p.stats && stat < p.num_stats()) p.stats[token * p.num_stats() + stat] = totals[round];
  }
  const auto logits = coefficients.logits([&](int stat) {
    float value = __shfl_sync(kFullMask, totals[0], stat);
#pragma unroll
    for (int round = 1; round < kRounds; ++round) {
      const float other = __shfl_sync(kFullMask, totals[round], stat);
      if (stat >= round * kWarpSize) value = other;
    }
    return value;
  });
  coefficients.finish(logits, token, lane < kLanes);
}

constexpr int kFinishWarps = 8;

template <int kLanes>
__global__ __launch_bounds__(kFinishWarps* kWarpSize,
                             1) void finish_kernel(const __grid_constant__ FinishParams p) {
  finish<kLanes>(p, p.num_streams, blockIdx.x);
}

}  // namespace slotmap::mhc::projection
