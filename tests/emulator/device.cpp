#include "device.h"

#include <map>
#include <string>
#include <utility>

namespace emulator {
namespace {

std::map<std::pair<int, const void*>, size_t> reserved_bytes;
std::vector<Grid> side_stream;

void run_and_log(Grid& launched, bool is_on_side_stream) {
  run(launched);
  launches.push_back({is_on_side_stream, launched.cluster_size(), launched.launches_dependents});
}

CUcontext context(bool is_green) { return reinterpret_cast<CUcontext>(is_green ? 2 : 1); }

template <class Value, class Given>
cudaError_t answer(Value* to, Given value) {
  *to = value;
  return cudaSuccess;
}

CUresult encode(CUtensorMap* to, CUtensorMapDataType, cuuint32_t, void* data,
                const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box) {
  TensorMap& map = *reinterpret_cast<TensorMap*>(to) = {static_cast<char*>(data)};
  for (int dim = 0; dim < 4; ++dim) {
    map.sizes[dim] = sizes[dim];
    map.strides[dim] = dim == 0 ? 2 : strides[dim - 1];
    map.box[dim] = box[dim];
  }
  return CUDA_SUCCESS;
}

template <class Lambda>
void* pointer_to(Lambda lambda) {
  return reinterpret_cast<void*>(+lambda);
}

const std::map<std::string, void*> kDriver = {
    {"cuCtxGetCurrent", pointer_to([](CUcontext* to) { return answer(to, context(false)); })},
    {"cuDeviceGet", pointer_to([](CUdevice* to, int index) { return answer(to, index); })},
    {"cuDevicePrimaryCtxRetain",
     pointer_to([](CUcontext* to, CUdevice) { return answer(to, context(false)); })},
    {"cuStreamGetCtx",
     pointer_to([](CUstream, CUcontext* to) { return answer(to, context(is_in_green_context)); })},
    {"cuStreamUpdateCaptureDependencies",
     pointer_to([](CUstream, CUgraphNode*, size_t, unsigned) { return CUDA_SUCCESS; })},
    {"cuTensorMapEncodeTiled", reinterpret_cast<void*>(encode)},
};

}  // namespace

cudaError_t launch(const cudaLaunchConfig_t& config, void* function, std::function<void()> kernel) {
  Grid launched{config.gridDim, config.blockDim, config.dynamicSmemBytes, 1, kernel};
  for (const cudaLaunchAttribute& attribute : std::span(config.attrs, config.numAttrs)) {
    if (attribute.id != cudaLaunchAttributeClusterDimension) continue;
    const auto [x, y, z] = attribute.val.clusterDim;
    if (x * y * z > kGpus[current_gpu].cluster || is_in_green_context)
      return cudaErrorInvalidClusterSize;
    launched.cluster_shape = {x, y, z};
  }
  const dim3 size = launched.size, cluster = launched.cluster_shape;
  if (size.x * size.y * size.z == 0 || std::max(size.y, size.z) > 65535 || launched.block.x % 32 ||
      size.x % cluster.x || size.y % cluster.y || cluster.z != 1 ||
      launched.shared_bytes > std::max<size_t>(48 << 10, reserved_bytes[{current_gpu, function}])) {
    return cudaErrorInvalidConfiguration;
  }
  config.stream ? side_stream.push_back(launched) : run_and_log(launched, false);
  return cudaSuccess;
}

void join() {
  for (Grid& launched : std::exchange(side_stream, {})) run_and_log(launched, true);
}

}  // namespace emulator

using emulator::answer;
using emulator::current_gpu;
using emulator::kGpus;

cudaError_t cudaDeviceGetAttribute(int* to, cudaDeviceAttr which, int gpu) {
  const std::map<cudaDeviceAttr, int> attributes = {
      {cudaDevAttrComputeCapabilityMajor, kGpus[gpu].major},
      {cudaDevAttrComputeCapabilityMinor, 0},
      {cudaDevAttrMultiProcessorCount, kGpus[gpu].sms},
      {cudaDevAttrMaxSharedMemoryPerMultiprocessor, kGpus[gpu].shared_kb << 10},
      {cudaDevAttrL2CacheSize, kGpus[gpu].l2_mb << 20}};
  return answer(to, attributes.at(which));
}

cudaError_t cudaFuncSetAttribute(const void* function, cudaFuncAttribute which, int value) {
  if (which == cudaFuncAttributeMaxDynamicSharedMemorySize) {
    emulator::reserved_bytes[{current_gpu, function}] = value;
  }
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** to, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* found) {
  *found = cudaDriverEntryPointSuccess;
  return answer(to, emulator::kDriver.at(name));
}

cudaError_t cudaOccupancyMaxPotentialClusterSize(int* to, const void*, const cudaLaunchConfig_t*) {
  return answer(to, kGpus[current_gpu].cluster);
}
cudaError_t cudaOccupancyMaxActiveClusters(int* to, const void*, const cudaLaunchConfig_t*) {
  return answer(to, 7);
}
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t, cudaStreamCaptureStatus* to,
                                     unsigned long long* id, cudaGraph_t*, const cudaGraphNode_t**,
                                     const cudaGraphEdgeData**, size_t*) {
  *id = emulator::capture_id;
  return answer(to, *id ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone);
}
cudaError_t cudaDriverGetVersion(int* to) { return answer(to, CUDART_VERSION); }
cudaError_t cudaGetDevice(int* to) { return answer(to, current_gpu); }
cudaError_t cudaSetDevice(int) { return cudaErrorInvalidDevice; }
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* to, const void*) {
  return answer(&to->numRegs, 128);
}
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* to, unsigned) { return answer(to, nullptr); }
cudaError_t cudaEventRecord(cudaEvent_t, cudaStream_t) { return cudaSuccess; }
cudaError_t cudaStreamWaitEvent(cudaStream_t waiter, cudaEvent_t, unsigned) {
  if (!waiter) emulator::join();
  return cudaSuccess;
}
cudaError_t cudaEventDestroy(cudaEvent_t) { return cudaSuccess; }
cudaError_t cudaGetLastError() { return cudaSuccess; }
const char* cudaGetErrorString(cudaError_t) { return "the emulator refused"; }
const char* cudaGetErrorName(cudaError_t error) {
  return error == cudaErrorInvalidClusterSize ? "a cluster" : "a call";
}
