// Runs block-table work. Each function takes a call with something to do.
#pragma once

#include "block_table/step.h"
#include "runtime/gpu.h"

namespace slotmap::block_table {

// kernels.cu
void load_kernels(int device_index);
void launch_step(const FullPacket& packet, int payload_bytes, const StreamGuard& on);
void launch_plain_mapping(const PlainMapping& mapping, const StreamGuard& on);

// cpu.cpp
void run_step_on_cpu(const FullPacket& packet);
void run_plain_mapping_on_cpu(const PlainMapping& mapping);

}  // namespace slotmap::block_table
