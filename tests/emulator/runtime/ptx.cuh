// csrc/runtime/ptx.cuh, as the PTX manual describes each instruction.
#pragma once

#include <utility>

#include "runtime/common.h"

namespace slotmap::ptx {

using emulator::require;
using emulator::thread;

template <class T>
T* dynamic_shared() {
  return reinterpret_cast<T*>(thread->cta->dynamic_shared.data());
}

inline void pdl_wait() { thread->has_waited = thread->cta->has_waited = true; }

inline void pdl_launch_dependents() {
  require(thread->has_waited, "a kernel must wait before it starts its successor");
  emulator::grid->launches_dependents = true;
}

inline void pdl_wait_and_launch_dependents() { pdl_wait(), pdl_launch_dependents(); }

template <class Prefetch>
void prefetch_and_pdl_wait(Prefetch prefetch) {
  prefetch(), pdl_wait();
}

// A GPU ignores a bad address here, but it would be a mistake all the same.
inline void prefetch_l2(const void* global) { *static_cast<const volatile char*>(global); }

struct CachePolicy {
  static CachePolicy evict_first_if(bool) { return {}; }
  static CachePolicy evict_last_if(bool) { return {}; }
};

inline void copy_aligned(void* to, const void* from, size_t bytes, size_t alignment) {
  const size_t bits = reinterpret_cast<size_t>(to) | reinterpret_cast<size_t>(from) | bytes;
  require(bits % alignment == 0, "a vector must be aligned");
  std::memcpy(to, from, bytes);
}

template <int kWords>
void load_once(uint32_t* words, const void* global, CachePolicy) {
  copy_aligned(words, global, 4 * kWords, 4 * kWords);
}

template <int kWords>
void store(void* global, const uint32_t* words, CachePolicy) {
  copy_aligned(global, words, 4 * kWords, 4 * kWords);
}

// A copy lands as late as it may.
inline void cp_async(void* shared, const void* global, bool exists = true) {
  alignas(16) static constexpr char kZeros[16] = {};
  std::memset(shared, 0xff, 16);
  thread->open_copies.push_back({shared, exists ? global : kZeros});
}

inline void cp_async_commit() {
  thread->copy_groups.push_back(std::exchange(thread->open_copies, {}));
}

template <int kPending>
void cp_async_wait() {
  for (auto& groups = thread->copy_groups; groups.size() > kPending; groups.pop_front()) {
    for (const auto [to, from] : groups.front()) copy_aligned(to, from, 16, 16);
  }
}

template <int kBarrier = 1>
void named_barrier_sync(int threads) {
  thread->cta->barriers[kBarrier].expected = threads;
  thread->cta->barriers[kBarrier].sync();
}

template <int kBarrier>
void named_barrier_arrive(int threads) {
  thread->cta->barriers[kBarrier].expected = threads;
  thread->cta->barriers[kBarrier].arrive();
}

template <class T>
T* opaque(T* global) {
  return global;
}

inline uint32_t opaque(uint32_t value) { return __shfl_sync(kFullMask, value, threadIdx.x); }

template <class T>
T* keep_in_register(T* shared) {
  opaque(0u);
  return shared;
}

inline float flush(float value) { return std::fabs(value) < 0x1p-126f ? value * 0.f : value; }
inline float reciprocal(float value) { return flush(1.f / flush(value)); }
inline float reciprocal_sqrt(float value) { return 1.f / std::sqrt(value); }
inline float sqrt(float value) { return std::sqrt(value); }
inline float log2(float value) { return std::log2(value); }
inline float exp2(float value) { return flush(std::exp2(value)); }

inline uint32_t half_of(uint32_t pair, int index) { return pair >> 16 * index & 0xffff; }

// Its sums are rounded once. A GPU's differ in their last bits.
[[gnu::no_sanitize("all")]] inline void mma_bf16(float (&c)[4], const uint32_t (&a)[4], uint2 b) {
  const auto& lanes = emulator::exchange({a[0], a[1], a[2], a[3], b.x, b.y});
  const int q = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int i = 0; i < 4; ++i) {
    double sum = c[i];
    for (int k = 0; k < 8; ++k) {  // pairs along the depth
      const uint32_t left = lanes.data()[4 * q + k % 4].data()[k / 4 * 2 + i / 2];
      const uint32_t right = lanes.data()[4 * (2 * t + i % 2) + k % 4].data()[4 + k / 4];
      sum += double{__builtin_bit_cast(float, left << 16)} * __builtin_bit_cast(float, right << 16);
      sum += double{__builtin_bit_cast(float, left & 0xffff0000)} *
             __builtin_bit_cast(float, right & 0xffff0000);
    }
    c[i] = sum;
  }
}

template <bool kTransposed = false>
void load_matrices(uint32_t (&words)[4], const void* shared_row) {
  emulator::Words row{};
  copy_aligned(row.data(), shared_row, 16, 4);
  require(reinterpret_cast<size_t>(shared_row) % 16 == 0, "a vector must be aligned");
  const auto& rows = emulator::exchange(row);
  const int q = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int m = 0; m < 4; ++m) {
    const auto from_row = [&](int r) { return half_of(rows[8 * m + r][q / 2], q % 2); };
    words[m] = kTransposed ? from_row(2 * t) | from_row(2 * t + 1) << 16 : rows[8 * m + q][t];
  }
}

}  // namespace slotmap::ptx
