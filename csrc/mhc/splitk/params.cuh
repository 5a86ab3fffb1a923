// What both split-K GEMM kernels are handed. They leave partial sums, which reduce.cuh adds.
#pragma once

#include "mhc/common/warp_mma.cuh"
#include "mhc/splitk/launch.h"

namespace slotmap::mhc::splitk {

struct GemmParams : Params {
  Partials partials;
  int num_stages;  // of gemm_kernel's pipeline
};

}  // namespace slotmap::mhc::splitk
