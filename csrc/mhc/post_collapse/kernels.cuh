// Post, the collapse and its RMSNorm in one pass over memory: four kernels that give the same
// bits.
//
// Grid: (parts of a row, tokens). A CTA owns a range of one token's columns, in every stream. Only
// the RMSNorm ties a row's parts together, and then they form a cluster.
//
//   vector_kernel       a thread owns one vector; no norm
//   vector_norm_kernel  the same with a norm, for a small batch
//   loop_kernel         a thread takes 8 columns at a time; a norm, for a large batch
//   generic_kernel      a half-warp takes a K tile at a time; any call
//
// The first three take four streams and an H that 8 divides, and run no post on a broadcast
// residual.
#pragma once

#include "mhc/post_collapse/accessor.cuh"
#include "mhc/post_collapse/row_squares.cuh"

namespace slotmap::mhc::post_collapse {

constexpr int kMaxThreads = 256;
constexpr int kMaxParts = 8;       // the largest cluster that needs no opt-in
constexpr int kMinVectorCtas = 4;  // an SM; without this, ptxas saves registers by staggering loads
constexpr int kLoopColumns = 8;

// The two vector kernels are straight-line code, since every instruction after the PDL wait adds to
// a small batch's latency.
template <class T, int kWork>
SLOTMAP_DEVICE auto vector_accessor(const KernelParams& p) {
  const int column = blockIdx.x * p.part_columns + threadIdx.x * kVectorColumns;
  return TileAccessor<T, kVectorColumns, kWork>(p, column, 0);
}

template <class T, int kWork>
__global__ __launch_bounds__(kMaxThreads, kMinVectorCtas) void vector_kernel(
    const __grid_constant__ KernelParams p) {
  static_assert(!(kWork & kNorm));
  const auto tile = vector_accessor<T, kWork>(p);
  if (!tile.is_in_part()) return;
  if (p.prefetches) tile.prefetch();
  ptx::pdl_wait_and_launch_dependents();

  const auto inputs = tile.read_inputs();
  const auto collapsed = tile.mix(inputs, tile.read_mixes());
  if (kWork & kCollapse) tile.store_layer_input(collapsed);
}

// Every slice must be full. A part is two of them, which its first warp sums.
template <class T, int kWork>
__global__ __launch_bounds__(kMaxThreads, kMinVectorCtas) void vector_norm_kernel(
    const __grid_constant__ KernelParams p) {
  static_assert(2 * kKTileLanes == kWarpSize && 2 * kMaxParts == kMaxSlices);
  __shared__ float vector_sums[kMaxThreads];
  __shared__ RowSquares::Shared shared;
  const RowSquares row{shared, static_cast<int>(gridDim.x), 2 * static_cast<int>(gridDim.x)};
  const auto tile = vector_accessor<T, kWork>(p);
  if (p.prefetches) tile.prefetch();
  row.begin();
  ptx::pdl_wait_and_launch_dependents();

  const auto inputs = tile.read_inputs();
  const auto mixes = tile.read_mixes();
  const auto raw_gain = tile.read_gain();
  row.wait_for_cluster();
  const auto collapsed = tile.mix(inputs, mixes);
  vector_sums[threadIdx.x] = SliceSquares::of_vector(collapsed);
  __syncthreads();
  if (threadIdx.x < kWarpSize) {
    const int slice = threadIdx.x / kKTileLanes, slice_vectors = blockDim.x / 2;
    const float* const first = vector_sums + slice * slice_vectors + threadIdx.x % kKTileLanes;
    SliceSquares squares;
#pragma unroll
    for (int at = 0; at < kMaxThreads / 2; at += kKTileLanes)
      squares.add(at < slice_vectors ? first[at] : 0.f);
    row.publish(slice, squares);
  }
  const auto gain = tile.widen_gain(raw_gain);
  const float inverse = inverse_rms(row.total(), p.hidden, p.config.norm_eps);
  tile.store_layer_input(normalized(collapsed, inverse, gain));
  row.end();
}

// Four CTAs an SM leave a thread 64 registers, and keep enough loads in flight to fill the bus.
// The forms that would spill get fewer.
template <class T>
constexpr int min_loop_ctas(int work) {
  if (sizeof(T) == 4) return 2;
  if (!(work & kPost)) return 4;
#if __CUDA_ARCH__ >= 1000
  return 2;
#else
  return std::is_same_v<T, bf16> ? 4 : 3;
#endif
}

// The threads loop over a part of whole slices, 8 columns each at a time. The collapse waits for
// its norm in shared memory, or else in the layer input, which must then be a T.
template <class T, int kWork>
__global__ __launch_bounds__(kMaxThreads, min_loop_ctas<T>(kWork)) void loop_kernel(
    const __grid_constant__ KernelParams p) {
  static_assert(kWork & kNorm);
  __shared__ RowSquares::Shared shared;
  const RowSquares row{shared, static_cast<int>(gridDim.x), count_slices(p.hidden)};
  const TileAccessor<T, kLoopColumns, kWork> start(p, blockIdx.x * p.part_columns,
                                                   threadIdx.x * kLoopColumns);
  T* const held_in_shared = ptx::dynamic_shared<T>();

  if (p.prefetches && start.is_in_part()) start.prefetch();
  row.begin();
  ptx::pdl_wait_and_launch_dependents();

  typename decltype(start)::RawGain raw_gain;
  if (auto tile = start; tile.is_in_part()) {
    auto inputs = tile.read_inputs();
    const auto mixes = tile.read_mixes();
#pragma unroll 1
    while (true) {
      const auto collapsed = tile.mix(inputs, mixes);
      if (p.holds_in_shared) {
        store(held_in_shared + tile.column(), collapsed);
      } else {
        tile.write(tile.layer_input(), collapsed);
      }
      tile.advance(blockDim.x * kLoopColumns);
      if (!tile.is_in_part()) break;
      inputs = tile.read_inputs();
    }
    raw_gain = start.read_gain();
  }

  row.wait_for_cluster();
  __syncthreads();
  const T* const held = p.holds_in_shared ? held_in_shared : start.layer_input() - start.column();
  const int slice_columns = k_tiles_per_slice(p.hidden) * kKTileColumns;
  // A half-warp takes a slice. Both counts are even, so whole warps publish.
#pragma unroll 1
  for (int slice = threadIdx.x / kKTileLanes; slice < row.own_slices();
       slice += blockDim.x / kKTileLanes) {
    const int begin = slice * slice_columns, end = min(begin + slice_columns, start.part_size());
    SliceSquares squares;
#pragma unroll 1
    for (int column = begin + threadIdx.x % kKTileLanes * kVectorColumns; column < end;
         column += kBatchKTiles * kKTileColumns) {
      add_batch(squares, held + column, end - column);
    }
    row.publish(slice, squares);
  }

  const float inverse = inverse_rms(row.total(), p.hidden, p.config.norm_eps);
#pragma unroll 1
  for (auto tile = start; tile.is_in_part(); tile.advance(blockDim.x * kLoopColumns)) {
    if (tile.column() != start.column()) raw_gain = tile.read_gain();
    const auto result =
        normalized(tile.read(held + tile.column()), inverse, tile.widen_gain(raw_gain));
    tile.store_layer_input(result);
  }
  row.end();
}

// A thread has one vector of each stream in flight, so fewer streams need more threads. These are
// the most CTAs an SM with which nothing spills.
template <class T>
constexpr int min_generic_ctas(int streams, bool is_vectorized) {
  const int ctas = streams > 4 ? 2 : (streams > 2 ? 3 : 4) + (sizeof(T) == 2 && is_vectorized);
#if __CUDA_ARCH__ >= 1000
  return streams > 2 ? ctas - 1 : ctas;
#else
  return ctas;
#endif
}

// Up to kStreams streams of any width. A half-warp owns a part of the row, and a lane one vector of
// each of its K tiles. With a norm the parts are the slices, and one CTA has them all: a thread
// then needs nothing of another but the sum of squares.
//
// The mixes stay in shared memory, since those of eight streams would take 80 registers.
template <class T, int kStreams, bool kVectorized>
__global__ __launch_bounds__(
    kMaxThreads,
    min_generic_ctas<T>(kStreams,
                        kVectorized)) void generic_kernel(const __grid_constant__ KernelParams p) {
  using Tile = TileAccessor<T, kVectorColumns, kAnyWork, kStreams, kVectorized>;
  static_assert(kMaxSlices * kKTileLanes <= kMaxThreads);
  __shared__ typename Tile::TokenMixes mixes;
  __shared__ RowSquares::Shared shared;
  const int part = (blockIdx.x * blockDim.x + threadIdx.x) / kKTileLanes;
  const int begin = part * p.part_columns, lane = threadIdx.x % kKTileLanes;
  const Tile start(p, begin, lane * kVectorColumns);
  T* const held = ptx::dynamic_shared<T>() + begin;

  // The part's first 8 K tiles all start towards L2, so that the loop waits for memory only once.
  if (const Tile ahead(p, begin, lane * kStepColumns); ahead.is_in_part()) ahead.prefetch();
  ptx::pdl_wait_and_launch_dependents();
  start.stage_mixes(mixes);

  SliceSquares squares;
#pragma unroll 1
  for (Tile tile = start; tile.is_in_part(); tile.advance(kKTileColumns)) {
    const auto collapsed = tile.mix(tile.read_inputs(), mixes);
    if (tile.has(kNorm)) {
      squares.add(collapsed);
      if (p.holds_in_shared) store(held + tile.column(), collapsed);
    } else if (tile.has(kCollapse)) {
      tile.store_layer_input(collapsed);
    }
  }
  if (!start.has(kNorm)) return;

  const RowSquares row{shared, /*parts=*/1, count_slices(p.hidden)};
  row.publish(part, squares);
  const float inverse = inverse_rms(row.total(), p.hidden, p.config.norm_eps);
#pragma unroll 1
  for (Tile tile = start; tile.is_in_part(); tile.advance(kKTileColumns)) {
    const auto raw_gain = tile.read_gain();
    const auto collapsed =
        p.holds_in_shared ? load<kVectorColumns>(held + tile.column()) : tile.collapse_again(mixes);
    tile.store_layer_input(normalized(collapsed, inverse, tile.widen_gain(raw_gain)));
  }
}

}  // namespace slotmap::mhc::post_collapse
