// Quantizes a layer input that is already in memory.
//
// Grid: the layer input's pieces of 32 bytes, from last to first, since the last are still in L2. A
// thread owns one; with 16 bytes too few loads are in flight. A row is whole groups, so no group
// lies in two warps.
#include "mhc/common/outputs.cuh"
#include "mhc/quantize/launch.h"
#include "runtime/launch.h"

namespace slotmap::mhc::quantize {
namespace {

constexpr int kThreads = 256, kThreadBytes = 32;

template <class T>
__global__ __launch_bounds__(kThreads) void quantize_kernel(const __grid_constant__ Params p) {
  constexpr int kColumns = kThreadBytes / sizeof(T);
  const int64_t index = (int64_t{gridDim.x - 1 - blockIdx.x} * kThreads + threadIdx.x) * kColumns;
  const int64_t token = index / p.hidden;
  const bool exists = token < p.num_tokens;
  with_fp8_copy(p, token, index % p.hidden, [&](const auto& copy) {
    ptx::pdl_wait_and_launch_dependents();
    const T* const from = static_cast<const T*>(p.layer_input) + index;
    copy.store_adjacent(load_up_to<kColumns, true>(from, exists), exists);
  });
}

// By the DType.
const std::array kKernels{quantize_kernel<bf16>, quantize_kernel<fp16>, quantize_kernel<float>};

}  // namespace

void load_kernels() {
  for (const auto kernel : kKernels) slotmap::load(kernel);
}

void launch(const Params& params, const StreamGuard& on) {
  const int64_t bytes = params.num_tokens * params.hidden * size_of(params.layer_input_dtype);
  const int64_t ctas = ceil_div<int64_t>(bytes, kThreads * kThreadBytes);
  slotmap::launch(kKernels[static_cast<int>(params.layer_input_dtype)],
                  {.grid = dim3(ctas), .block = kThreads}, on, params);
}

}  // namespace slotmap::mhc::quantize
