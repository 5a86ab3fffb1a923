// Short runs of bf16, fp16 or fp32 numbers: as memory holds them, and as fp32.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <array>
#include <type_traits>

#include "mhc/common/params.h"
#include "runtime/ptx.cuh"

namespace slotmap::mhc {

using bf16 = __nv_bfloat16;
using fp16 = __half;

template <class T>
constexpr DType kDTypeOf = std::is_same_v<T, bf16>   ? DType::kBFloat16
                           : std::is_same_v<T, fp16> ? DType::kFloat16
                                                     : DType::kFloat32;

// Calls `body` with a value of the type that `dtype` names. In a kernel, put a whole batch of
// loads inside one call, so that they are in flight together.
#pragma nv_exec_check_disable
template <class Body>
SLOTMAP_HOST_DEVICE void with_type(DType dtype, Body body) {
  if (dtype == DType::kFloat32) {
    body(float{});
  } else if (dtype == DType::kBFloat16) {
    body(bf16{});
  } else {
    body(fp16{});
  }
}

// The dtype of x or the layer input, beside a residual of T. It is known at compile time unless T
// is fp32, so only the fp32 kernels pay for a branch.
template <class T>
SLOTMAP_DEVICE DType dtype_beside(DType dtype) {
  return std::is_same_v<T, float> ? dtype : kDTypeOf<T>;
}

template <class T, class Body>
SLOTMAP_DEVICE void with_type_beside(DType dtype, Body body) {
  if constexpr (std::is_same_v<T, float>) {
    with_type(dtype, body);
  } else {
    body(T{});
  }
}

template <int kSize>
using Floats = std::array<float, kSize>;

template <class T, int kSize>
struct alignas(sizeof(T) * kSize < 16 ? sizeof(T) * kSize : 16) Packed {
  static constexpr int kWords = sizeof(T) * kSize / 4;
  uint32_t words[kWords];
};

template <class T, int kSize>
SLOTMAP_DEVICE Floats<kSize> widen(const Packed<T, kSize> packed) {
  Floats<kSize> values;
#pragma unroll
  for (int i = 0; i < kSize; ++i) {
    const uint32_t word = packed.words[i * sizeof(T) / 4];
    if constexpr (std::is_same_v<T, float>) {
      values[i] = __uint_as_float(word);
    } else if constexpr (std::is_same_v<T, bf16>) {
      values[i] = __uint_as_float(i % 2 ? word & 0xffff0000 : word << 16);
    } else {
      values[i] = __half2float(__ushort_as_half(i % 2 ? word >> 16 : word));
    }
  }
  return values;
}

// Rounds to the nearest.
template <class T, size_t kSize>
SLOTMAP_DEVICE Packed<T, kSize> narrow(const std::array<float, kSize>& values) {
  Packed<T, kSize> packed;
#pragma unroll
  for (int i = 0; i < packed.kWords; ++i) {
    if constexpr (std::is_same_v<T, float>) {
      packed.words[i] = __float_as_uint(values[i]);
    } else if constexpr (std::is_same_v<T, bf16>) {
      const __nv_bfloat162_raw pair = __floats2bfloat162_rn(values[2 * i], values[2 * i + 1]);
      memcpy(&packed.words[i], &pair, sizeof pair);
    } else {
      const __half2_raw pair = __floats2half2_rn(values[2 * i], values[2 * i + 1]);
      memcpy(&packed.words[i], &pair, sizeof pair);
    }
  }
  return packed;
}

template <class To, class From, int kSize>
SLOTMAP_DEVICE Packed<To, kSize> convert(const Packed<From, kSize> packed) {
  if constexpr (std::is_same_v<To, From>) {
    return packed;
  } else {
    return narrow<To>(widen(packed));
  }
}

// A load whose type is known at run time, in two steps, so that nothing waits for it until it is
// widened. load(U{}) returns a Packed<U>, whose bits fill the start of a Packed<T>.
template <class T, class Load>
SLOTMAP_DEVICE auto load_raw(DType dtype, Load load) {
  if constexpr (std::is_same_v<T, float>) {
    if (dtype == DType::kFloat32) return load(float{});
    const auto halves = load(bf16{});
    decltype(load(float{})) raw{};
    memcpy(&raw, &halves, sizeof halves);
    return raw;
  } else {
    return load(T{});
  }
}

template <class T, int kSize>
SLOTMAP_DEVICE Floats<kSize> widen_raw(DType dtype, const Packed<T, kSize>& raw) {
  Floats<kSize> values;
  with_type_beside<T>(dtype, [&]<class U>(U) {
    Packed<U, kSize> packed;
    memcpy(&packed, &raw, sizeof packed);
    values = widen(packed);
  });
  return values;
}

// These need an address aligned as a Packed is.
template <int kSize, class T>
SLOTMAP_DEVICE Packed<T, kSize> load(const T* from) {
  return *reinterpret_cast<const Packed<T, kSize>*>(from);
}

template <int kSize, class T>
SLOTMAP_DEVICE Packed<T, kSize> load_once(const T* global, ptx::CachePolicy policy) {
  Packed<T, kSize> packed;
  constexpr int kStep = alignof(decltype(packed)) / 4;
#pragma unroll
  for (int w = 0; w < packed.kWords; w += kStep) {
    ptx::load_once<kStep>(packed.words + w, reinterpret_cast<const uint32_t*>(global) + w, policy);
  }
  return packed;
}

template <class T, int kSize>
SLOTMAP_DEVICE void store(T* to, const Packed<T, kSize>& packed) {
  *reinterpret_cast<Packed<T, kSize>*>(to) = packed;
}

template <class T, int kSize>
SLOTMAP_DEVICE void store(T* global, const Packed<T, kSize>& packed, ptx::CachePolicy policy) {
  constexpr int kStep = alignof(Packed<T, kSize>) / 4;
#pragma unroll
  for (int w = 0; w < packed.kWords; w += kStep) {
    ptx::store<kStep>(reinterpret_cast<uint32_t*>(global) + w, packed.words + w, policy);
  }
}

template <class T>
using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint16_t>;

// These two stop after `count` elements, which may be negative; the rest load as zeros.
// kVectorized promises an aligned address, and all of the elements or none.
template <int kSize, bool kVectorized, class T>
SLOTMAP_DEVICE Packed<T, kSize> load_up_to(const T* from, int count) {
  Packed<T, kSize> packed{};
  if constexpr (kVectorized) {
    if (count > 0) packed = load<kSize>(from);
  } else {
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      const uint32_t bits = i < count ? reinterpret_cast<const Bits<T>*>(from)[i] : 0;
      packed.words[i * sizeof(T) / 4] |= bits << (i * sizeof(T) % 4 * 8);
    }
  }
  return packed;
}

template <class T, int kSize>
SLOTMAP_DEVICE void store_up_to(T* to, int count, const Packed<T, kSize>& packed) {
#pragma unroll
  for (int i = 0; i < kSize; ++i) {
    const uint32_t bits = packed.words[i * sizeof(T) / 4] >> (i * sizeof(T) % 4 * 8);
    if (i < count) reinterpret_cast<Bits<T>*>(to)[i] = bits;
  }
}

// These two are for learned values, whose type is known at run time.
template <int kSize, bool kVectorized = true>
SLOTMAP_DEVICE Floats<kSize> load_weights(const Weights& weights, int index, int count = kSize) {
  Floats<kSize> values;
  with_type(weights.dtype, [&]<class W>(W) {
    values =
        widen(load_up_to<kSize, kVectorized>(static_cast<const W*>(weights.data) + index, count));
  });
  return values;
}

SLOTMAP_DEVICE float load_weight(const Weights& weights, int index) {
  float value;
  with_type(weights.dtype, [&]<class W>(W) { value = static_cast<const W*>(weights.data)[index]; });
  return value;
}

}  // namespace slotmap::mhc
