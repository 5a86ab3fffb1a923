// Several post steps in a row, each on the result of the last, as mhc.recompute_residuals runs
// them.
#pragma once

#include <span>

#include "mhc/common/launch.h"

namespace slotmap::mhc::replay {

void load_kernels();
void launch(std::span<const Params> steps, const StreamGuard& on);  // all have one shape

}  // namespace slotmap::mhc::replay
