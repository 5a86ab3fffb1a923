// The part of CUDA C++ that the kernels use, for a host compiler. It comes ahead of each .cu file.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <bit>
#include <cmath>
#include <cstring>

#include "device.h"

#undef __shared__
#define __shared__ thread_local
#undef __launch_bounds__
#define __launch_bounds__(...)
#undef __maxnreg__
#define __maxnreg__(...)
#undef __grid_constant__
#define __grid_constant__
#undef __align__
#define __align__(bytes) __attribute__((aligned(bytes)))
#define SLOTMAP_DEVICE inline
#define __CUDA_ARCH__ 900  // an older GPU differs only in the launches that the host chooses
#define __CUDA_ARCH_FEAT_SM90_ALL

#define threadIdx (emulator::thread->index)
#define blockIdx (emulator::thread->cta->index)
#define blockDim (emulator::grid->block)
#define gridDim (emulator::grid->size)

template <class Params>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Params),
                               const Params& params) {
  return emulator::launch(*config, reinterpret_cast<void*>(kernel), [=] { kernel(params); });
}

template <class A, class B>
std::common_type_t<A, B> min(A a, B b) {
  return std::min<std::common_type_t<A, B>>(a, b);
}

template <class A, class B>
std::common_type_t<A, B> max(A a, B b) {
  return std::max<std::common_type_t<A, B>>(a, b);
}

inline float __uint_as_float(uint32_t bits) { return std::bit_cast<float>(bits); }
inline uint32_t __float_as_uint(float value) { return std::bit_cast<uint32_t>(value); }
inline int __ffs(int value) { return __builtin_ffs(value); }

inline void __syncthreads() { emulator::thread->cta->barriers[0].sync(); }
inline void __syncwarp() { emulator::thread->cta->warps[threadIdx.x / 32].sync(); }

template <class T>
T __shfl_sync(unsigned, T value, int source, int width = 32) {
  const int lane = threadIdx.x % 32 / width * width + source % width;
  return std::bit_cast<T>(emulator::exchange({std::bit_cast<uint32_t>(value)})[lane][0]);
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int flip) {
  return __shfl_sync(mask, value, threadIdx.x % 32 ^ flip);
}
