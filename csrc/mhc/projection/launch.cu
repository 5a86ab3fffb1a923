// Chooses the projection's kernels, their grids and its passes. Only the shape of a token decides
// between slices and segments, and no other choice here changes a result's bits.
#include <algorithm>

#include "mhc/projection/finish.cuh"
#include "mhc/projection/segment.cuh"
#include "mhc/projection/slice.cuh"
#include "runtime/launch.h"
#include "runtime/once_per_gpu.h"

namespace slotmap::mhc::projection {
namespace {

// A kernel that makes the partial statistics.
struct Variant {
  void (*kernel)(PassParams);
  DType dtype;
  int max_chunks, blocks = kTileBlocks, ctas_per_sm = 1;
  size_t shared_bytes = 0;

  int resident_ctas(const Gpu& gpu) const { return gpu.resident_ctas(ctas_per_sm, shared_bytes); }
  int groups(const Params& params) const {
    return ceil_div(params.num_mixes, blocks * kBlockMixes);
  }
};

template <class T, int kChunks, int kBlocks = kTileBlocks>
Variant slices() {
  using Cta = SliceCta<T, kChunks, kBlocks>;
  static_assert(sizeof(typename Cta::Shared) <= kPortableSharedBytes);
  return {slice_kernel<Cta>, kDTypeOf<T>,     kChunks,
          kBlocks,           Cta::kCtasPerSm, sizeof(typename Cta::Shared)};
}

const Variant kSliceVariants[] = {
    slices<bf16, 5, 1>(),
    slices<bf16, kMaxSliceChunks, 1>(),
    slices<bf16, 5>(),
    slices<bf16, kMaxSliceChunks>(),
    slices<fp16, 5>(),
    slices<fp16, kMaxSliceChunks>(),
    slices<float, kMinSliceChunks>(),
    slices<float, 5>(),
    slices<float, kMaxSliceChunks>(),
};

Variant segments(DType dtype, bool is_whole) {
  Variant variant;
  with_type(dtype, [&]<class T>(T) {
    variant = {is_whole ? segment_kernel<T, true> : segment_kernel<T, false>, dtype};
  });
  return variant;
}

int count_pieces(const Params& params) {
  if (!is_sliced(params)) return ceil_div(params.projection_size, kSegmentColumns);
  return ceil_div(params.hidden / kChunkColumns, chunks_per_slice(params.hidden));
}

bool is_narrow(const Params& params) { return params.num_streams <= kTunedStreams; }

int stride(const Params& params) {
  return Partials::stride_for(is_narrow(params) ? kTunedStreams : kMaxStreams);
}

// A small batch waits for the weights, which three times the CTAs load three times as fast. Each
// of the three reads the residual, so none may store it: the call could be in place.
Variant choose_variant(const PassParams& p, const Gpu& gpu) {
  if (!is_sliced(p)) return segments(p.dtype, p.projection_size % kLaneColumns == 0);
  const int tiles = ceil_div(p.partials.num_tokens, kTileTokens);
  return *std::ranges::find_if(kSliceVariants, [&](const Variant& variant) {
    const int ctas = tiles * p.partials.num_pieces * variant.groups(p);
    const bool is_one_wave = ctas <= variant.resident_ctas(gpu);
    return variant.dtype == p.dtype && chunks_per_slice(p.hidden) <= variant.max_chunks &&
           (variant.blocks == kTileBlocks || (is_one_wave && !(p.x && p.new_residual)));
  });
}

void reserve_shared_memory(const Gpu& gpu) {
  static OncePerGpu<bool> reserved;
  reserved.get(gpu, [] {
    for (const Variant& variant : kSliceVariants)
      slotmap::load(variant.kernel, variant.shared_bytes);
    return true;
  });
}

void launch_partials(const PassParams& p, const StreamGuard& on) {
  reserve_shared_memory(on.gpu());
  const Variant variant = choose_variant(p, on.gpu());
  const int pieces = p.partials.num_pieces, groups = variant.groups(p);
  const int tiles = ceil_div(p.partials.num_tokens, kTileTokens);
  // One wave: each further CTA would load its weights again. Leaving a few SMs free makes a
  // middling batch up to a fifth faster.
  const int ctas = variant.resident_ctas(on.gpu()) * 11 / 12;
  const int shares = variant.blocks == 1 ? tiles : std::clamp(ctas / (pieces * groups), 1, tiles);
  slotmap::launch(variant.kernel,
                  {.grid = dim3(pieces, shares, groups),
                   .block = kThreads,
                   .shared_bytes = variant.shared_bytes},
                  on, p);
}

template <int kLanes>
void launch_finish(const PassParams& p, const StreamGuard& on) {
  const int ctas = ceil_div(p.partials.num_tokens, kFinishTokens<kLanes>);
  slotmap::launch(finish_kernel<kLanes>, {.grid = dim3(ctas), .block = kThreads}, on, p);
}

void launch_finish(const PassParams& p, const StreamGuard& on) {
  is_narrow(p) ? launch_finish<kTunedStreams>(p, on) : launch_finish<kMaxStreams>(p, on);
}

// Scratch memory stays under 1% of the input plus 1 MB, so a large batch takes a few even passes.
int64_t tokens_per_pass(const Params& params) {
  const int64_t input_bytes = params.num_tokens * params.projection_size * size_of(params.dtype);
  const int64_t budget = input_bytes / 100 + 999'000;
  const int64_t most = budget / (count_pieces(params) * stride(params) * int64_t{sizeof(float)});
  return ceil_div(params.num_tokens, ceil_div(params.num_tokens, most));
}

PassParams describe_pass(const Params& params, float* scratch, int64_t first_token) {
  const int num_tokens = std::min(params.num_tokens - first_token, tokens_per_pass(params));
  return {params, {scratch, first_token, num_tokens, count_pieces(params), stride(params)}};
}

}  // namespace

void load_kernels(const StreamGuard& on) {
  reserve_shared_memory(on.gpu());
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16, DType::kFloat32}) {
    for (const bool is_whole : {false, true}) slotmap::load(segments(dtype, is_whole).kernel);
  }
  slotmap::load(finish_kernel<kTunedStreams>);
  slotmap::load(finish_kernel<kMaxStreams>);
}

bool can_post(const Params& params) { return is_sliced(params); }

bool is_one_pass(const Params& params) { return tokens_per_pass(params) == params.num_tokens; }

int64_t scratch_floats(const Params& params) {
  return tokens_per_pass(params) * count_pieces(params) * stride(params);
}

void launch(const Params& params, float* scratch, bool is_last, const StreamGuard& on) {
  for (int64_t token = 0; token < params.num_tokens;) {
    PassParams p = describe_pass(params, scratch, token);
    token += p.partials.num_tokens;
    p.is_last = is_last && token == params.num_tokens;
    launch_partials(p, on);
    launch_finish(p, on);
  }
}

Partials launch_partials(const Params& params, float* scratch, const StreamGuard& on) {
  PassParams p = describe_pass(params, scratch, 0);
  p.new_residual = nullptr;
  launch_partials(p, on);
  return p.partials;
}

void launch_finish(const Params& params, const Partials& partials, const StreamGuard& on) {
  launch_finish({params, partials, /*is_last=*/true}, on);
}

}  // namespace slotmap::mhc::projection
