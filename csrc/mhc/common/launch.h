// What the forward kernels' launchers share. Each takes a call with at least one token.
#pragma once

#include "mhc/common/params.h"
#include "mhc/tuning.h"
#include "runtime/gpu.h"

namespace slotmap::mhc {

inline bool evicts_inputs_first(const Params& params, const Gpu& gpu) {
  const int column_bytes = (params.x ? params.num_streams * size_of(params.dtype) : 0) +
                           (params.layer_input ? size_of(params.layer_input_dtype) : 0);
  const int64_t result_bytes = params.num_tokens * params.hidden * column_bytes;
  return result_bytes <= gpu.l2_bytes * tuning::kEvictFirstL2Fraction;
}

// Without a layer input, no collapse reads the residual again and no sublayer follows.
inline bool residual_stays_in_l2(const Params& params, const Gpu& gpu) {
  const int64_t elements = params.num_tokens * params.num_streams * params.hidden;
  return params.layer_input &&
         elements * size_of(params.dtype) <= tuning::resident_residual_bytes(gpu.l2_bytes);
}

// Into how many token splits to cut `tiles`, if `most` fit in one wave. Each split loads the
// weights again, so this is the fewest that finish in as few rounds as `most` would.
inline int count_token_splits(int tiles, int most) {
  return ceil_div(tiles, ceil_div(tiles, std::max(most, 1)));
}

}  // namespace slotmap::mhc
