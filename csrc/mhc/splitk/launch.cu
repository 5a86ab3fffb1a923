// Chooses the split-K kernels, their grids and the passes. A token's shape alone decides between
// the two GEMM kernels, and no other choice here changes a result's bits.
#include <algorithm>

#include "mhc/quantize/launch.h"
#include "mhc/splitk/gemm.cuh"
#include "mhc/splitk/generic_gemm.cuh"
#include "mhc/splitk/reduce_collapse.cuh"
#include "runtime/launch.h"
#include "runtime/once_per_gpu.h"
#include "runtime/streams.h"

namespace slotmap::mhc::splitk {
namespace {

using Kernel = void (*)(GemmParams);
using CollapseKernel = void (*)(CollapseParams);

struct FusableVariant {
  Kernel kernel;
  CollapseKernel collapse, collapse_fp8;  // the second is null but for bf16
  size_t stage_bytes;
  int max_stages;

  size_t shared_bytes(int num_stages) const {
    return 2 * sizeof(TileStats) + num_stages * stage_bytes;
  }
  int most_stages(const Gpu& gpu) const {
    return shared_bytes(max_stages) <= gpu.most_shared_bytes() ? max_stages : kShortPipeline;
  }
};

template <class T, int kSteps>
FusableVariant fusable_variant() {
  constexpr size_t kStageBytes = sizeof(Stage<T, kSteps>);
  static_assert(2 * sizeof(TileStats) + kShortPipeline * kStageBytes <= kSharedBytesOnAnyGpu);
  CollapseKernel collapse_fp8 = nullptr;
  if constexpr (std::is_same_v<T, bf16>) collapse_fp8 = reduce_collapse_kernel<T, kSteps, true>;
  return {gemm_kernel<T, kSteps>, reduce_collapse_kernel<T, kSteps, false>, collapse_fp8,
          kStageBytes, GemmCta<T, kSteps>::kMaxStages};
}

// By the K steps in a K split, from the fewest up.
template <class T>
auto fusable_variants() {
  return []<int... kIndex>(std::integer_sequence<int, kIndex...>) {
    return std::array{fusable_variant<T, kMinSliceKTiles + kIndex>()...};
  }(std::make_integer_sequence<int, kMaxSliceKTiles - kMinSliceKTiles + 1>());
}

// By the DType.
const std::array kFusableVariants{fusable_variants<bf16>(), fusable_variants<fp16>(),
                                  fusable_variants<float>()};

// By the width of a load, from the narrowest up.
template <class T>
std::array<Kernel, 3> generic_kernels() {
  return {generic_gemm_kernel<T, 1>, generic_gemm_kernel<T, 4>, generic_gemm_kernel<T, 8>};
}

// By the DType.
const std::array kGenericKernels{generic_kernels<bf16>(), generic_kernels<fp16>(),
                                 generic_kernels<float>()};

const FusableVariant& variant_for(const Params& params) {
  return kFusableVariants[static_cast<int>(params.dtype)]
                         [k_tiles_per_slice(params.hidden) - kMinSliceKTiles];
}

int count_k_splits(const Params& params) {
  const int split_columns = k_tiles_per_slice(params.hidden) * kStepColumns;
  return is_fusable(params) ? ceil_div(params.hidden, split_columns)
                            : ceil_div(params.projection_size, kGenericSplitColumns);
}

bool is_narrow(const Params& params) { return params.num_streams <= kTunedStreams; }

int stride(const Params& params) {
  return Partials::stride_for(is_narrow(params) ? kTunedStreams : kMaxStreams);
}

// Unused shared memory, of a size that keeps a kernel to so many CTAs an SM.
size_t occupancy_limit_bytes(int ctas_per_sm, const Gpu& gpu) {
  return gpu.shared_bytes_per_sm / (ctas_per_sm + 1);
}

void reserve_shared_memory(const Gpu& gpu) {
  static OncePerGpu<bool> reserved;
  reserved.get(gpu, [&] {
    for (const auto& by_steps : kFusableVariants) {
      for (const FusableVariant& variant : by_steps) {
        slotmap::load(variant.kernel, variant.shared_bytes(variant.most_stages(gpu)));
        for (const CollapseKernel kernel : {variant.collapse, variant.collapse_fp8}) {
          if (kernel) slotmap::load(kernel, occupancy_limit_bytes(1, gpu));
        }
      }
    }
    return true;
  });
}

void launch_fusable_gemm(GemmParams p, int most_sms, const StreamGuard& on) {
  const Gpu& gpu = on.gpu();
  reserve_shared_memory(gpu);
  const int steps = k_tiles_per_slice(p.hidden), k_splits = p.partials.k_splits;
  const FusableVariant& variant = variant_for(p);
  const int tiles = ceil_div(p.partials.num_tokens, kTileTokens);
  const int blocks = ceil_div(p.num_mixes, kBlockMixes);
  const int fewest = count_token_splits(tiles, most_sms / k_splits);
  // The token splits of one K split load the same weights at once, which is faster on neighbouring
  // SMs. So they launch as clusters of two, which exchange nothing. The last may then have no tile.
  const bool fits_pairs = fewest > 1 && round_up(fewest, 2) * k_splits <= most_sms;
  const LaunchShape largest{.grid = 2,
                            .block = dim3((steps + kTileBlocks * kTunedStreams) * kWarpSize),
                            .shared_bytes = variant.shared_bytes(variant.most_stages(gpu)),
                            .cluster = 2};
  const int cluster =
      fits_pairs ? max_cluster_size(reinterpret_cast<const void*>(variant.kernel), largest, on) : 1;
  const int token_splits = round_up(fewest, cluster), rounds = ceil_div(tiles, token_splits);
  p.num_stages = rounds == 1 ? kShortPipeline : variant.most_stages(gpu);
  slotmap::launch(variant.kernel,
                  {.grid = dim3(k_splits, token_splits),
                   .block = dim3((steps + blocks * kTunedStreams) * kWarpSize),
                   .shared_bytes = variant.shared_bytes(std::min(p.num_stages, rounds)),
                   .cluster = dim3(1, cluster)},
                  on, p);
}

void launch_generic_gemm(const GemmParams& p, int most_sms, const StreamGuard& on) {
  const int k_splits = p.partials.k_splits, groups = ceil_div(p.num_mixes, kTileMixes);
  const int tiles = ceil_div(p.partials.num_tokens, kTileTokens);
  slotmap::launch(
      kGenericKernels[static_cast<int>(p.dtype)]
                     [(p.projection_size % 4 == 0) + (p.projection_size % 8 == 0)],
      {.grid = dim3(k_splits, count_token_splits(tiles, most_sms / (k_splits * groups)), groups),
       .block = kGenericThreads},
      on, p);
}

}  // namespace

void load_kernels(const StreamGuard& on) {
  reserve_shared_memory(on.gpu());
  for (const auto& by_shape : kGenericKernels) {
    for (const Kernel kernel : by_shape) slotmap::load(kernel);
  }
  slotmap::load(reduce_kernel<kTunedStreams>);
  slotmap::load(reduce_kernel<kMaxStreams>);
}

int64_t workspace_limit(const Params& params) {
  return tuning::workspace_bytes(params.num_tokens * params.projection_size *
                                 size_of(params.dtype));
}

// The passes are even, and as few as the room allows. Each indexes its partial sums with an int.
int64_t tokens_per_pass(const Params& params, int64_t room_bytes) {
  const int64_t floats = std::min<int64_t>(room_bytes / sizeof(float), INT32_MAX);
  const int64_t most = std::min(floats / (count_k_splits(params) * stride(params)), kMaxPassTokens);
  return ceil_div(params.num_tokens, ceil_div(params.num_tokens, most));
}

int64_t workspace_floats(const Params& params) {
  return tokens_per_pass(params, workspace_limit(params)) * count_k_splits(params) * stride(params);
}

Partials launch_gemm(const Params& params, float* workspace, int most_sms, const StreamGuard& on) {
  Partials partials{workspace, static_cast<int>(params.num_tokens), count_k_splits(params),
                    stride(params)};
  partials.pitch = partials.k_splits * partials.stride;
  if (!workspace) {
    static_assert(
        Partials::stride_for(kTunedStreams) * sizeof(float) <= kKTileColumns * sizeof(bf16),
        "a K split's partial sums must fit in its own columns of the layer input");
    partials.data = static_cast<float*>(params.layer_input);
    partials.pitch = params.hidden * size_of(params.layer_input_dtype) / sizeof(float);
  }
  const GemmParams p{params, partials};
  is_fusable(params) ? launch_fusable_gemm(p, most_sms, on) : launch_generic_gemm(p, most_sms, on);
  return p.partials;
}

void launch_reduce(const Params& params, const Partials& partials, bool is_last,
                   const StreamGuard& on) {
  const int warps = std::min(partials.num_tokens, kReduceWarps);
  slotmap::launch(
      is_narrow(params) ? reduce_kernel<kTunedStreams> : reduce_kernel<kMaxStreams>,
      {.grid = dim3(ceil_div(partials.num_tokens, warps)), .block = dim3(warps * kWarpSize)}, on,
      ReduceParams{params, partials, /*launches_dependents=*/!is_last});
}

void launch_reduce_collapse(const Params& params, const Partials& partials, MixStore mixes,
                            const StreamGuard& on) {
  const int ctas_per_sm = ceil_div(partials.num_tokens, on.gpu().num_sms);
  const int collapse_warps = count_slices(params.hidden) * kKTileLanes / kWarpSize;
  CollapseParams p{
      {params.after_post(), partials, /*launches_dependents=*/mixes != MixStore::kLast}};
  p.threads = (1 + collapse_warps) * kWarpSize;
  p.stores_mixes = mixes != MixStore::kOnSideStream;
  p.reserves_scheduler = p.stores_mixes && ctas_per_sm == 1;
  if (!p.stores_mixes) p.stats = nullptr;
  const FusableVariant& variant = variant_for(params);
  const bool fuses_fp8 =
      params.fp8.values && variant.collapse_fp8 && has_full_slices(params.hidden);
  slotmap::launch(
      fuses_fp8 ? variant.collapse_fp8 : variant.collapse,
      {.grid = dim3(partials.num_tokens),
       .block = dim3(p.reserves_scheduler ? count_warps_with_gaps(collapse_warps) * kWarpSize
                                          : p.threads),
       .shared_bytes = ctas_per_sm <= tuning::kMaxLimitedCtasPerSm
                           ? occupancy_limit_bytes(ctas_per_sm, on.gpu())
                           : 0},
      on, p);
  if (params.fp8.values && !fuses_fp8) quantize::launch(params, on);
}

}  // namespace slotmap::mhc::splitk
