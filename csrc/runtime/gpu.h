// GPUs, streams and CUDA errors.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <algorithm>
#include <optional>
#include <vector>

namespace slotmap {

constexpr int kMaxGpus = 64;

// Throws a std::runtime_error, Python's RuntimeError, that says what we were `doing`.
void check_cuda(cudaError_t status, const char* doing);

// A function of the driver, which we do not link: the module must import where there is none.
void* driver_function(const char* name);
#define SLOTMAP_DRIVER_FUNCTION(name) reinterpret_cast<decltype(&name)>(driver_function(#name))

struct Gpu {
  int index;
  int architecture;  // 90 for compute capability 9.0
  int num_sms;
  int l2_bytes;
  int shared_bytes_per_sm;

  bool has_clusters() const { return architecture >= 90; }  // and PDL

  static constexpr size_t kReservedBytes = 1024;  // of shared memory, which CUDA keeps for a CTA
  size_t most_shared_bytes() const { return shared_bytes_per_sm - kReservedBytes; }

  // How many CTAs run at once, if the registers allow so many an SM.
  int resident_ctas(int most_per_sm, size_t shared_bytes) const {
    return num_sms *
           std::min<int>(most_per_sm, shared_bytes_per_sm / (shared_bytes + kReservedBytes));
  }
};

// Describes a GPU that this build serves, and throws for any other.
const Gpu& find_gpu(int index);

// Tells one graph capture from another. Empty outside any.
using CaptureId = std::optional<unsigned long long>;

// Makes a GPU current for this thread while it lives, and names a stream on it.
class StreamGuard {
 public:
  StreamGuard(const Gpu& gpu, cudaStream_t stream, bool allows_pdl = true);
  ~StreamGuard();
  StreamGuard(const StreamGuard&) = delete;
  StreamGuard& operator=(const StreamGuard&) = delete;

  const Gpu& gpu() const { return gpu_; }
  cudaStream_t handle() const { return stream_; }
  CaptureId capture_id() const;
  bool is_capturing() const { return capture_id().has_value(); }
  // Programmatic dependent launch: whether a kernel may start before the one ahead has ended.
  bool uses_pdl() const { return allows_pdl_ && gpu_.has_clusters(); }

 private:
  const Gpu& gpu_;
  cudaStream_t stream_;
  bool allows_pdl_;
  CUcontext previous_ = nullptr;
  bool switched_ = false;
};

}  // namespace slotmap
