// The FP8 copy in a launch of its own, for a layer input whose kernel has no variant that makes it.
#pragma once

#include "mhc/common/launch.h"

namespace slotmap::mhc::quantize {

void load_kernels();
void launch(const Params& params, const StreamGuard& on);  // of the tensors, reads the layer input

}  // namespace slotmap::mhc::quantize
