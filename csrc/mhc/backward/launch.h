// The launcher of the backward kernels, for any shape and GPU.
//
// `params` is the forward call, of at least one token, with its statistics and none of its results.
// In `grads`, a result has the gradient that it was given, and an argument the place for the one
// that it wants. A result with a gradient must depend on each such argument.
#pragma once

#include "mhc/common/params.h"
#include "runtime/gpu.h"

namespace slotmap::mhc::backward {

void load_kernels(const StreamGuard& on);
int64_t workspace_floats(const Params& params, const Tensors& grads, const Gpu& gpu);
void launch(const Params& params, const Tensors& grads, float* workspace, const StreamGuard& on);

}  // namespace slotmap::mhc::backward
