// The emulated GPUs, as the CUDA runtime and driver show them.
#pragma once

#include <cuda.h>

#include "machine.h"

namespace emulator {

// An H100, an A100, and a small slice of a Hopper GPU.
constexpr struct {
  int major, sms, shared_kb, l2_mb;
  unsigned cluster;  // the largest
} kGpus[] = {{9, 132, 228, 50, 16}, {8, 108, 164, 40, 1}, {9, 16, 228, 6, 2}};

inline int current_gpu = 0;  // every tensor is on this one
inline bool is_in_green_context = false;
inline int capture_id = 0;  // unless 0, streams claim to be capturing; launches run all the same

struct Launch {
  bool is_on_side_stream;
  unsigned cluster_size;
  bool launches_dependents;
};
inline std::vector<Launch> launches;  // those that have run

// A launch on the default stream runs at once, and one on any other only in join(), or when
// the default stream waits for an event.
cudaError_t launch(const cudaLaunchConfig_t& config, void* function, std::function<void()> kernel);
void join();

// What a CUtensorMap holds here.
struct TensorMap {
  const char* data;
  uint64_t sizes[4], strides[4];
  uint32_t box[4];
};

}  // namespace emulator
