// Split-K GEMM, [T, 4H] @ fn.T -> partial sums [T, K splits, 25], with post fused into its producer
// warps. It serves fusable calls, and reduces in the same order as sm90_fused.
//
// Grid: (K splits, token splits). A CTA owns one K split's columns in all four streams, and keeps
// their weights in registers. Its tiles of 8 tokens pass through a cp.async pipeline in shared
// memory.
//
// The producer warps work one tile ahead of the MMA warps, which consume, and all meet at one
// barrier a tile. So a tile takes as long as the slowest warp's instructions. That is why there are
// many warps, each with its addresses in registers and no branch on the shape.
#pragma once

#include "mhc/splitk/params.cuh"

namespace slotmap::mhc::splitk {

// A stage of the pipeline: one tile's columns of this K split.
template <class T, int kSteps>
struct alignas(16) Stage {
  static constexpr int kColumns = kSteps * kStepColumns;
  // Padded, so that two tokens' loads for an mma cover all banks.
  static constexpr int kPitch = kColumns + (sizeof(T) == 4 ? 4 : kSteps % 2 ? 0 : kStepColumns);
  using Rows = T[kTileTokens][kPitch];

  Rows streams[kTunedStreams], x;
  // Each producer warp's own copy, for the tokens that it has a part of: post_mix, then comb_mix.
  float mixes[kSteps][4][1 + kTunedStreams][kTunedStreams];
};

// A tile's statistics, by block of mixes and by stream.
using WarpStats = float[kTileTokens][kFirstMixStat + kBlockMixes];
using TileStats = WarpStats[kTileBlocks][kTunedStreams];

constexpr int kShortPipeline = 2;  // the stages of a CTA that has one tile, or little shared memory

template <class T, int kSteps>
struct GemmCta {
  using StageBuffer = Stage<T, kSteps>;
  static constexpr int kMaxStages =
      std::clamp<int>(tuning::kGemmPipelineBytes / sizeof(StageBuffer), +tuning::kMinGemmStages,
                      +tuning::kMaxGemmStages);

  struct Shared {
    TileStats stats[2];
    StageBuffer ring[kMaxStages];  // a launch has the stages that it needs
  };

  const GemmParams& p;
  Shared& shared;

  static SLOTMAP_DEVICE int first_token() { return blockIdx.y * kTileTokens; }
  static SLOTMAP_DEVICE int stride() { return gridDim.y * kTileTokens; }
  static SLOTMAP_DEVICE int first_column() { return blockIdx.x * StageBuffer::kColumns; }
  static SLOTMAP_DEVICE void sync_tile() { ptx::named_barrier_sync(blockDim.x); }

  // A stage is named by its offset in bytes from the first.
  SLOTMAP_DEVICE int next_stage(int stage) const {
    stage += sizeof(StageBuffer);
    return stage == p.num_stages * sizeof(StageBuffer) ? 0 : stage;
  }
  template <class U>
  static SLOTMAP_DEVICE U* in_stage(int stage, U* in_first_stage) {
    return reinterpret_cast<U*>(reinterpret_cast<char*>(in_first_stage) + stage);
  }
};

// The producer warps, one for each K step. Together they load a tile and run post on it in place. A
// lane owns 8 columns of one token: one 16-byte vector of each stream or, for fp32, two.
template <class T, int kSteps>
class Producer : GemmCta<T, kSteps> {
  using Cta = GemmCta<T, kSteps>;
  using Cta::p, Cta::in_stage;
  using StageBuffer = typename Cta::StageBuffer;

 public:
  SLOTMAP_DEVICE explicit Producer(const Cta& cta) : Cta(cta) {
    const int warp = threadIdx.x / kWarpSize, first_row = warp * kWarpSize / kRowLanes;
    const int at = threadIdx.x % kRowLanes * kWidth;
    StageBuffer& staged = cta.shared.ring[0];
    row_ = threadIdx.x / kRowLanes;
    column_ = Cta::first_column() + at;
    staged_ = ptx::keep_in_register(staged.streams[0][row_] + at);
    mixes_ = ptx::keep_in_register(staged.mixes[warp][row_ - first_row][0]);

    // The first five of each eight lanes copy a token's mixes.
    const int row = threadIdx.x % kWarpSize / 8, vector = threadIdx.x % 8;
    const bool copies = vector == 0 || (p.comb_mix && vector <= kTunedStreams);
    mix_copy_ = {.to = ptx::keep_in_register(staged.mixes[warp][row][copies ? vector : 0]),
                 .from = vector == 0 ? p.post_mix : p.comb_mix + (vector - 1) * kTunedStreams,
                 .pitch = vector == 0 ? kTunedStreams : kTunedStreams * kTunedStreams,
                 .row = copies ? first_row + row : -1};
  }

