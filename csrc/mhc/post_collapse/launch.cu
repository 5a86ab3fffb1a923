// Chooses one of this folder's kernels, and its grid. No choice here changes a result's bits.
#include <algorithm>
#include <utility>

#include "mhc/post_collapse/kernels.cuh"
#include "mhc/post_collapse/launch.h"
#include "mhc/quantize/launch.h"
#include "runtime/launch.h"
#include "runtime/streams.h"

namespace slotmap::mhc::post_collapse {
namespace {

constexpr int kMaxHeldBytes =
    47 * 1024;  // with the static share, under the 48 KB that need no opt-in

using Kernel = void (*)(KernelParams);

struct Kernels {
  std::array<Kernel, (kPost | kCollapse | kNorm | kFp8) + 1> vector, loop;  // by the Work mask
  std::array<Kernel, 3> generic, generic_scalar;  // for up to 2, 4 and 8 streams
};

template <class T, int kWork>
void add_collapses(Kernels& kernels) {
  kernels.vector[kWork] = vector_kernel<T, kWork>;
  kernels.vector[kWork | kNorm] = vector_norm_kernel<T, kWork | kNorm>;
  kernels.loop[kWork | kNorm] = loop_kernel<T, kWork | kNorm>;
}

template <class T>
Kernels list_kernels() {
  Kernels kernels{};
  kernels.vector[kPost] = vector_kernel<T, kPost>;
  add_collapses<T, kCollapse>(kernels);
  add_collapses<T, kPost | kCollapse>(kernels);
  if constexpr (std::is_same_v<T, bf16>) {
    add_collapses<T, kCollapse | kFp8>(kernels);
    add_collapses<T, kPost | kCollapse | kFp8>(kernels);
  }
  kernels.generic = {generic_kernel<T, 2, true>, generic_kernel<T, 4, true>,
                     generic_kernel<T, 8, true>};
  kernels.generic_scalar = {generic_kernel<T, 2, false>, generic_kernel<T, 4, false>,
                            generic_kernel<T, 8, false>};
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
  int ctas, part_columns, threads;  // `ctas` is of one token
  int held_bytes = 0;               // of dynamic shared memory
  int cluster = 1;
};

// For a CTA's collapse to wait for its norm; 0 if it does not fit.
int bytes_to_hold(const KernelParams& p, int columns) {
  const int bytes = round_up(columns, kLoopColumns) * size_of(p.dtype);
  return bytes <= kMaxHeldBytes ? bytes : 0;
}

// Whether CTAs of the full size would be enough, if a thread took this many columns.
bool fills_gpu(const KernelParams& p, int thread_columns, const Gpu& gpu) {
  return p.num_tokens * (p.hidden / thread_columns) >=
         tuning::kFullSizeCtasPerSm * gpu.num_sms * kMaxThreads;
}

// Even CTAs for a row's `threads`, as large as they can be once the GPU is full. Returns their
// number and their size.
std::pair<int, int> split_threads(const KernelParams& p, int threads, const Gpu& gpu) {
  const int ctas =
      ceil_div(threads, fills_gpu(p, kVectorColumns, gpu) ? kMaxThreads : kMaxThreads / 2);
  return {ctas, round_up(ceil_div(threads, ctas), kWarpSize)};
}

Choice choose_vector_grid(Kernel kernel, const KernelParams& p, const Gpu& gpu) {
  const auto [parts, threads] = split_threads(p, p.hidden / kVectorColumns, gpu);
  return {kernel, parts, threads * kVectorColumns, threads};
}

// A part of a row keeps at least a warp's worth of columns.
Choice choose_loop_grid(Kernel kernel, const KernelParams& p, const Gpu& gpu, int most_parts) {
  const int enough_ctas = tuning::enough_loop_ctas(gpu.num_sms);
  int parts = 1;
  while (parts < most_parts && p.num_tokens * parts < enough_ctas &&
         p.hidden / parts >= 2 * kWarpSize * kLoopColumns) {
    parts *= 2;
  }
  const int part_columns =
      k_tiles_per_slice(p.hidden) * kKTileColumns * count_slices(p.hidden) / parts;
  const int columns = std::min(part_columns, p.hidden), vectors = ceil_div(columns, kLoopColumns);
  const int threads = round_up(ceil_div(vectors, ceil_div(vectors, kMaxThreads)), kWarpSize);
  return {kernel, parts, part_columns, threads, bytes_to_hold(p, columns), parts};
}

Choice choose_generic(const Kernels& kernels, const KernelParams& p, const Gpu& gpu) {
  const auto& by_streams = p.hidden % kVectorColumns ? kernels.generic_scalar : kernels.generic;
  const Kernel kernel = by_streams[(p.num_streams > 2) + (p.num_streams > 4)];
  if (p.work & kNorm) {
    return {kernel, 1, k_tiles_per_slice(p.hidden) * kKTileColumns,
            count_slices(p.hidden) * kKTileLanes, bytes_to_hold(p, p.hidden)};
  }
  constexpr int kMost = tuning::kGenericPartKTiles;
  const int part_columns = (fills_gpu(p, kMost * kVectorColumns, gpu) ? kMost : 1) * kKTileColumns;
  const auto [ctas, threads] =
      split_threads(p, ceil_div(p.hidden, part_columns) * kKTileLanes, gpu);
  return {kernel, ctas, part_columns, threads};
}

Choice choose_kernel(const KernelParams& p, const StreamGuard& on) {
  const Gpu& gpu = on.gpu();
  const int pairs = count_slices(p.hidden) / 2;
  const auto most_parts = [&](Kernel kernel, size_t held_bytes) {
    const LaunchShape largest{
        .grid = kMaxParts, .block = kMaxThreads, .shared_bytes = held_bytes, .cluster = kMaxParts};
    return std::min(pairs, max_cluster_size(reinterpret_cast<const void*>(kernel), largest, on));
  };
  const Kernels& kernels = kKernels[static_cast<int>(p.dtype)];
  if (p.num_streams != kTunedStreams || p.hidden % kLoopColumns != 0 || (p.x && p.is_broadcast)) {
    return choose_generic(kernels, p, gpu);
  }
  const Kernel vector = kernels.vector[p.work], loop = kernels.loop[p.work];
  if (!(p.work & kNorm)) return choose_vector_grid(vector, p, gpu);

  const int part_columns = 2 * k_tiles_per_slice(p.hidden) * kKTileColumns;
  const int threads = part_columns / kVectorColumns;
  const bool fits_vectors = p.hidden == pairs * part_columns && threads <= kMaxThreads;
  // vector_norm_kernel must fit in one wave.
  const int64_t ctas_per_sm = ceil_div<int64_t>(p.num_tokens * pairs, gpu.num_sms);
  const bool is_small = p.num_tokens <= tuning::max_vector_norm_tokens(gpu.num_sms) &&
                        ctas_per_sm * threads <= kMinVectorCtas * kMaxThreads;
  if (fits_vectors && is_small && most_parts(vector, 0) == pairs) {
    return {vector, pairs, part_columns, threads, /*held_bytes=*/0, /*cluster=*/pairs};
  }
  const Choice choice = choose_loop_grid(loop, p, gpu, most_parts(loop, kMaxHeldBytes));
  const bool can_hold = choice.held_bytes > 0 || p.layer_input_dtype == p.dtype;
  return can_hold ? choice : choose_generic(kernels, p, gpu);
}

// The variant of the chosen kernel that also makes the FP8 copy, or null.
Kernel find_fp8_variant(const Choice& choice, const KernelParams& p) {
  const Kernels& kernels = kKernels[static_cast<int>(p.dtype)];
  const auto has_whole_warps = [&](int thread_columns) {
    const int warp_columns = kWarpSize * thread_columns;
    return p.hidden % warp_columns == 0 && choice.part_columns % warp_columns == 0;
  };
  if (choice.kernel == kernels.vector[p.work] && has_whole_warps(kVectorColumns)) {
    return kernels.vector[p.work | kFp8];
  }
  if (choice.kernel == kernels.loop[p.work] && has_whole_warps(kLoopColumns)) {
    return kernels.loop[p.work | kFp8];
  }
  return nullptr;
}

bool gains_from_prefetch(const KernelParams& p) {
  return p.num_tokens * p.hidden * size_of(p.dtype) <= tuning::kSmallBatchPrefetchBytes ||
         !p.evicts_first;
}

}  // namespace

void load_kernels() {
  const auto load_all = [](const auto& kernels) {
    for (const Kernel kernel : kernels) {
      if (kernel) slotmap::load(kernel);
    }
  };
  for (const auto& [vector, loop, generic, generic_scalar] : kKernels) {
    load_all(vector), load_all(loop), load_all(generic), load_all(generic_scalar);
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
  const bool has_fp8 = p.fp8.values && (p.work & kCollapse);
  const Kernel with_fp8 = has_fp8 ? find_fp8_variant(choice, p) : nullptr;

  constexpr int64_t kMaxGridRows = 65535;
  for (p.first_token = 0; p.first_token < p.num_tokens; p.first_token += kMaxGridRows) {
    const LaunchShape shape{
        .grid = dim3(choice.ctas, std::min(p.num_tokens - p.first_token, kMaxGridRows)),
        .block = dim3(choice.threads),
        .shared_bytes = size_t(choice.held_bytes),
        .cluster = dim3(choice.cluster)};
    slotmap::launch(with_fp8 ? with_fp8 : choice.kernel, shape, on, p);
  }
  if (has_fp8 && !with_fp8) quantize::launch(params, on);
}

}  // namespace slotmap::mhc::post_collapse
