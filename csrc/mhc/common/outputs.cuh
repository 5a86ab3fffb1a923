// The optional outputs that are made of the new residual. Every kernel with a collapse calls this.
#pragma once

#include "mhc/common/arithmetic.cuh"

namespace slotmap::mhc {

SLOTMAP_DEVICE bool has_optional_outputs(const Params& params) { return params.stream_mean; }

// write(tensor, packed) stores at these columns' place in a [T, H] tensor.
template <class T, int kSize, size_t kStreams, class Write>
SLOTMAP_DEVICE void write_optional_outputs(const Params& params,
                                           const Columns<T, kSize, kStreams>& columns,
                                           Write write) {
  if (params.stream_mean) write(params.stream_mean, narrow<T>(columns.mean()));
}

}  // namespace slotmap::mhc
