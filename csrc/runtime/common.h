// The few definitions that host and device code share.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define SLOTMAP_HOST_DEVICE __host__ __device__ __forceinline__
#define SLOTMAP_DEVICE __device__ __forceinline__
#else
#define SLOTMAP_HOST_DEVICE inline
#endif

namespace slotmap {

constexpr int kWarpSize = 32;
constexpr unsigned kFullMask = 0xffffffff;

enum class DType : uint8_t { kBFloat16, kFloat16, kFloat32, kInt32, kInt64, kE4M3, kE8M0, kOther };

// Of the types up to kInt64. Kernels call this, and would pay for a further case.
SLOTMAP_HOST_DEVICE constexpr int size_of(DType dtype) {
  return dtype == DType::kInt64 ? 8 : dtype <= DType::kFloat16 ? 2 : 4;
}

template <class T>
SLOTMAP_HOST_DEVICE constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
SLOTMAP_HOST_DEVICE constexpr T round_up(T value, T multiple) {
  return ceil_div(value, multiple) * multiple;
}

}  // namespace slotmap
