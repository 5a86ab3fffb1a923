// The second pass over memory: back through the collapse, the projection and post at once.
// Grid: (parts of a row, token splits).
//
// A CTA owns a few columns of every stream, and tiles of 16 tokens stream past. So the weights'
// gradients, which are sums over tokens, stay in its registers. Every warp takes two roles in turn:
// two tokens in the elementwise step, and some columns of all 16 on the tensor cores. While the
// first has tile t, the second finishes tile t - 1 and prepares tile t + 1, so one barrier a tile
// is enough.
#pragma once

#include "mhc/backward/elementwise.cuh"
#include "mhc/backward/prefetcher.cuh"
#include "mhc/backward/products.cuh"

namespace slotmap::mhc::backward {

template <class Cta>
__global__ __launch_bounds__(kColumnThreads, Cta::kCtasPerSm) void columns_kernel(
    const __grid_constant__ KernelParams p) {
  const Cta cta{{}, p, *ptx::dynamic_shared<typename Cta::Shared>()};
  Prefetcher prefetcher(cta);
  Elementwise elementwise(cta);
  Products products(cta);
  if (cta.has(kFlat)) products.prefetch_weights();
  // One tile ahead, or two of the smaller tiles without post. A further one costs 7%.
  if (!cta.has(kPost)) prefetcher.prefetch_next();
  ptx::pdl_wait_and_launch_dependents();
  cta.request_terms(0);
  elementwise.start();
  if (cta.has(kFlat)) products.load_weights();

  const int tiles = cta.count_tiles();
  const auto meet_before = [&](int tile) {
    ptx::cp_async_wait<0>();
    ptx::named_barrier_sync(kColumnThreads);
    if (tile + 2 < tiles) cta.request_terms(tile + 2);
    prefetcher.prefetch_next();
  };
  // Warps w and w + 4 share a scheduler. They meet the others at opposite points of the loop, so
  // one's arithmetic fills the other's waits for the tensor cores.
  const int lead = __shfl_sync(kFullMask, threadIdx.x / (kColumnThreads / 2), 0);
#pragma unroll 1
  for (int tile = -1 - lead; tile + lead <= tiles; ++tile) {
    if (!lead) meet_before(tile);
    if (unsigned(tile) < tiles) elementwise.run(tile);
    if (lead) meet_before(tile + 1);
    if (cta.has(kFn) && tile + lead >= 1) products.add_fn_grad(tile + lead - 1);
    if (cta.has(kFlat) && tile + lead + 1 < tiles) products.make_flat_grad(tile + lead + 1);
  }

  if (cta.has(kFn)) products.store_fn_grad();
  if (cta.has(kCollapse) && p.partials.norm_weight) elementwise.store_gain_grad();
}

}  // namespace slotmap::mhc::backward
