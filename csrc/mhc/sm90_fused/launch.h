// Post, the projection and the collapse in one launch, on compute capability 9.0.
#pragma once

#include "mhc/common/launch.h"

namespace slotmap::mhc::sm90_fused {

// How many clusters run at once, or 0 where the kernel cannot run. Loads its machine code.
int max_clusters(int hidden, const StreamGuard& on);
bool fits(const Params& params);
void launch(const Params& params, int max_clusters, const StreamGuard& on);

}  // namespace slotmap::mhc::sm90_fused
