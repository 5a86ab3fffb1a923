// The post warps: consumers that run post in place, and later the collapse. These are most of the
// kernel's instructions.
//
// A half-warp owns one token of each tile, and a lane one vector of each of its K tiles. A tile of
// fp32 has only one token for each warp, whose two halves then split post's columns.
#pragma once

#include "mhc/common/outputs.cuh"
#include "mhc/sm90_fused/cta.cuh"

namespace slotmap::mhc::sm90_fused {

template <class Cta>
class PostWarps {
  using T = typename Cta::T;

 public:
  SLOTMAP_DEVICE explicit PostWarps(const Cta& cta)
      : cta_(cta),
        p_(cta.params),
        shared_(cta.shared),
        row_(row_of(threadIdx.x / kKTileLanes % kTileTokens)),
        lane_(threadIdx.x % kKTileLanes) {}

  SLOTMAP_DEVICE void run() {
    ptx::cluster_wait();
    ptx::pdl_wait();
    // A tile's own pre_mix takes a round trip to another CTA, so post runs two tiles ahead.
    const int lead = p_.x ? 2 : 0;
    for (int tile = -lead; tile < cta_.num_tiles(); ++tile) {
      if (p_.x && tile + lead < cta_.num_tiles()) post(tile + lead);
      if (tile >= 0) collapse(tile);
    }
    ptx::cluster_arrive();
  }

 private:
  static_assert(kKTileLanes == kMaxSlices, "a token's lanes also stand for the cluster's CTAs");
  static constexpr int kKTiles = Cta::kKTiles;
  using StageState = typename Cta::StageState;
  using Vector = Packed<T, kVectorColumns>;
  static constexpr int kPostColumns = kVectorColumns * Cta::kTokens / kTileTokens;

  SLOTMAP_DEVICE int token_row() const {
    return Cta::kTokens == kTileTokens ? row_ : row_ % Cta::kTokens;
  }
  SLOTMAP_DEVICE int token(int tile) const { return cta_.first_token(tile) + token_row(); }

  // This lane's kWidth columns of a K tile.
  template <int kWidth>
  static SLOTMAP_DEVICE int column() {
    return threadIdx.x * kWidth % kKTileColumns;
  }
  template <int kWidth>
  SLOTMAP_DEVICE Packed<T, kWidth> read(const SwizzledKTile<T>& k_tile) const {
    return k_tile.template read<kWidth>(k_tile.offset(token_row(), column<kWidth>()));
  }
  template <int kWidth>
  SLOTMAP_DEVICE void write(SwizzledKTile<T>& k_tile, Packed<T, kWidth> values) const {
    k_tile.write(k_tile.offset(token_row(), column<kWidth>()), values);
  }

  template <int kWidth = kVectorColumns>
  SLOTMAP_DEVICE auto read_streams(StageState stage, int k_tile) const {
    std::array<Packed<T, kWidth>, kStreams> streams;
#pragma unroll
    for (int i = 0; i < kStreams; ++i) {
      streams[i] = read<kWidth>(shared_.streams[stage.index][i][k_tile]);
    }
    return streams;
  }

  // An x that is narrower than T lands as two K tiles in the place of one. A token's lines are
  // still lines that its collapse will take, so no warp overwrites what another has yet to read.
  template <class X>
  SLOTMAP_DEVICE Packed<X, kPostColumns> read_x(StageState stage, int k_tile) const {
    constexpr int kTogether = sizeof(T) / sizeof(X);
    const auto& lines =
        reinterpret_cast<const SwizzledKTile<X>&>(shared_.spare[stage.index][k_tile / kTogether]);
    const int offset = lines.offset(token_row(), column<kPostColumns>());
    return lines.template read<kPostColumns>(offset ^
                                             lines.offset(k_tile % kTogether * Cta::kTokens, 0));
  }

