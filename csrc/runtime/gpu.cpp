#include "runtime/gpu.h"

#include <array>
#include <mutex>
#include <stdexcept>

#include "runtime/support.h"
#include "runtime/text.h"

namespace slotmap {
namespace {

Gpu describe(int index) {
  int driver_version;
  check_cuda(cudaDriverGetVersion(&driver_version), "reading the driver's version");
  require_driver(driver_version);  // before any call that an old driver would fail
  const auto attribute = [index](cudaDeviceAttr which) {
    int value;
    check_cuda(cudaDeviceGetAttribute(&value, which, index), "describing the GPU");
    return value;
  };
  const int architecture = attribute(cudaDevAttrComputeCapabilityMajor) * 10 +
                           attribute(cudaDevAttrComputeCapabilityMinor);
  require_code(architecture, built_architectures());
  return {.index = index,
          .architecture = architecture,
          .num_sms = attribute(cudaDevAttrMultiProcessorCount),
          .l2_bytes = attribute(cudaDevAttrL2CacheSize),
          .shared_bytes_per_sm = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor)};
}

}  // namespace

void check_cuda(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // reported here, so the next call must not find it
  throw std::runtime_error(concat("slotmap: CUDA failed while ", doing, ": ",
                                  cudaGetErrorString(status), " (", cudaGetErrorName(status), ")"));
}

void* driver_function(const char* name) {
  void* function = nullptr;
  cudaDriverEntryPointQueryResult found;
  check_cuda(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault, &found),
             "looking up a driver function");
  if (found != cudaDriverEntryPointSuccess) {
    throw std::runtime_error(concat("slotmap: the driver has no ", name));
  }
  return function;
}

const Gpu& find_gpu(int index) {
  static std::mutex mutex;
  static std::array<Gpu, kMaxGpus> gpus{};
  if (index < 0 || index >= kMaxGpus) {
    throw std::invalid_argument(
        concat("slotmap: a GPU's index must be 0 to ", kMaxGpus - 1, ", got ", index));
  }
  const std::lock_guard lock(mutex);
  if (gpus[index].num_sms == 0) gpus[index] = describe(index);
  return gpus[index];
}

// The guard restores the context, not the device number: in a thread that has no context yet,
// cudaSetDevice back to device 0 would create one there, and take its memory.
StreamGuard::StreamGuard(const Gpu& gpu, cudaStream_t stream, bool allows_pdl)
    : gpu_(gpu), stream_(stream), allows_pdl_(allows_pdl) {
  static const auto get_context = SLOTMAP_DRIVER_FUNCTION(cuCtxGetCurrent);
  int current = -1;
  if (get_context(&previous_) == CUDA_SUCCESS && previous_ != nullptr) {
    check_cuda(cudaGetDevice(&current), "reading the current GPU");
  }
  if (current == gpu.index) return;
  check_cuda(cudaSetDevice(gpu.index), "selecting the GPU");
  switched_ = true;
}

StreamGuard::~StreamGuard() {
  if (!switched_) return;
  static const auto set_context = SLOTMAP_DRIVER_FUNCTION(cuCtxSetCurrent);
  set_context(previous_);
}

CaptureId StreamGuard::capture_id() const {
  cudaStreamCaptureStatus status;
  unsigned long long id = 0;
  check_cuda(cudaStreamGetCaptureInfo(stream_, &status, &id),
             "asking whether the stream is capturing");
  return status == cudaStreamCaptureStatusNone ? CaptureId() : id;
}

}  // namespace slotmap
