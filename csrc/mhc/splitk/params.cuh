// What the first kernel of a pass over the projection is handed. It leaves each piece's statistics
// in scratch memory, for finish.cuh to add.
#pragma once

#include "mhc/common/warp_mma.cuh"
#include "mhc/launch.h"

namespace slotmap::mhc::splitk {

struct PassParams : Params {
  Partials partials;
  int depth;  // of span_kernel's ring
};

}  // namespace slotmap::mhc::splitk
