// The backward pass in at most four launches, of which a call skips those that nothing wants:
// rows, coefficients, columns, sums. A projection_input takes a second launch of the columns.
// docs/mhc-kernels.md explains the whole.
#include <algorithm>
#include <vector>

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

struct ColumnsVariant {
  Kernel kernel;
  int work, columns, ctas_per_sm;
  size_t max_shared_bytes;
  size_t (*shared_bytes)(const KernelParams&);
};

template <class T, int kStreams, int kWork>
ColumnsVariant columns_of() {
  using Cta = ColumnCta<T, kStreams, kWork>;
  static_assert(sizeof(typename Cta::Shared) <= kSharedBytesOnAnyGpu);
  return {.kernel = columns_kernel<Cta>,
          .work = kWork,
          .columns = Cta::kColumns,
          .ctas_per_sm = Cta::kCtasPerSm,
          .max_shared_bytes = sizeof(typename Cta::Shared),
          .shared_bytes = Cta::shared_bytes};
}

struct KernelSet {
  Kernel rows, coefficients;
  std::vector<ColumnsVariant> columns;  // the last takes any work
};

template <class T, int kStreams, int... kWork>
KernelSet kernel_set() {
  return {rows_kernel<T, kStreams>,
          coefficients_kernel<kStreams>,
          {columns_of<T, kStreams, kWork>()..., columns_of<T, kStreams, kAnyWork>()}};
}

constexpr int kPre = kCollapse | kSources | kFlat | kFn, kPostPre = kPost | kPre;

// By the DType, and then for four streams of whole vectors and for any other shape.
const KernelSet kKernelSets[][2] = {
    {kernel_set<bf16, kTunedStreams, kPostPre, kPostPre & ~kFn, kPre, kPost | kSources>(),
     kernel_set<bf16, kMaxStreams>()},
    {kernel_set<fp16, kTunedStreams>(), kernel_set<fp16, kMaxStreams>()},
    {kernel_set<float, kTunedStreams, kPostPre>(), kernel_set<float, kMaxStreams>()},
};

const KernelSet& kernels_for(const Params& params) {
  const bool is_tuned = params.num_streams == kTunedStreams && params.hidden % 8 == 0;
  return kKernelSets[static_cast<int>(params.dtype)][!is_tuned];
}

struct ColumnsLaunch {
  Kernel kernel;
  LaunchShape shape;
};

int64_t most_tiles_per_split(const KernelParams& p) {
  if (!(p.work & kFn)) return INT32_MAX;
  return p.dtype == DType::kFloat32 ? tuning::kMaxFp32TilesPerSplit : tuning::kMaxHalfTilesPerSplit;
}

// Takes the fewest waves that `most_tiles` allows, or one more if that is faster, as it is for a
// large batch whose last wave would leave SMs half empty.
int count_token_splits_by_waves(int64_t tiles, int64_t most_tiles, int ctas_per_split,
                                int resident_ctas) {
  constexpr int64_t kMaxGridRows = 65535;
  const int64_t fewest = ceil_div(tiles, most_tiles);
  const auto token_splits = [&](int64_t waves) {
    return std::min(
        {std::max(waves * resident_ctas / ctas_per_split, fewest), tiles, kMaxGridRows});
  };
  const auto time = [&](int64_t waves) {
    return waves * (tiles / token_splits(waves) + tuning::kTokenSplitOverheadTiles);
  };
  const int64_t waves = ceil_div<int64_t>(fewest * ctas_per_split, resident_ctas);
  return token_splits(time(waves + 1) < time(waves) ? waves + 1 : waves);
}

ColumnsLaunch choose_columns(const KernelParams& p, const Gpu& gpu) {
  const ColumnsVariant& variant = *std::ranges::find_if(
      kernels_for(p).columns,
      [&](const ColumnsVariant& each) { return each.work == p.work || each.work == kAnyWork; });
  const int parts = ceil_div(p.hidden, variant.columns);
  const int groups = p.work & kFn ? ceil_div(p.num_blocks(), kTileBlocks) : 1;
  const int token_splits = count_token_splits_by_waves(
      ceil_div<int64_t>(p.num_tokens, kTileTokens), most_tiles_per_split(p), parts * groups,
      gpu.resident_ctas(variant.ctas_per_sm, variant.shared_bytes(p)));
  return {variant.kernel,
          {.grid = dim3(parts, token_splits, groups),
           .block = kColumnThreads,
           .shared_bytes = variant.shared_bytes(p)}};
}

