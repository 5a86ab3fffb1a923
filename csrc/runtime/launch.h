// Launches kernels.
#pragma once

#include "runtime/gpu.h"

namespace slotmap {

// The most shared memory that a CTA can have on every supported GPU: compute capabilities 8.6, 8.9
// and 12.0 set it. The CUDA Programming Guide's "Compute Capabilities" has the table, and gives all
// of them 65,536 registers an SM and 255 a thread, which launch bounds hold the kernels to.
constexpr size_t kSharedBytesOnAnyGpu = 99 * 1024;

struct LaunchShape {
  dim3 grid;
  dim3 block;
  size_t shared_bytes = 0;
  dim3 cluster;  // no more CTAs than max_cluster_size()
};

// A LaunchShape in the CUDA runtime's terms.
class LaunchConfig : public cudaLaunchConfig_t {
 public:
  LaunchConfig(const LaunchShape& shape, const StreamGuard& on)
      : cudaLaunchConfig_t{shape.grid, shape.block, shape.shared_bytes, on.handle(), attributes_} {
    if (const auto [x, y, z] = shape.cluster; x * y * z > 1) {
      attributes_[numAttrs].id = cudaLaunchAttributeClusterDimension;
      attributes_[numAttrs++].val.clusterDim = {x, y, z};
      // By default small clusters pile up on some SMs while others idle.
      attributes_[numAttrs].id = cudaLaunchAttributeClusterSchedulingPolicyPreference;
      attributes_[numAttrs++].val.clusterSchedulingPolicyPreference =
          cudaClusterSchedulingPolicyLoadBalancing;
    }
    if (on.uses_pdl()) {
      attributes_[numAttrs].id = cudaLaunchAttributeProgrammaticStreamSerialization;
      attributes_[numAttrs++].val.programmaticStreamSerializationAllowed = 1;
    }
  }
  LaunchConfig(const LaunchConfig&) = delete;

 private:
  cudaLaunchAttribute attributes_[3];
};

// From Hopper on it uses PDL: the kernel may start before the one ahead of it in the stream has
// ended. It must call ptx::pdl_wait() before it touches global memory, and before it ends.
template <class Params>
void launch(void (*kernel)(Params), const LaunchShape& shape, const StreamGuard& on,
            const Params& params) {
  const LaunchConfig config(shape, on);
  check_cuda(cudaLaunchKernelEx(&config, kernel, params), "launching a kernel");
}

// Brings a kernel's machine code to the current GPU, which CUDA leaves until the first launch.
// A kernel with over 48 KB of shared memory needs this, with its dynamic share, before it can run.
template <class Params>
cudaFuncAttributes load(void (*kernel)(Params), size_t shared_bytes = 0) {
  const void* const function = reinterpret_cast<const void*>(kernel);
  cudaFuncAttributes attributes;
  check_cuda(cudaFuncGetAttributes(&attributes, function), "loading a kernel");
  if (shared_bytes == 0) return attributes;
  check_cuda(
      cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
      "reserving shared memory");
  return attributes;
}

}  // namespace slotmap
