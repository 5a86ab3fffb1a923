// The backward pass in four launches, of which a call skips those that nothing wants:
// rows, coefficients, columns, sums. A projection_input takes a second launch of the columns.
// docs/mhc-kernels.md explains the whole.
#include <algorithm>
#include <numeric>

#include "mhc/backward/coefficients.cuh"
#include "mhc/backward/columns.cuh"
#include "mhc/backward/launch.h"
#include "mhc/backward/rows.cuh"
#include "mhc/backward/sums.cuh"
#include "mhc/tuning.h"
#include "runtime/launch.h"
#include "runtime/once_per_gpu.h"

namespace slotmap::mhc::backward {
namespace {

using Kernel = void (*)(KernelParams);

struct KernelSet {
  DType dtype;
  int streams, width;  // it serves up to so many streams, and rows that `width` divides
  int work;
  Kernel rows, coefficients, columns;
  int cta_columns, ctas_per_sm;  // these three are of `columns`
  size_t shared_bytes;
  size_t terms_bytes;  // of a token
};

template <class Layout, int kWork = kAnyWork>
KernelSet kernel_set() {
  using Cta = ColumnCta<Layout, kWork>;
  static_assert(sizeof(typename Cta::Shared) <= kSharedBytesOnAnyGpu);
  return {.dtype = kDTypeOf<typename Layout::T>,
          .streams = Layout::kStreams,
          .width = Layout::kVectorized ? Layout::kWidth : 1,
          .work = kWork,
          .rows = rows_kernel<Layout>,
          .coefficients = coefficients_kernel<Layout::kStreams>,
          .columns = columns_kernel<Cta>,
          .cta_columns = Cta::kColumns,
          .ctas_per_sm = Cta::kCtasPerSm,
          .shared_bytes = sizeof(typename Cta::Shared),
          .terms_bytes = sizeof(typename Cta::Terms)};
}

constexpr int kPre = kCollapse | kSources | kFlat | kFn, kPostPre = kPost | kPre;

// A call takes the first that serves it.
const KernelSet kKernelSets[] = {
    kernel_set<Layout<bf16, 2, 8>, kPostPre>(),
    kernel_set<Layout<bf16, 4, 8>, kPostPre>(),
    kernel_set<Layout<bf16, 4, 8>, kPostPre & ~kFn>(),
    kernel_set<Layout<bf16, 4, 8>, kPre>(),
    kernel_set<Layout<bf16, 4, 8>, kPost | kSources>(),
    kernel_set<Layout<bf16, 4, 8>>(),
    kernel_set<Layout<bf16, 4, 4>, kPostPre>(),
    kernel_set<Layout<bf16, 4, 4, false>>(),
    kernel_set<Layout<bf16, 8, 2>, kPostPre>(),
    kernel_set<Layout<bf16, 8, 2>>(),
    kernel_set<Layout<bf16, 8, 2, false>>(),
    kernel_set<Layout<fp16, 4, 8>>(),
    kernel_set<Layout<fp16, 8, 2, false>>(),
    kernel_set<Layout<float, 4, 4>>(),
    kernel_set<Layout<float, 8, 2, false>>(),
};

const KernelSet& kernels_for(const KernelParams& p) {
  return *std::ranges::find_if(kKernelSets, [&](const KernelSet& set) {
    const bool fits_input =
        !p.projection_input || (p.projection_size % set.width == 0 && set.work == kAnyWork);
    return set.dtype == p.dtype && set.streams >= p.num_streams && p.hidden % set.width == 0 &&
           fits_input && (set.work == p.work || set.work == kAnyWork);
  });
}

// Tries a few numbers of waves, from the fewest that the batch needs, for the one whose last wave
// leaves the fewest SMs idle.
dim3 columns_grid(const KernelParams& p, const KernelSet& kernels, const Gpu& gpu) {
  constexpr int64_t kMaxGridRows = 65535, kCandidates = 3;
  const int64_t tiles = p.num_tiles, parts = ceil_div(p.hidden, kernels.cta_columns);
  const int64_t wave = gpu.resident_ctas(kernels.ctas_per_sm, kernels.shared_bytes);
  const auto token_splits = [&](int64_t waves) {
    return std::min({waves * wave / parts, tiles, kMaxGridRows});
  };
  const auto time = [&](int64_t waves) {
    return waves * (ceil_div(tiles, token_splits(waves)) + tuning::kTokenSplitOverheadTiles);
  };
  const int64_t fewest = ceil_div(ceil_div(tiles, tuning::kMaxTilesPerSplit) * parts, wave);
  int64_t best = fewest;
  for (int64_t waves = fewest + 1; waves < fewest + kCandidates; ++waves) {
    if (time(waves) < time(best)) best = waves;
  }
  return dim3(parts, token_splits(best));
}

void locate_streams(KernelParams& p) {
  // The other streams would meet mixes of zero, but they may hold anything.
  const bool reads_first_alone =
      p.collapse == Collapse::kFirst && !(p.work & (kPost | kFlat | kFn));
  for (int i = 0; i < kMaxStreams; ++i) {
    p.stream_offsets[i] = std::min(i, p.num_streams - 1) * p.hidden * size_of(p.dtype);
    p.residual_offsets[i] = p.is_broadcast || reads_first_alone ? 0 : p.stream_offsets[i];
  }
}

// The columns of the projection_input, as a residual with no other work.
KernelParams projection_alone(const KernelParams& call, const KernelSet& kernels) {
  KernelParams p{};
  p.num_tokens = call.num_tokens;
  p.num_tiles = call.num_tiles;
  p.num_streams = std::gcd(call.projection_size / kernels.width, kernels.streams);
  p.hidden = call.projection_size / p.num_streams;
  p.num_mixes = call.num_mixes;
  p.dtype = p.x_dtype = p.layer_input_dtype = call.dtype;
  p.residual = call.projection_input;
  p.grads.residual = call.grads.projection_input;
  p.fn = call.fn;
  p.work = (p.grads.residual ? kSources | kFlat : 0) | (call.grads.fn.data ? kFn : 0);
  p.partials.fn = call.partials.fn;
  p.terms = call.terms;
  locate_streams(p);
  return p;
}

// Works out which kernels a call needs, and divides its workspace among them.
class Launcher {
 public:
  // With no `workspace`, it only counts.
  Launcher(const Params& params, const Tensors& grads, float* workspace, const Gpu& gpu)
      : p_{params, grads}, workspace_(workspace) {
    const int64_t tokens = p_.num_tokens;
    const int n = p_.num_streams;
    const bool collapses = grads.layer_input, is_own = collapses && p_.collapse == Collapse::kOwn;
    p_.has_norm = collapses && p_.norm_weight.data;
    const bool wants_mixes = grads.post_mix || grads.comb_mix;
    const bool wants_streams = grads.residual || grads.x || wants_mixes;
    const bool wants_flat = p_.projection_input ? grads.projection_input != nullptr : wants_streams;
    p_.projects = (is_own || grads.new_pre_mix || grads.new_post_mix || grads.new_comb_mix) &&
                  (wants_flat || grads.fn.data || grads.scale.data || grads.base.data);
    sums_rows_ = is_own || p_.has_norm || grads.pre_mix;

    if (p_.x) p_.work |= kPost;
    if (collapses) p_.work |= kCollapse;
    if (grads.stream_mean) p_.work |= kMean;
    if (wants_streams) p_.work |= kSources;
    if (p_.projects && !p_.projection_input) {
      p_.work |= (wants_streams ? kFlat : 0) | (grads.fn.data ? kFn : 0);
    }
    p_.num_tiles = ceil_div<int64_t>(tokens, kColumnTileTokens);
    locate_streams(p_);
    kernels_ = &kernels_for(p_);

    const int64_t padded_tokens = int64_t{p_.num_tiles} * kColumnTileTokens;
    const int padded_streams = kernels_->streams;
    coefficient_ctas_ = padded_tokens * padded_streams / kWarpSize;
    p_.terms = take<char>(padded_tokens * kernels_->terms_bytes);
    if (p_.has_norm) p_.norms = take<NormFactors>(tokens);
    if (is_own) {
      p_.pre_mix = take(tokens * n);
      p_.grads.pre_mix = take(tokens * n);
    }

    // The sums with the most terms go first, since each of their threads has the longest way.
    const dim3 grid = columns_grid(p_, *kernels_, gpu);
    const int fn_splits = p_.projection_input
                              ? columns_grid(projection_alone(p_, *kernels_), *kernels_, gpu).y
                              : grid.y;
    p_.partials.scale = add_sum(grads.scale, p_.num_kinds(), coefficient_ctas_);
    p_.partials.base = add_sum(grads.base, p_.num_mixes, coefficient_ctas_);
    if (wants_mixes) {
      p_.partials.mixes = add_sum(padded_tokens * (1 + padded_streams) * padded_streams, grid.x);
      sums_.post_mix = grads.post_mix, sums_.comb_mix = grads.comb_mix;
      sums_.num_tokens = tokens, sums_.num_streams = n, sums_.padded_streams = padded_streams;
    }
    p_.partials.norm_weight = add_sum(grads.norm_weight, p_.hidden, grid.y);
    p_.partials.fn = add_sum(grads.fn, p_.num_mixes * p_.projection_size, fn_splits);
  }