// The columns of the projection_input, as a residual of one stream with no other work.
KernelParams projection_alone(const KernelParams& call) {
  KernelParams p{};
  p.num_tokens = call.num_tokens;
  p.num_streams = 1;
  p.hidden = call.projection_size;
  p.num_mixes = call.num_mixes;
  p.dtype = call.dtype;
  p.residual = call.projection_input;
  p.grads.residual = call.grads.projection_input;
  p.fn = call.fn;
  p.work = (p.grads.residual ? kSources | kFlat : 0) | (call.grads.fn.data ? kFn : 0);
  p.partials.fn = call.partials.fn;
  p.product_grads = call.product_grads;
  p.factors = call.factors;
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
    const bool wants_streams = grads.residual || grads.x || grads.post_mix || grads.comb_mix;
    const bool wants_flat = p_.projection_input ? grads.projection_input != nullptr : wants_streams;
    projects_ = (is_own || grads.new_pre_mix || grads.new_post_mix || grads.new_comb_mix) &&
                (wants_flat || grads.fn.data || grads.scale.data || grads.base.data);
    sums_rows_ = is_own || p_.has_norm || grads.pre_mix;

    if (p_.x) p_.work |= kPost;
    if (collapses) p_.work |= kCollapse;
    if (grads.stream_mean) p_.work |= kMean;
    if (wants_streams) p_.work |= kSources;
    if (projects_ && !p_.projection_input) {
      p_.work |= (wants_streams ? kFlat : 0) | (grads.fn.data ? kFn : 0);
    }

    if (p_.has_norm || projects_) {
      p_.factors = reinterpret_cast<TokenFactors*>(take(tokens * sizeof(TokenFactors) / 4));
    }
    if (is_own) {
      p_.pre_mix = take(tokens * n);
      p_.grads.pre_mix = take(tokens * n);
    }
    if (projects_) p_.product_grads = take(tokens * p_.num_blocks() * kBlockMixes);

    // The sums with the most terms go first, since each of their threads has the longest way.
    const dim3 grid = choose_columns(p_, gpu).shape.grid;
    const int fn_splits =
        p_.projection_input ? choose_columns(projection_alone(p_), gpu).shape.grid.y : grid.y;
    const auto fp32 = [](float* mix) { return Weights{mix, DType::kFloat32}; };
    p_.partials.scale = add_sum(grads.scale, p_.num_kinds(), coefficient_ctas());
    p_.partials.base = add_sum(grads.base, p_.num_mixes, coefficient_ctas());
    p_.partials.post_mix = add_sum(fp32(grads.post_mix), tokens * n, grid.x);
    p_.partials.comb_mix = add_sum(fp32(grads.comb_mix), tokens * n * n, grid.x);
    p_.partials.norm_weight = add_sum(grads.norm_weight, p_.hidden, grid.y);
    p_.partials.fn = add_sum(grads.fn, p_.num_mixes * p_.projection_size, fn_splits);
  }

  int64_t workspace_floats() const { return workspace_floats_; }

  void launch(const StreamGuard& on) const {
    const KernelSet& kernels = kernels_for(p_);
    if (sums_rows_) {
      slotmap::launch(kernels.rows, {.grid = dim3(p_.num_tokens), .block = kRowThreads}, on, p_);
    }
    if (projects_) {
      slotmap::launch(kernels.coefficients, {.grid = dim3(coefficient_ctas()), .block = kWarpSize},
                      on, p_);
    }
    launch_columns(p_, on);
    if (p_.projection_input) launch_columns(projection_alone(p_), on);

    int ctas = 0;
    for (int i = 0; i < sums_.count; ++i) ctas += sums_.each[i].ctas();
    if (ctas > 0)
      slotmap::launch(sums_kernel, {.grid = dim3(ctas), .block = kSumThreads}, on, sums_);
  }

 private:
  int coefficient_ctas() const { return ceil_div<int64_t>(p_.num_tokens, kWarpSize); }

  static void launch_columns(const KernelParams& p, const StreamGuard& on) {
    if (!(p.work & (kSources | kFn)) && !p.grads.norm_weight.data) return;
    const auto [kernel, shape] = choose_columns(p, on.gpu());
    slotmap::launch(kernel, shape, on, p);
  }

  float* take(int64_t floats) {
    float* const start = workspace_ ? workspace_ + workspace_floats_ : nullptr;
    workspace_floats_ += round_up<int64_t>(floats, kAlignment / sizeof(float));
    return start;
  }

  float* add_sum(Weights total, int64_t size, int count) {
    if (!total.data) return nullptr;
    float* const partials = take(size * count);
    sums_.each[sums_.count++] = {partials, total, size, count};
    return partials;
  }

  KernelParams p_;
  float* const workspace_;
  int64_t workspace_floats_ = 0;
  bool sums_rows_, projects_;
  Sums sums_{};
};

}  // namespace

void load_kernels(const StreamGuard& on) {
  static OncePerGpu<bool> loaded;
  loaded.get(on.gpu(), [] {
    for (const auto& by_shape : kKernelSets) {
      for (const KernelSet& kernels : by_shape) {
        slotmap::load(kernels.rows);
        slotmap::load(kernels.coefficients);
        for (const ColumnsVariant& variant : kernels.columns) {
          slotmap::load(variant.kernel, variant.max_shared_bytes);
        }
      }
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
