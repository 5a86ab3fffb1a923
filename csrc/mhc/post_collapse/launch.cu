// Chooses one of this folder's kernels, and its grid. No choice here changes a result's bits.
#include <algorithm>

#include "mhc/post_collapse/kernels.cuh"
#include "mhc/post_collapse/launch.h"
#include "runtime/launch.h"
#include "runtime/streams.h"

namespace slotmap::mhc::post_collapse {
namespace {

constexpr int kMaxHeldBytes = 47 * 1024;  // with RowSquares, under the 48 KB that need no opt-in

using Kernel = void (*)(KernelParams);

// Indexed by the Work mask.
struct Kernels {
  std::array<Kernel, (kPost | kCollapse | kNorm) + 1> vector, loop;
};

template <class T>
Kernels list_kernels() {
  Kernels kernels{};
  kernels.vector[kPost] = vector_kernel<T, kPost>;
  kernels.vector[kCollapse] = vector_kernel<T, kCollapse>;
  kernels.vector[kCollapse | kNorm] = vector_norm_kernel<T, kCollapse | kNorm>;
  kernels.vector[kPost | kCollapse] = vector_kernel<T, kPost | kCollapse>;
  kernels.vector[kPost | kCollapse | kNorm] = vector_norm_kernel<T, kPost | kCollapse | kNorm>;
  kernels.loop[kCollapse | kNorm] = loop_kernel<T, kCollapse | kNorm>;
  kernels.loop[kPost | kCollapse | kNorm] = loop_kernel<T, kPost | kCollapse | kNorm>;
  kernels.loop[kAnyWork] = loop_kernel<T, kAnyWork>;
  return kernels;
}

// Indexed by the DType.
const Kernels kKernels[] = {list_kernels<bf16>(), list_kernels<fp16>(), list_kernels<float>()};

int work_of(const Params& params) {
  const int post = params.x ? kPost : 0;
  if (params.collapse == Collapse::kNone) return post;
  return post | kCollapse | (params.norm_weight.data ? kNorm : 0);
}

struct Choice {
  Kernel kernel;
  int parts, part_columns, threads;
  int held_bytes = 0;  // of dynamic shared memory
};

// Without a norm: even parts, as large as a CTA can take once the GPU is full.
Choice choose_vector_grid(Kernel kernel, const KernelParams& p, const Gpu& gpu) {
  const int vectors = p.hidden / kVectorColumns;
  const bool fills_gpu =
      p.num_tokens * vectors >= tuning::kFullSizeCtasPerSm * gpu.num_sms * kMaxThreads;
  const int parts = ceil_div(vectors, fills_gpu ? kMaxThreads : kMaxThreads / 2);
  const int threads = round_up(ceil_div(vectors, parts), kWarpSize);
  return {kernel, parts, threads * kVectorColumns, threads};
}

// A part of a row keeps at least a warp's worth of columns.
Choice choose_loop_grid(Kernel kernel, const KernelParams& p, const Gpu& gpu, int most_parts) {
  const bool has_norm = p.work & kNorm;
  const int enough_ctas = tuning::enough_loop_ctas(gpu.num_sms);
  int parts = 1;
  while (parts < most_parts && p.num_tokens * parts < enough_ctas &&
         p.hidden / parts >= 2 * kWarpSize * kLoopColumns) {
    parts *= 2;
  }
  const int part_columns =
      k_tiles_per_slice(p.hidden) * kKTileColumns * count_slices(p.hidden) / parts;
  const int vectors = ceil_div(std::min(part_columns, p.hidden), kLoopColumns);
  const int threads = round_up(ceil_div(vectors, ceil_div(vectors, kMaxThreads)), kWarpSize);
  const int bytes = vectors * kLoopColumns * size_of(p.dtype);
  return {kernel, parts, part_columns, threads, has_norm && bytes <= kMaxHeldBytes ? bytes : 0};
}

Choice choose_kernel(const KernelParams& p, const StreamGuard& on) {
  const Gpu& gpu = on.gpu();
  const int pairs = count_slices(p.hidden) / 2;
  const auto most_parts = [&](Kernel kernel, size_t held_bytes) {
    if (!(p.work & kNorm)) return pairs;
    const LaunchShape largest{
        .grid = kMaxParts, .block = kMaxThreads, .shared_bytes = held_bytes, .cluster = kMaxParts};
    return std::min(pairs, max_cluster_size(reinterpret_cast<const void*>(kernel), largest, on));
  };
  const auto& [vector, loop] = kKernels[static_cast<int>(p.dtype)];
  if (p.num_streams != kTunedStreams || p.hidden % kLoopColumns != 0) {
    return choose_loop_grid(loop[kAnyWork], p, gpu, most_parts(loop[kAnyWork], kMaxHeldBytes));
  }
  if (!(p.work & kNorm)) return choose_vector_grid(vector[p.work], p, gpu);

  const int part_columns = 2 * k_tiles_per_slice(p.hidden) * kKTileColumns;
  const int threads = part_columns / kVectorColumns;
  const bool fits_vectors = p.hidden == pairs * part_columns && threads <= kMaxThreads;
  // vector_norm_kernel must fit in one wave.
  const int64_t ctas_per_sm = ceil_div<int64_t>(p.num_tokens * pairs, gpu.num_sms);
  const bool is_small = p.num_tokens <= tuning::max_vector_norm_tokens(gpu.num_sms) &&
                        ctas_per_sm * threads <= kMinVectorCtas * kMaxThreads;
  if (fits_vectors && is_small && most_parts(vector[p.work], 0) == pairs) {
    return {vector[p.work], pairs, part_columns, threads};
  }
  return choose_loop_grid(loop[p.work], p, gpu, most_parts(loop[p.work], kMaxHeldBytes));
}

bool gains_from_prefetch(const KernelParams& p) {
  return p.num_tokens * p.hidden * size_of(p.dtype) <= tuning::kSmallBatchPrefetchBytes ||
         !p.evicts_first;
}

}  // namespace

void load_kernels() {
  for (const auto& [vector, loop] : kKernels) {
    for (const auto& by_work : {vector, loop}) {
      for (const Kernel kernel : by_work) {
        if (kernel) slotmap::load(kernel);
      }
    }
  }
}

void launch(const Params& params, const StreamGuard& on) {
  KernelParams p{params};
  p.work = work_of(params);
  const Choice choice = choose_kernel(p, on);
  p.part_columns = choice.part_columns;
  p.holds_in_shared = choice.held_bytes > 0;
  p.evicts_first = evicts_inputs_first(params, on.gpu());
  p.prefetches = gains_from_prefetch(p);

  constexpr int64_t kMaxGridRows = 65535;
  for (p.first_token = 0; p.first_token < p.num_tokens; p.first_token += kMaxGridRows) {
    const LaunchShape shape{
        .grid = dim3(choice.parts, std::min(p.num_tokens - p.first_token, kMaxGridRows)),
        .block = dim3(choice.threads),
        .shared_bytes = size_t(choice.held_bytes),
        .cluster = dim3(p.work & kNorm ? choice.parts : 1)};
    slotmap::launch(choice.kernel, shape, on, p);
  }
}

}  // namespace slotmap::mhc::post_collapse
