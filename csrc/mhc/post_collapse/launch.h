// Post and the collapse without a projection, for any shape and GPU.
#pragma once

#include "mhc/common/launch.h"

namespace slotmap::mhc::post_collapse {

void load_kernels();
void launch(const Params& params, const StreamGuard& on);  // the collapse must not be kOwn

}  // namespace slotmap::mhc::post_collapse
