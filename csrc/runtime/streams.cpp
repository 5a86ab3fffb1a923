#include "runtime/streams.h"

#include <cudaTypedefs.h>

#include <bit>
#include <map>
#include <mutex>

#include "runtime/once_per_gpu.h"

namespace slotmap {
namespace {

// torch runs in this context, and keeps it for as long as we do.
CUcontext primary_context(const Gpu& gpu) {
  CUdevice device;
  CUcontext context;
  check_driver(SLOTMAP_DRIVER_FUNCTION(cuDeviceGet)(&device, gpu.index), "finding the GPU");
  check_driver(SLOTMAP_DRIVER_FUNCTION(cuDevicePrimaryCtxRetain)(&context, device),
               "finding the GPU's context");
  return context;
}

}  // namespace

void check_driver(CUresult status, const char* doing) {
  check_cuda(static_cast<cudaError_t>(status), doing);  // the two number their errors alike
}

bool can_launch_clusters(const StreamGuard& on) {
  if (!on.gpu().has_clusters()) return false;
  static const auto get_context = SLOTMAP_DRIVER_FUNCTION(cuStreamGetCtx);
  static OncePerGpu<CUcontext> primary;
  CUcontext context;
  check_driver(get_context(on.handle(), &context), "finding the stream's context");
  return context == primary.get(on.gpu(), [&] { return primary_context(on.gpu()); });
}

int max_cluster_size(const void* kernel, const LaunchShape& largest, const StreamGuard& on) {
  if (!can_launch_clusters(on)) return 1;
  static std::mutex mutex;
  static std::map<std::pair<int, const void*>, int> sizes;
  const std::lock_guard lock(mutex);
  int& size = sizes[{on.gpu().index, kernel}];
  if (size == 0) {
    const LaunchConfig config(largest, on);
    int allowed;
    check_cuda(cudaOccupancyMaxPotentialClusterSize(&allowed, kernel, &config),
               "asking for the largest cluster");
    size = std::bit_floor(std::clamp<unsigned>(allowed, 1, largest.cluster.x));
  }
  return size;
}

Event::Event(const StreamGuard& on) {
  cudaEvent_t event;
  check_cuda(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "making an event");
  event_.reset(event);
  check_cuda(cudaEventRecord(event, on.handle()), "recording an event");
}

void Event::block(const StreamGuard& on) const {
  check_cuda(cudaStreamWaitEvent(on.handle(), event_.get()), "ordering two streams");
}

void add_to_capture(const StreamGuard& from, const StreamGuard& to) {
  if (to.is_capturing()) return;
  static const auto set_dependencies =
      reinterpret_cast<PFN_cuStreamUpdateCaptureDependencies_v11030>(
          driver_function("cuStreamUpdateCaptureDependencies"));
  fork(from, to);
  check_driver(set_dependencies(to.handle(), nullptr, 0, CU_STREAM_SET_CAPTURE_DEPENDENCIES),
               "adding a stream to a capture");
}

}  // namespace slotmap
