// The projection as a split-K GEMM and a reduction, for any shape and GPU. It is the decode path.
// A large batch goes through the pair in several passes, which bounds the partial sums.
#pragma once

#include "mhc/common/launch.h"

namespace slotmap::mhc::splitk {

constexpr int64_t kMaxPassTokens = 1 << 16;  // so that a pass indexes its partial sums with an int

// The partial sums of a pass: each K split's statistics for each token. They are padded at the
// front, so that each eight products fill one 32-byte sector, which is faster to store than two
// partial sectors.
struct Partials {
  static constexpr int kSectorFloats = 8, kPadding = kSectorFloats - kFirstMixStat;

  float* data;  // a row of `pitch` floats for each token, which starts with [k_splits, stride]
  int num_tokens, k_splits, stride, pitch;

  // A compile-time stride gives the reduction's loads constant offsets.
  static constexpr int stride_for(int most_streams) {
    return kPadding + kFirstMixStat + most_streams * (most_streams + 2);
  }

  SLOTMAP_HOST_DEVICE float* at(int token, int k_split, int stat) const {
    return data + (token * pitch + k_split * stride + kPadding + stat);
  }
};

void load_kernels(const StreamGuard& on);
int64_t workspace_limit(const Params& params);  // in bytes
int64_t tokens_per_pass(const Params& params, int64_t room_bytes);
int64_t workspace_floats(const Params& params);  // for one pass

// The GEMM, with post fused in if the call is fusable and has it. Without a `workspace` the partial
// sums go in the layer input's memory, and launch_reduce_collapse() must follow.
Partials launch_gemm(const Params& params, float* workspace, int most_sms, const StreamGuard& on);

// The reduction, which makes the mixes. `is_last`: no kernel of the same call follows.
void launch_reduce(const Params& params, const Partials& partials, bool is_last,
                   const StreamGuard& on);

// The reduction with the collapse fused in, for a fusable call.
enum class MixStore { kOnSideStream, kNotLast, kLast };
void launch_reduce_collapse(const Params& params, const Partials& partials, MixStore mixes,
                            const StreamGuard& on);

}  // namespace slotmap::mhc::splitk