  int64_t workspace_floats() const { return workspace_floats_; }

  void launch(const StreamGuard& on) const {
    if (sums_rows_) {
      slotmap::launch(kernels_->rows, {.grid = dim3(p_.num_tokens), .block = kRowThreads}, on, p_);
    }
    if (p_.projects || has_columns(p_)) {
      slotmap::launch(kernels_->coefficients, {.grid = dim3(coefficient_ctas_), .block = kWarpSize},
                      on, p_);
    }
    launch_columns(p_, on);
    if (p_.projection_input) launch_columns(projection_alone(p_, *kernels_), on);

    int ctas = 0;
    for (int i = 0; i < sums_.count; ++i) ctas += sums_.each[i].ctas;
    if (ctas > 0) {
      slotmap::launch(sums_kernel, {.grid = dim3(ctas), .block = kSumThreads}, on, sums_);
    }
  }

 private:
  static bool has_columns(const KernelParams& p) {
    return p.work & (kSources | kFn) || p.grads.norm_weight.data;
  }

  void launch_columns(const KernelParams& p, const StreamGuard& on) const {
    if (!has_columns(p)) return;
    slotmap::launch(kernels_->columns,
                    {.grid = columns_grid(p, *kernels_, on.gpu()),
                     .block = kColumnThreads,
                     .shared_bytes = kernels_->shared_bytes},
                    on, p);
  }