  // X is the type of x.
  template <bool kPosts, class X = T>
  SLOTMAP_DEVICE void run() const {
    int requested = Cta::first_token(), free_stage = 0;
    const auto request = [&] {
      if (requested < p.partials.num_tokens) load_tile<kPosts, X>(free_stage, requested);
      ptx::cp_async_commit();
      requested += Cta::stride(), free_stage = this->next_stage(free_stage);
    };
    ptx::pdl_wait_and_launch_dependents();
#pragma unroll 1
    for (int ahead = 1; ahead < p.num_stages; ++ahead) request();
#pragma unroll 1
    for (int tile = Cta::first_token(); tile < p.partials.num_tokens; tile += Cta::stride()) {
      p.num_stages == kShortPipeline ? ptx::cp_async_wait<kShortPipeline - 2>()
                                     : ptx::cp_async_wait<Cta::kMaxStages - 2>();
      if (kPosts) post<X>(this->next_stage(free_stage), tile + row_);
      Cta::sync_tile();
      request();
    }
    Cta::sync_tile();
  }

 private:
  static constexpr int kWidth = 16 / sizeof(T), kRowLanes = StageBuffer::kColumns / kLaneColumns;
  // From one stream to the next, or to x.
  static constexpr int kRows = kTileTokens * StageBuffer::kPitch;

  // Calls body(columns after the lane's first, exists) for each of its vectors.
  template <class Body>
  SLOTMAP_DEVICE void for_each_vector(int token, Body body) const {
#pragma unroll
    for (int at = 0; at < StageBuffer::kColumns; at += kRowLanes * kWidth) {
      body(at, (token < p.partials.num_tokens) & (column_ + at < p.hidden));
    }
  }

  // In row `index` of a [rows, H] tensor. A pass has under 2³² elements.
  template <class U = T>
  SLOTMAP_DEVICE U* first_vector(void* tensor, unsigned index) const {
    return static_cast<U*>(tensor) + (index * p.hidden + column_);
  }

  // Of an x that is narrower than T, a lane's vector is half of 16 bytes. It copies them all, as
  // its neighbour does, and so waits for no other lane. This is where its own columns start in
  // them.
  template <class X>
  SLOTMAP_DEVICE int column_in_copy() const {
    return sizeof(X) < sizeof(T) ? column_ & kWidth : 0;
  }

  // What lies past the batch or the row arrives as zeros.
  template <bool kPosts, class X>
  SLOTMAP_DEVICE void load_tile(int stage, int tile) const {
    T* const to = in_stage(stage, staged_);
    const int token = tile + row_;
    for_each_vector(token, [&](int at, bool exists) {
#pragma unroll
      for (int i = 0; i < kTunedStreams; ++i) {
        const T* const from =
            first_vector(p.residual, p.is_broadcast ? token : token * kTunedStreams + i);
        ptx::cp_async(to + i * kRows + at, from + at, exists);
      }
      if (kPosts) {
        const X* const from = first_vector<X>(p.x, token) - column_in_copy<X>();
        ptx::cp_async(to + kTunedStreams * kRows + at, from + at, exists);
      }
    });
    if (kPosts && mix_copy_.row >= 0) {
      const int token = tile + mix_copy_.row;
      ptx::cp_async(in_stage(stage, mix_copy_.to), mix_copy_.from + token * mix_copy_.pitch,
                    token < p.partials.num_tokens);
    }
  }

  template <class X>
  SLOTMAP_DEVICE void post(int stage, int token) const {
    T* const staged = in_stage(stage, staged_);
    const float* const given = in_stage(stage, mixes_);
    __syncwarp();  // other lanes have copied the mixes
    const auto mixes = read_post_mixes<kTunedStreams>(given, given + kTunedStreams, p.comb_mix, 0);
    const auto policy = ptx::CachePolicy::evict_last_if(p.residual_stays_in_l2);
    const bool stores = p.new_residual != nullptr;  // or another kernel does
    for_each_vector(token, [&](int at, bool exists) {
      std::array<Packed<T, kWidth>, kTunedStreams> streams;
#pragma unroll
      for (int i = 0; i < kTunedStreams; ++i) streams[i] = load<kWidth>(staged + i * kRows + at);
      const X* const x = reinterpret_cast<const X*>(staged + kTunedStreams * kRows + at);
      streams = posted(streams, load<kWidth>(x + column_in_copy<X>()), mixes);
#pragma unroll
      for (int j = 0; j < kTunedStreams; ++j) {
        T* const out = first_vector(p.new_residual, token * kTunedStreams + j) + at;
        store(staged + j * kRows + at, streams[j]);
        if (exists & stores) store(out, streams[j], policy);
      }
    });
  }

