// Post, the projection and the collapse in one launch, on compute capability 9.0.
#pragma once

#include "mhc/common/launch.h"

namespace slotmap::mhc::sm90_fused {

void load_kernels(const StreamGuard& on);

// How many clusters run at once, or 0 if the kernel cannot serve the call there.
int max_clusters(const Params& params, const StreamGuard& on);
void launch(const Params& params, int max_clusters, const StreamGuard& on);

}  // namespace slotmap::mhc::sm90_fused
