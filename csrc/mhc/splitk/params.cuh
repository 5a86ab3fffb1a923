// What the first kernel of a pass over the projection is handed. It leaves each piece's statistics
// in scratch memory, for finish.cuh to add.
#pragma once

#include "mhc/common/warp_mma.cuh"
#include "mhc/splitk/launch.h"

namespace slotmap::mhc::splitk {

struct GemmParams : Params {
  Partials partials;
  int num_stages;  // of gemm_kernel's ring
};

}  // namespace slotmap::mhc::splitk
