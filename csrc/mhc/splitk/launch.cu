// Chooses the projection's kernels, their grids and its passes. Only the shape of a token decides
// between spans and segments, and no other choice here changes a result's bits.
#include <algorithm>

#include "mhc/splitk/gemm.cuh"
#include "mhc/splitk/generic_gemm.cuh"
#include "mhc/splitk/reduce_collapse.cuh"
#include "runtime/launch.h"
#include "runtime/once_per_gpu.h"
#include "runtime/streams.h"

namespace slotmap::mhc::splitk {
namespace {

using Kernel = void (*)(PassParams);

struct SpanVariant {
  Kernel kernel;
  void (*collapse)(CollapseParams);
  size_t stage_bytes;
  int deep_ring;

  size_t shared_bytes(int depth) const { return 2 * sizeof(TileStats) + depth * stage_bytes; }
  int deepest_ring(const Gpu& gpu) const {
    return shared_bytes(deep_ring) <= gpu.most_shared_bytes() ? deep_ring : kShallowRing;
  }
};

template <class T, int kSteps>
SpanVariant span_variant() {
  constexpr size_t kStageBytes = sizeof(Stage<T, kSteps>);
  static_assert(2 * sizeof(TileStats) + kShallowRing * kStageBytes <= kPortableSharedBytes);
  return {span_kernel<T, kSteps>, collapse_kernel<T, kSteps>, kStageBytes,
          SpanCta<T, kSteps>::kDeepRing};
}

// By the steps in a span, from the fewest up.
template <class T>
auto span_variants() {
  return []<int... kIndex>(std::integer_sequence<int, kIndex...>) {
    return std::array{span_variant<T, kMinSliceChunks + kIndex>()...};
  }(std::make_integer_sequence<int, kMaxSliceChunks - kMinSliceChunks + 1>());
}

// By the DType.
const std::array kSpanVariants{span_variants<bf16>(), span_variants<fp16>(),
                               span_variants<float>()};

// By the DType, and then by whether a row is whole vectors.
const Kernel kSegmentKernels[][2] = {{segment_kernel<bf16, false>, segment_kernel<bf16, true>},
                                     {segment_kernel<fp16, false>, segment_kernel<fp16, true>},
                                     {segment_kernel<float, false>, segment_kernel<float, true>}};

const SpanVariant& variant_for(const Params& params) {
  return kSpanVariants[static_cast<int>(params.dtype)]
                      [chunks_per_slice(params.hidden) - kMinSliceChunks];
}

int count_pieces(const Params& params) {
  const int span_columns = chunks_per_slice(params.hidden) * kStepColumns;
  return is_sliced(params) ? ceil_div(params.hidden, span_columns)
                           : ceil_div(params.projection_size, kSegmentColumns);
}

bool is_narrow(const Params& params) { return params.num_streams <= kTunedStreams; }

int stride(const Params& params) {
  return Partials::stride_for(is_narrow(params) ? kTunedStreams : kMaxStreams);
}

// Shared memory that keeps a kernel to so many CTAs an SM. One that starts early would pile up on
// the few SMs that are idle then, and wait for their share of L2's bandwidth.
size_t ballast_bytes(int ctas_per_sm, const Gpu& gpu) {
  return gpu.shared_bytes_per_sm / (ctas_per_sm + 1);
}

void reserve_shared_memory(const Gpu& gpu) {
  static OncePerGpu<bool> reserved;
  reserved.get(gpu, [&] {
    for (const auto& by_steps : kSpanVariants) {
      for (const SpanVariant& variant : by_steps) {
        slotmap::load(variant.kernel, variant.shared_bytes(variant.deepest_ring(gpu)));
        slotmap::load(variant.collapse, ballast_bytes(1, gpu));
      }
    }
    return true;
  });
}

void launch_spans(PassParams p, int most_sms, const StreamGuard& on) {
  const Gpu& gpu = on.gpu();
  reserve_shared_memory(gpu);
  const int steps = chunks_per_slice(p.hidden), spans = p.partials.num_pieces;
  const SpanVariant& variant = variant_for(p);
  const int tiles = ceil_div(p.partials.num_tokens, kTileTokens);
  const int blocks = ceil_div(p.num_mixes, kBlockMixes);
  const int fewest = count_shares(tiles, most_sms / spans);
  // A span's shares load the same weights at once, which is faster on neighbouring SMs. So they go
  // in pairs, as clusters that exchange nothing. The last share may then have no tile.
  const bool fits_pairs = fewest > 1 && round_up(fewest, 2) * spans <= most_sms;
  const LaunchShape largest{.grid = 2,
                            .block = dim3((steps + kTileBlocks * kTunedStreams) * kWarpSize),
                            .shared_bytes = variant.shared_bytes(variant.deepest_ring(gpu)),
                            .cluster = 2};
  const int cluster =
      fits_pairs ? max_cluster_size(reinterpret_cast<const void*>(variant.kernel), largest, on) : 1;
  const int shares = round_up(fewest, cluster), rounds = ceil_div(tiles, shares);
  p.depth = rounds == 1 ? kShallowRing : variant.deepest_ring(gpu);
  slotmap::launch(variant.kernel,
                  {.grid = dim3(spans, shares),
                   .block = dim3((steps + blocks * kTunedStreams) * kWarpSize),
                   .shared_bytes = variant.shared_bytes(std::min(p.depth, rounds)),
                   .cluster = dim3(1, cluster)},
                  on, p);
}

void launch_segments(const PassParams& p, int most_sms, const StreamGuard& on) {
  const int segments = p.partials.num_pieces, groups = ceil_div(p.num_mixes, kTileMixes);
  const int tiles = ceil_div(p.partials.num_tokens, kTileTokens);
  slotmap::launch(
      kSegmentKernels[static_cast<int>(p.dtype)][p.projection_size % kLaneColumns == 0],
      {.grid = dim3(segments, count_shares(tiles, most_sms / (segments * groups)), groups),
       .block = kSegmentThreads},
      on, p);
}

}  // namespace

void load_kernels(const StreamGuard& on) {
  reserve_shared_memory(on.gpu());
  for (const auto& by_shape : kSegmentKernels) {
    for (const Kernel kernel : by_shape) slotmap::load(kernel);
  }
  slotmap::load(finish_kernel<kTunedStreams>);
  slotmap::load(finish_kernel<kMaxStreams>);
}

bool can_fuse(const Params& params) { return is_sliced(params); }

// Scratch memory stays under 1% of the input plus 1 MB, so a large batch takes a few even passes.
int64_t tokens_per_pass(const Params& params) {
  const int64_t input_bytes = params.num_tokens * params.projection_size * size_of(params.dtype);
  const int64_t budget = input_bytes / 100 + 999'000;
  const int64_t most = budget / (count_pieces(params) * stride(params) * int64_t{sizeof(float)});
  return ceil_div(params.num_tokens, ceil_div(params.num_tokens, std::min(most, kMaxPassTokens)));
}

int64_t scratch_floats(const Params& params) {
  return tokens_per_pass(params) * count_pieces(params) * stride(params);
}

Partials launch_partials(const Params& params, float* scratch, int most_sms,
                         const StreamGuard& on) {
  Partials partials{scratch, static_cast<int>(params.num_tokens), count_pieces(params),
                    stride(params)};
  partials.pitch = partials.num_pieces * partials.stride;
  if (!scratch) {
    static_assert(
        Partials::stride_for(kTunedStreams) * sizeof(float) <= kChunkColumns * sizeof(bf16),
        "a piece must fit in the columns that it is of");
    partials.data = static_cast<float*>(params.layer_input);
    partials.pitch = params.hidden * size_of(params.dtype) / sizeof(float);
  }
  const PassParams p{params, partials};
  is_sliced(params) ? launch_spans(p, most_sms, on) : launch_segments(p, most_sms, on);
  return p.partials;
}

void launch_finish(const Params& params, const Partials& partials, bool is_last,
                   const StreamGuard& on) {
  const int warps = std::min(partials.num_tokens, kFinishWarps);
  slotmap::launch(
      is_narrow(params) ? finish_kernel<kTunedStreams> : finish_kernel<kMaxStreams>,
      {.grid = dim3(ceil_div(partials.num_tokens, warps)), .block = dim3(warps * kWarpSize)}, on,
      FinishParams{params, partials, /*releases=*/!is_last});
}

void launch_collapse(const Params& params, const Partials& partials, Mixes mixes,
                     const StreamGuard& on) {
  const int ctas_per_sm = ceil_div(partials.num_tokens, on.gpu().num_sms);
  const int collapse_warps = count_slices(params.hidden) * kLeaves / kWarpSize;
  CollapseParams p{{params.after_post(), partials, /*releases=*/mixes != Mixes::kLast}};
  p.threads = (1 + collapse_warps) * kWarpSize;
  p.finishes = mixes != Mixes::kElsewhere;
  p.is_spaced = p.finishes && ctas_per_sm == 1;
  if (!p.finishes) p.stats = nullptr;
  slotmap::launch(
      variant_for(params).collapse,
      {.grid = dim3(partials.num_tokens),
       .block = dim3(p.is_spaced ? count_spaced_warps(collapse_warps) * kWarpSize : p.threads),
       .shared_bytes = ctas_per_sm <= 2 ? ballast_bytes(ctas_per_sm, on.gpu()) : 0},
      on, p);
}

}  // namespace slotmap::mhc::splitk