  int row_, column_;
  T* staged_;
  float* mixes_;
  struct {
    float* to;
    const float* from;
    int pitch, row;
  } mix_copy_;
};

// The MMA warps, one for each stream and block of 8 mixes. Each holds the weights of its K range.
// After the tile's barrier, a block's four warps add up their sums, with 16 lanes for each token.
template <class T, int kSteps>
class MmaWarp : GemmCta<T, kSteps> {
  using Cta = GemmCta<T, kSteps>;
  using Cta::p, Cta::shared, Cta::in_stage;

 public:
  SLOTMAP_DEVICE MmaWarp(const Cta& cta, int index)
      : Cta(cta), stream_(index % kTunedStreams), block_(index / kTunedStreams) {}

  SLOTMAP_DEVICE void run() {
    load_weights();
    block_ == 0 ? multiply</*kWithSquares=*/true>() : multiply<false>();
  }

 private:
  static SLOTMAP_DEVICE int q() { return threadIdx.x % kWarpSize / 4; }
  static SLOTMAP_DEVICE int lane_column() { return threadIdx.x % 4 * kLaneColumns; }

  SLOTMAP_DEVICE void load_weights() {
    // The sums of rows past the last are ignored.
    const int mix = min(block_ * kBlockMixes + q(), p.num_mixes - 1);
    const int first = (mix * kTunedStreams + stream_) * p.hidden + Cta::first_column();
    if (!p.config.static_weights) ptx::pdl_wait();
    with_type(p.fn.dtype, [&]<class W>(W) {
      const W* const weights = static_cast<const W*>(p.fn.data) + first + lane_column();
      Packed<W, kLaneColumns> packed[kSteps];
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const int at = step * kStepColumns;
        packed[step] =
            load_up_to<kLaneColumns, true>(weights + at, p.hidden - Cta::first_column() - at);
      }
      ptx::pdl_wait_and_launch_dependents();  // while the weights are in flight
      mma_.load_weights([&](int step, int) { return packed[step]; });
    });
  }

  template <bool kWithSquares>
  SLOTMAP_DEVICE void multiply() const {
    T* const k_range = ptx::keep_in_register(shared.ring[0].streams[stream_][q()] + lane_column());
    WarpStats* const own = ptx::keep_in_register(&shared.stats[0][block_][stream_]);

    // A token's 16 lanes store two whole sectors: 8 copies of the sum of squares, which fill the
    // padding, and the block's 8 products.
    static_assert(kBlockMixes == Partials::kSectorFloats);
    const int row = stream_ * 2 + q() / 4, place = threadIdx.x % 16 - Partials::kPadding;
    const int stat = max(place, kSquaresStat);
    const bool adds = kWithSquares | (stat != kSquaresStat);
    float* const terms = ptx::keep_in_register(&shared.stats[0][block_][0][row][stat]);
    float* total =
        p.partials.at(Cta::first_token() + row, blockIdx.x, block_ * kBlockMixes + place);
    const int total_stride = Cta::stride() * p.partials.pitch;
    const int last_tile = adds ? p.partials.num_tokens - row - 1 : -1;

    Cta::sync_tile();
#pragma unroll 1
    for (int tile = Cta::first_token(), stage = 0, buffer = 0; tile < p.partials.num_tokens;
         tile += Cta::stride(), stage = this->next_stage(stage), buffer ^= sizeof(TileStats)) {
      Accumulators<1> sums{};
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        mma_.accumulate(sums, step,
                        load<kLaneColumns>(in_stage(stage, k_range) + step * kStepColumns));
      }
      const auto write = [&](int stat, int row, float value) {
        (*in_stage(buffer, own))[row][stat] = value;
      };
      sums.for_each_product(write);
      if (kWithSquares) sums.for_each_square_sum(write);
      Cta::sync_tile();

      if (tile <= last_tile) {
        *total = pairwise_sum<kTunedStreams>(
            [&](int i) { return *in_stage(buffer + i * sizeof(WarpStats), terms); });
      }
      total += total_stride;
    }
  }

  const int stream_, block_;
  WarpMma<kSteps, 1> mma_;
};

template <class T, int kSteps>
__global__ __launch_bounds__((kSteps + kTileBlocks * kTunedStreams) * kWarpSize,
                             1) void gemm_kernel(const __grid_constant__ GemmParams p) {
  using Cta = GemmCta<T, kSteps>;
  const Cta cta{p, *ptx::dynamic_shared<typename Cta::Shared>()};
  const int warp = __shfl_sync(kFullMask, threadIdx.x / kWarpSize, 0);  // known to be uniform
  if (warp >= kSteps) return MmaWarp(cta, warp - kSteps).run();
  const Producer producer(cta);
  if (!p.x) return producer.template run</*kPosts=*/false>();
  with_type_beside<T>(p.x_dtype, [&]<class X>(X) { producer.template run<true, X>(); });
}

}  // namespace slotmap::mhc::splitk
