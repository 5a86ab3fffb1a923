// The launchers of the forward kernels. Each takes a call with at least one token.
#pragma once

#include "mhc/common/params.h"
#include "runtime/gpu.h"

namespace slotmap::mhc {

struct Resources {
  float* workspace;
  const StreamGuard& on;
  const StreamGuard* side;  // for the launchers that fork
};

// The next kernel wants our results, and not our inputs. While the results can stay in L2, the
// inputs should be the first lines to go; for a larger batch that hint costs 2%.
inline bool evicts_inputs_first(const Params& params, const Gpu& gpu) {
  const int rows = (params.x ? params.num_streams : 0) + (params.layer_input ? 1 : 0);
  return params.num_tokens * rows * params.hidden * size_of(params.dtype) <= gpu.l2_bytes * 0.6;
}

// A small residual is still in L2 when a collapse reads it again. The next boundary wants it too,
// once a sublayer's weights have streamed through. So a new one is stored as the last to go, which
// holds only within L2's share for persisting lines. Without a layer input neither applies.
inline bool residual_stays_in_l2(const Params& params, const Gpu& gpu) {
  const int64_t elements = params.num_tokens * params.num_streams * params.hidden;
  return params.layer_input && elements * size_of(params.dtype) <= gpu.l2_bytes / 3;
}

// Into how many shares to deal the tiles, if so many can run at once. Each share loads the weights,
// so it is one wave, and the fewest that need no more rounds than all that fit.
inline int count_token_splits(int tiles, int most) {
  return ceil_div(tiles, ceil_div(tiles, std::max(most, 1)));
}

// The projection stage, for any shape and GPU.
namespace splitk {

constexpr int64_t kMaxPassTokens = 1 << 16;  // so that a pass counts its rows and pieces in an int

// A pass's statistics, in pieces that are still to be added. A piece is padded at its front, so
// that each eight products fill a 32-byte sector, which is faster to store than parts of two.
struct Partials {
  static constexpr int kSectorFloats = 8, kPadding = kSectorFloats - kFirstMixStat;

  float* data;  // a row of `pitch` floats for each token, which starts with [k_splits, stride]
  int num_tokens, k_splits, stride, pitch;

  // A constant, so that the kernel that adds the pieces has no addresses to work out.
  static constexpr int stride_for(int most_streams) {
    return kPadding + kFirstMixStat + most_streams * (most_streams + 2);
  }

  SLOTMAP_HOST_DEVICE float* at(int token, int k_split, int stat) const {
    return data + (token * pitch + k_split * stride + kPadding + stat);
  }
};

void load_kernels(const StreamGuard& on);
bool can_fuse(const Params& params);  // whether it can run the post and collapse stages too
int64_t tokens_per_pass(const Params& params);
int64_t workspace_floats(const Params& params);  // for a pass

// The two halves of a pass. `is_last`: no kernel of the same call follows. Without `scratch` the
// pieces wait in the layer input, and launch_reduce_collapse() must be the second half.
Partials launch_gemm(const Params& params, float* workspace, int most_sms, const StreamGuard& on);
void launch_reduce(const Params& params, const Partials& partials, bool is_last,
                   const StreamGuard& on);

// The second half of a sliced pass that has a collapse.
enum class Mixes { kElsewhere, kNotLast, kLast };
void launch_reduce_collapse(const Params& params, const Partials& partials, Mixes mixes,
                            const StreamGuard& on);

}  // namespace splitk

// The post and collapse stages, for any shape and GPU.
namespace post_collapse {
void load_kernels();
void launch(const Params& params, const StreamGuard& on);  // the mix must not be kOwn
}  // namespace post_collapse

// portable.cpp: any call with a projection, as a chain of the two above.
namespace portable {
int64_t workspace_floats(const Params& params);
void launch(const Params& params, const Resources& with);
bool can_fork(const Params& params);
void launch_with_projection_forked(const Params& params, const Resources& with);
void launch_with_finish_forked(const Params& params, const Resources& with);
}  // namespace portable

// Every stage in one launch and one pass over memory.
namespace sm90_fused {
// 0 where it cannot run. Loads its machine code.
int max_clusters(int hidden, const StreamGuard& on);
bool fits(const Params& params);
void launch(const Params& params, int max_clusters, const StreamGuard& on);
}  // namespace sm90_fused

}  // namespace slotmap::mhc
