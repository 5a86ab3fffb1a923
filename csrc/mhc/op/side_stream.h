// Keeps memory from torch's allocator while a side stream may still use it.
//
// record_stream() would do that, but it frees nothing while the host runs ahead of the GPU, nor
// during a graph capture, so each boundary of a model would take a new residual. Instead a forked
// call's tensors are held until a later call has joined it, and then freed in stream order.
#pragma once

#include <vector>

#include "mhc/op/operands.h"

namespace slotmap::mhc {

// Holds `tensors` for the work that `side` has so far, which was forked from `on`. Needs the GIL.
void hold_until_joined(std::vector<Tensor> tensors, const StreamGuard& on, const StreamGuard& side);

// Joins the forks from `on` that a call must follow, and lets go of their tensors: those whose
// mixes it reads, whose inputs it overwrites, or whose stream it has as its `side`, which may be
// null. Behind the caller's own join, this one waits for nothing. Needs the GIL.
void join_earlier_forks(const ByOperand<Tensor>& inputs, const Tensor& out, const StreamGuard& on,
                        const StreamGuard* side);

}  // namespace slotmap::mhc
