// The mix warps: the post step and the collapse, which are most of the kernel's instructions.
// A half-warp owns one row of each tile, and a lane one leaf of each of its chunks. A tile of fp32
// has only a token for each warp, whose two halves then share the post step.
#pragma once

#include "mhc/common/outputs.cuh"
#include "mhc/sm90_fused/cta.cuh"

namespace slotmap::mhc::sm90_fused {

template <class Cta>
class Mixer {
  using T = typename Cta::T;

 public:
  SLOTMAP_DEVICE explicit Mixer(const Cta& cta)
      : cta_(cta),
        p_(cta.params),
        shared_(cta.shared),
        row_(row_of(threadIdx.x / kLeaves % kTileTokens)),
        leaf_(threadIdx.x % kLeaves) {}

  SLOTMAP_DEVICE void run() {
    ptx::cluster_wait();
    ptx::wait_for_predecessor();
    // After its post step, a tile's own mix goes to another CTA and back: do other tiles meanwhile.
    const int lead = p_.x ? 2 : 0;
    for (int tile = -lead; tile < cta_.num_tiles(); ++tile) {
      if (p_.x && tile + lead < cta_.num_tiles()) post(tile + lead);
      if (tile >= 0) collapse(tile);
    }
    ptx::cluster_arrive();
  }

 private:
  static_assert(kLeaves == kMaxSlices, "a token's lanes also stand for the cluster's CTAs");
  static constexpr int kChunks = Cta::kChunks;
  using Stage = typename Cta::Stage;
  using Leaf = Packed<T, kLeafColumns>;
  static constexpr int kPostColumns = kLeafColumns * Cta::kTokens / kTileTokens;

  SLOTMAP_DEVICE int token_row() const {
    return Cta::kTokens == kTileTokens ? row_ : row_ % Cta::kTokens;
  }
  SLOTMAP_DEVICE int token(int tile) const { return cta_.first_token(tile) + token_row(); }

  // This lane's kWidth columns of a chunk.
  template <int kWidth>
  static SLOTMAP_DEVICE int column() {
    return threadIdx.x * kWidth % kChunkColumns;
  }
  template <int kWidth>
  SLOTMAP_DEVICE Packed<T, kWidth> read(const Chunk<T>& chunk) const {
    return chunk.template read<kWidth>(chunk.offset(token_row(), column<kWidth>()));
  }
  template <int kWidth>
  SLOTMAP_DEVICE void write(Chunk<T>& chunk, Packed<T, kWidth> values) const {
    chunk.write(chunk.offset(token_row(), column<kWidth>()), values);
  }

  template <int kWidth = kLeafColumns>
  SLOTMAP_DEVICE auto read_streams(Stage stage, int chunk) const {
    std::array<Packed<T, kWidth>, kStreams> streams;
#pragma unroll
    for (int i = 0; i < kStreams; ++i) {
      streams[i] = read<kWidth>(shared_.streams[stage.index][i][chunk]);
    }
    return streams;
  }

  SLOTMAP_DEVICE void post(int tile) {
    const Stage stage(tile);
    T* const out =
        cta_.address(p_.new_residual, int64_t{token(tile)} * kStreams, column<kPostColumns>());
    const bool live = token(tile) < cta_.num_tokens();
    shared_.fetched[stage.index].wait(stage.phase);

    const Mixes& given = shared_.mixes[stage.index];
    const auto mixes = read_post_mixes<kStreams>(given.post[token_row()],
                                                 given.comb[token_row()][0], p_.comb_mix, 0);

    // Reads run a chunk ahead, since the compiler moves no load above a store.
    auto next = read_streams<kPostColumns>(stage, 0);
    auto next_x = read<kPostColumns>(shared_.spare[stage.index][0]);
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const Columns before(next);
      const auto x = widen(next_x);
      if (chunk + 1 < kChunks) {
        next = read_streams<kPostColumns>(stage, chunk + 1);
        next_x = read<kPostColumns>(shared_.spare[stage.index][chunk + 1]);
      }
#pragma unroll
      for (int j = 0; j < kStreams; ++j) {
        const auto after = before.post(j, x, mixes);
        write(shared_.streams[stage.index][j][chunk], after);
        if (live && cta_.has_chunk(chunk)) {
          store(out + j * cta_.hidden() + chunk * kChunkColumns, after);
        }
      }
    }
    shared_.posted[stage.index].arrive();
    if (kPostColumns < kLeafColumns) __syncwarp();  // the collapse reads what other lanes wrote
  }

  // Leaves the collapse in the stage's spare chunks, and returns the slice's sum of squares.
  template <class Collapsed>
  SLOTMAP_DEVICE float hold(Stage stage, Collapsed collapsed) {
    Leaf leaves[kChunks];
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) leaves[chunk] = collapsed(chunk);
    SliceSquares squares;
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      if (Cta::has_row(row_)) write(shared_.spare[stage.index][chunk], leaves[chunk]);
      squares.add(leaves[chunk]);
    }
    return squares.total();
  }

  // The norms are exchanged even if the op has none, since that keeps the CTAs in step.
  SLOTMAP_DEVICE void collapse(int tile) {
    const Stage stage(tile);
    if (!p_.x) shared_.fetched[stage.index].wait(stage.phase);
    float squares = 0.f;
    if (p_.collapse == Collapse::kFirst) {
      squares = hold(stage, [&](int chunk) {
        return read<kLeafColumns>(shared_.streams[stage.index][0][chunk]);
      });
    } else if (p_.collapse != Collapse::kNone) {
      if (p_.collapse == Collapse::kOwn) shared_.gated[stage.index].wait_for_cluster(stage.phase);
      const Floats<kStreams> mix =
          widen(load<kStreams>(shared_.mixes[stage.index].pre[token_row()]));
      squares = hold(stage, [&](int chunk) {
        return narrow<T>(Columns(read_streams(stage, chunk)).collapse(mix));
      });
    }
    const int slot = typename Cta::NormSlot(tile).index;
    const bool sends = leaf_ < cta_.slices();
    if (sends) {
      ptx::send(squares, leaf_, &shared_.norms[slot][row_][cta_.rank()], shared_.collapsed[slot]);
    }

    if (has_optional_outputs(p_) && cta_.has_token(tile, row_)) {
#pragma unroll 1
      for (int chunk = 0; chunk < kChunks && cta_.has_chunk(chunk); ++chunk) {
        write_optional_outputs(p_, Columns(read_streams(stage, chunk)), [&](void* to, Leaf leaf) {
          store(cta_.address(to, token(tile), chunk * kChunkColumns + leaf_ * kLeafColumns), leaf);
        });
      }
    }
    shared_.collapsed[slot].arrive(sends * sizeof squares);  // as much comes in as goes out
  }

  const Cta& cta_;
  const KernelParams& p_;
  typename Cta::Shared& shared_;
  const int row_, leaf_;
};

}  // namespace slotmap::mhc::sm90_fused
