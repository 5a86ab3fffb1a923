// The post and collapse stages in one pass over memory. Grid: (parts of a row, tokens).
// Only the RMSNorm ties a row's parts together, and makes them a cluster.
#pragma once

#include "mhc/post_collapse/accessor.cuh"
#include "mhc/post_collapse/row_squares.cuh"

namespace slotmap::mhc::post_collapse {

constexpr int kMaxThreads = 256;
constexpr int kMaxParts = 8;     // the largest cluster that needs no opt-in
constexpr int kMinLeafCtas = 4;  // an SM; without this, ptxas saves registers by staggering loads
constexpr int kLoopColumns = 8;

// In the two leaf kernels a thread takes one leaf, in straight-line code: a small batch waits for
// every instruction.
template <class T, int kStages>
SLOTMAP_DEVICE auto leaf_cursor(const KernelParams& p) {
  const int column = blockIdx.x * p.part_columns + threadIdx.x * kLeafColumns;
  return Cursor<T, kLeafColumns, kStages>(p, column, 0);
}

template <class T, int kStages>
__global__ __launch_bounds__(kMaxThreads, kMinLeafCtas) void leaf_kernel(
    const __grid_constant__ KernelParams p) {
  static_assert(!(kStages & kNorm));
  const auto cursor = leaf_cursor<T, kStages>(p);
  if (!cursor.is_in_part()) return;
  if (p.prefetches) cursor.prefetch();
  ptx::take_turn();

  const auto inputs = cursor.read_inputs();
  const auto collapsed = cursor.mix(inputs, cursor.read_mixes());
  if (kStages & kCollapse) cursor.write(cursor.layer_input(), collapsed);
}

// Every slice must be full. A part is two of them, which its first warp sums.
template <class T, int kStages>
__global__ __launch_bounds__(kMaxThreads, kMinLeafCtas) void leaf_norm_kernel(
    const __grid_constant__ KernelParams p) {
  static_assert(2 * kLeaves == kWarpSize && 2 * kMaxParts == kMaxSlices);
  __shared__ float leaf_sums[kMaxThreads];
  __shared__ RowSquares::Shared shared;
  const RowSquares row{shared, static_cast<int>(gridDim.x), 2 * static_cast<int>(gridDim.x)};
  const auto cursor = leaf_cursor<T, kStages>(p);
  if (p.prefetches) cursor.prefetch();
  row.begin();
  ptx::take_turn();

  const auto inputs = cursor.read_inputs();
  const auto mixes = cursor.read_mixes();
  const auto raw_gain = cursor.read_gain();
  row.meet();
  const auto collapsed = cursor.mix(inputs, mixes);
  leaf_sums[threadIdx.x] = SliceSquares::of_leaf(collapsed);
  __syncthreads();
  if (threadIdx.x < kWarpSize) {
    const int slice = threadIdx.x / kLeaves, slice_leaves = blockDim.x / 2;
    const float* const first = leaf_sums + slice * slice_leaves + threadIdx.x % kLeaves;
    SliceSquares squares;
#pragma unroll
    for (int at = 0; at < kMaxThreads / 2; at += kLeaves)
      squares.add(at < slice_leaves ? first[at] : 0.f);
    row.publish(slice, squares);
  }
  const auto gain = cursor.widen_gain(raw_gain);
  const float inverse = inverse_rms(row.total(), p.hidden, p.config.norm_eps);
  cursor.write(cursor.layer_input(), normalized(collapsed, inverse, gain));
  row.end();
}

// Four CTAs an SM leave a thread 64 registers, and keep enough loads in flight to fill the bus.
// The forms that would spill get fewer.
template <class T>
constexpr int min_loop_ctas(int stages) {
  if (stages == kAnyCall) return 1;
  if (sizeof(T) == 4) return 2;
  if (!(stages & kPost)) return 4;
#if __CUDA_ARCH__ >= 1000
  return 2;
#else
  return std::is_same_v<T, bf16> ? 4 : 3;
#endif
}

// The threads loop over a part of whole slices, 8 columns each at a time.
template <class T, int kStages>
__global__ __launch_bounds__(kMaxThreads, min_loop_ctas<T>(kStages)) void loop_kernel(
    const __grid_constant__ KernelParams p) {
  __shared__ RowSquares::Shared shared;
  const RowSquares row{shared, static_cast<int>(gridDim.x), count_slices(p.hidden)};
  const Cursor<T, kLoopColumns, kStages> start(p, blockIdx.x * p.part_columns,
                                               threadIdx.x * kLoopColumns);
  T* const held_in_shared = ptx::dynamic_shared<T>();

  if (p.prefetches && start.is_in_part()) start.prefetch();
  if (start.has(kNorm)) row.begin();
  ptx::take_turn();

  typename decltype(start)::RawGain raw_gain;
  if (auto cursor = start; cursor.is_in_part()) {
    auto inputs = cursor.read_inputs();
    const auto mixes = cursor.read_mixes();
#pragma unroll 1
    while (true) {
      const auto collapsed = cursor.mix(inputs, mixes);
      if (p.holds_in_shared) {
        store(held_in_shared + cursor.column(), collapsed);
      } else if (cursor.has(kCollapse)) {
        cursor.write(cursor.layer_input(), collapsed);
      }
      cursor.advance();
      if (!cursor.is_in_part()) break;
      inputs = cursor.read_inputs();
    }
    if (start.has(kNorm)) raw_gain = start.read_gain();
  }
  if (!start.has(kNorm)) return;

  row.meet();
  __syncthreads();
  const T* const held = p.holds_in_shared ? held_in_shared : start.layer_input() - start.column();
  const int slice_columns = chunks_per_slice(p.hidden) * kChunkColumns;
  // A half-warp takes a slice. Both counts are even, so whole warps publish.
#pragma unroll 1
  for (int slice = threadIdx.x / kLeaves; slice < row.own_slices(); slice += blockDim.x / kLeaves) {
    const int begin = slice * slice_columns, end = min(begin + slice_columns, start.part_size());
    SliceSquares squares;
#pragma unroll 1
    for (int column = begin + threadIdx.x % kLeaves * kLeafColumns; column < end;
         column += kBatchChunks * kChunkColumns) {
      add_batch<kStages != kAnyCall>(squares, held + column, end - column);
    }
    row.publish(slice, squares);
  }

  const float inverse = inverse_rms(row.total(), p.hidden, p.config.norm_eps);
#pragma unroll 1
  for (auto cursor = start; cursor.is_in_part(); cursor.advance()) {
    if (cursor.column() != start.column()) raw_gain = cursor.read_gain();
    const auto result =
        normalized(cursor.read(held + cursor.column()), inverse, cursor.widen_gain(raw_gain));
    cursor.write(cursor.layer_input(), result);
  }
  row.end();
}

}  // namespace slotmap::mhc::post_collapse