  SLOTMAP_DEVICE void post(int tile) {
    const StageState stage(tile);
    T* const out =
        cta_.address(p_.new_residual, int64_t{token(tile)} * kStreams, column<kPostColumns>());
    const bool live = token(tile) < cta_.num_tokens();
    shared_.full[stage.index].wait(stage.phase);

    const StagedMixes& given = shared_.mixes[stage.index];
    const auto mixes = read_post_mixes<kStreams>(given.post[token_row()],
                                                 given.comb[token_row()][0], p_.comb_mix, 0);

    with_type_beside<T>(p_.x_dtype, [&]<class X>(X) {
      // Reads run a K tile ahead, since the compiler moves no load above a store.
      auto next = read_streams<kPostColumns>(stage, 0);
      auto next_x = read_x<X>(stage, 0);
#pragma unroll
      for (int k_tile = 0; k_tile < kKTiles; ++k_tile) {
        const Columns before(next);
        const auto x = widen(next_x);
        if (k_tile + 1 < kKTiles) {
          next = read_streams<kPostColumns>(stage, k_tile + 1);
          next_x = read_x<X>(stage, k_tile + 1);
        }
#pragma unroll
        for (int j = 0; j < kStreams; ++j) {
          const auto after = before.post(j, x, mixes);
          write(shared_.streams[stage.index][j][k_tile], after);
          if (live && cta_.has_k_tile(k_tile)) {
            store(out + j * cta_.hidden() + k_tile * kKTileColumns, after);
          }
        }
      }
    });
    shared_.posted[stage.index].arrive();
    if (kPostColumns < kVectorColumns) __syncwarp();  // the collapse reads what other lanes wrote
  }

  // Leaves the collapse in the stage's spare K tiles, and returns the CTA's sum of squares.
  template <class Collapsed>
  SLOTMAP_DEVICE float hold(StageState stage, Collapsed collapsed) {
    Vector vectors[kKTiles];
#pragma unroll
    for (int k_tile = 0; k_tile < kKTiles; ++k_tile) vectors[k_tile] = collapsed(k_tile);
    SliceSquares squares[Cta::kSlices];
#pragma unroll
    for (int k_tile = 0; k_tile < kKTiles; ++k_tile) {
      if (Cta::has_row(row_)) write(shared_.spare[stage.index][k_tile], vectors[k_tile]);
      squares[k_tile * Cta::kSlices / kKTiles].add(vectors[k_tile]);
    }
    return pairwise_sum<Cta::kSlices>([&](int slice) { return squares[slice].total(); });
  }

  // The sums of squares are exchanged even without a norm. That bounds how far the CTAs drift
  // apart, on which the reuse of `norms` and `cta_stats` rests.
  SLOTMAP_DEVICE void collapse(int tile) {
    const StageState stage(tile);
    if (!p_.x) shared_.full[stage.index].wait(stage.phase);
    float squares = 0.f;
    if (p_.collapse == Collapse::kFirst) {
      squares = hold(stage, [&](int k_tile) {
        return read<kVectorColumns>(shared_.streams[stage.index][0][k_tile]);
      });
    } else if (p_.collapse != Collapse::kNone) {
      if (p_.collapse == Collapse::kOwn)
        shared_.pre_mix_ready[stage.index].wait_for_cluster(stage.phase);
      const Floats<kStreams> mix =
          widen(load<kStreams>(shared_.mixes[stage.index].pre[token_row()]));
      squares = hold(stage, [&](int k_tile) {
        return narrow<T>(Columns(read_streams(stage, k_tile)).collapse(mix));
      });
    }
    const int slot = typename Cta::NormSlotState(tile).index;
    const bool sends = lane_ < cta_.ctas();
    if (sends) {
      ptx::st_async(squares, lane_, &shared_.norms[slot][row_][cta_.rank()],
                    shared_.norms_ready[slot]);
    }

    if (has_stream_outputs(p_) && cta_.has_token(tile, row_)) {
#pragma unroll 1
      for (int k_tile = 0; k_tile < kKTiles && cta_.has_k_tile(k_tile); ++k_tile) {
        store_stream_outputs(
            p_, Columns(read_streams(stage, k_tile)), [&](void* to, Vector vector) {
              store(cta_.address(to, token(tile), k_tile * kKTileColumns + lane_ * kVectorColumns),
                    vector);
            });
      }
    }
    shared_.norms_ready[slot].arrive(sends * sizeof squares);  // expects as many bytes as it sent
  }

  const Cta& cta_;
  const KernelParams& p_;
  typename Cta::Shared& shared_;
  const int row_, lane_;
};

}  // namespace slotmap::mhc::sm90_fused