  template <class Value = float>
  Value* take(int64_t count) {
    float* const start = workspace_ ? workspace_ + workspace_floats_ : nullptr;
    workspace_floats_ += round_up<int64_t>(count * sizeof(Value), kAlignment) / sizeof(float);
    return reinterpret_cast<Value*>(start);
  }

  float* add_sum(int64_t size, int count, Weights total = {}) {
    float* const partials = take(partial_pitch(size) * count);
    sums_.each[sums_.count++] = Sum::of(partials, total, size, count);
    return partials;
  }
  float* add_sum(Weights total, int64_t size, int count) {
    return total.data ? add_sum(size, count, total) : nullptr;
  }

  KernelParams p_;
  const KernelSet* kernels_;
  float* const workspace_;
  int64_t workspace_floats_ = 0;
  int coefficient_ctas_;
  bool sums_rows_;
  Sums sums_{};
};

}  // namespace

void load_kernels(const StreamGuard& on) {
  static OncePerGpu<bool> loaded;
  loaded.get(on.gpu(), [] {
    for (const KernelSet& kernels : kKernelSets) {
      slotmap::load(kernels.rows);
      slotmap::load(kernels.coefficients);
      slotmap::load(kernels.columns, kernels.shared_bytes);
    }
    slotmap::load(sums_kernel);
    return true;
  });
}

int64_t workspace_floats(const Params& params, const Tensors& grads, const Gpu& gpu) {
  return Launcher(params, grads, nullptr, gpu).workspace_floats();
}

void launch(const Params& params, const Tensors& grads, float* workspace, const StreamGuard& on) {
  load_kernels(on);  // which reserves their shared memory
  Launcher(params, grads, workspace, on.gpu()).launch(on);
}

}  // namespace slotmap::mhc::backward
