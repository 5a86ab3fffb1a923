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
#include "runtime/launch.h"
#include "runtime/once_per_gpu.h"

namespace slotmap::mhc::backward {
namespace {

using Kernel = void (*)(KernelParams);

struct ColumnsVariant {
  Kernel kernel;
  int stages, columns, ctas_per_sm;
  size_t max_shared_bytes;
  size_t (*shared_bytes)(const KernelParams&);
};

template <class T, int kStreams, int kStages>
ColumnsVariant columns_of() {
  using Cta = ColumnCta<T, kStreams, kStages>;
  static_assert(sizeof(typename Cta::Shared) <= kPortableSharedBytes);
  return {.kernel = columns_kernel<Cta>,
          .stages = kStages,
          .columns = Cta::kColumns,
          .ctas_per_sm = Cta::kCtasPerSm,
          .max_shared_bytes = sizeof(typename Cta::Shared),
          .shared_bytes = Cta::shared_bytes};
}

struct Family {
  Kernel rows, coefficients;
  std::vector<ColumnsVariant> columns;  // the last takes any stages
};

template <class T, int kStreams, int... kStages>
Family family_of() {
  return {rows_kernel<T, kStreams>,
          coefficients_kernel<kStreams>,
          {columns_of<T, kStreams, kStages>()..., columns_of<T, kStreams, kAnyCall>()}};
}

constexpr int kPre = kCollapse | kSources | kFlat | kFn, kPostPre = kPost | kPre;

// By the DType, and then for four streams of whole vectors and for any other shape.
const Family kFamilies[][2] = {
    {family_of<bf16, kTunedStreams, kPostPre, kPostPre & ~kFn, kPre, kPost | kSources>(),
     family_of<bf16, kMaxStreams>()},
    {family_of<fp16, kTunedStreams>(), family_of<fp16, kMaxStreams>()},
    {family_of<float, kTunedStreams, kPostPre>(), family_of<float, kMaxStreams>()},
};

const Family& family_for(const Params& params) {
  const bool is_tuned = params.num_streams == kTunedStreams && params.hidden % 8 == 0;
  return kFamilies[static_cast<int>(params.dtype)][!is_tuned];
}

struct ColumnsLaunch {
  Kernel kernel;
  LaunchShape shape;
};

// The tensor cores round their sums towards zero, so each tile that a share adds to `fn`'s gradient
// shrinks that by up to 1e-7 of itself. sums_kernel, which adds the shares, rounds to nearest.
int64_t most_tiles_a_share(const KernelParams& p) {
  if (!(p.stages & kFn)) return INT32_MAX;
  return p.dtype == DType::kFloat32 ? 256 : 1024;
}

// Each share loads the weights again, and is one more piece to add. So one more wave than needed
// pays only for a large batch, where the last would leave SMs half empty.
int count_shares(int64_t tiles, int64_t most_tiles, int ctas_a_share, int resident_ctas) {
  constexpr int64_t kOverheadTiles = 12, kMaxGridRows = 65535;
  const int64_t fewest = ceil_div(tiles, most_tiles);
  const auto shares = [&](int64_t waves) {
    return std::min({std::max(waves * resident_ctas / ctas_a_share, fewest), tiles, kMaxGridRows});
  };
  const auto time = [&](int64_t waves) { return waves * (tiles / shares(waves) + kOverheadTiles); };
  const int64_t waves = ceil_div<int64_t>(fewest * ctas_a_share, resident_ctas);
  return shares(time(waves + 1) < time(waves) ? waves + 1 : waves);
}

ColumnsLaunch choose_columns(const KernelParams& p, const Gpu& gpu) {
  const ColumnsVariant& variant =
      *std::ranges::find_if(family_for(p).columns, [&](const ColumnsVariant& each) {
        return each.stages == p.stages || each.stages == kAnyCall;
      });
  const int parts = ceil_div(p.hidden, variant.columns);
  const int groups = p.stages & kFn ? ceil_div(p.num_blocks(), kTileBlocks) : 1;
  const int shares =
      count_shares(ceil_div<int64_t>(p.num_tokens, kTileTokens), most_tiles_a_share(p),
                   parts * groups, gpu.resident_ctas(variant.ctas_per_sm, variant.shared_bytes(p)));
  return {variant.kernel,
          {.grid = dim3(parts, shares, groups),
           .block = kColumnThreads,
           .shared_bytes = variant.shared_bytes(p)}};
}

// The columns of the projection_input, as a residual of one stream with no other stage.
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
  p.stages = (p.grads.residual ? kSources | kFlat : 0) | (call.grads.fn.data ? kFn : 0);
  p.pieces.fn = call.pieces.fn;
  p.product_grads = call.product_grads;
  p.factors = call.factors;
  return p;
}

// Works out which kernels a call needs, and deals its scratch memory out among them.
class Plan {
 public:
  // With no `scratch`, it only counts.
  Plan(const Params& params, const Tensors& grads, float* scratch, const Gpu& gpu)
      : p_{params, grads}, scratch_(scratch) {
    const int64_t tokens = p_.num_tokens;
    const int n = p_.num_streams;
    const bool collapses = grads.layer_input, is_own = collapses && p_.collapse == Collapse::kOwn;
    p_.has_norm = collapses && p_.norm_weight.data;
    const bool wants_streams = grads.residual || grads.x || grads.post_mix || grads.comb_mix;
    const bool wants_flat = p_.projection_input ? grads.projection_input != nullptr : wants_streams;
    projects_ = (is_own || grads.new_pre_mix || grads.new_post_mix || grads.new_comb_mix) &&
                (wants_flat || grads.fn.data || grads.scale.data || grads.base.data);
    sums_rows_ = is_own || p_.has_norm || grads.pre_mix;

    if (p_.x) p_.stages |= kPost;
    if (collapses) p_.stages |= kCollapse;
    if (grads.stream_mean) p_.stages |= kMean;
    if (wants_streams) p_.stages |= kSources;
    if (projects_ && !p_.projection_input) {
      p_.stages |= (wants_streams ? kFlat : 0) | (grads.fn.data ? kFn : 0);
    }

    if (p_.has_norm || projects_) {
      p_.factors = reinterpret_cast<TokenFactors*>(take(tokens * sizeof(TokenFactors) / 4));
    }
    if (is_own) {
      p_.pre_mix = take(tokens * n);
      p_.grads.pre_mix = take(tokens * n);
    }
    if (projects_) p_.product_grads = take(tokens * p_.num_blocks() * kBlockMixes);

    // The sums with the most pieces go first, since each of their threads has the longest way.
    const dim3 grid = choose_columns(p_, gpu).shape.grid;
    const int fn_shares =
        p_.projection_input ? choose_columns(projection_alone(p_), gpu).shape.grid.y : grid.y;
    const auto fp32 = [](float* mix) { return Weights{mix, DType::kFloat32}; };
    p_.pieces.scale = add_sum(grads.scale, p_.num_kinds(), coefficient_ctas());
    p_.pieces.base = add_sum(grads.base, p_.num_mixes, coefficient_ctas());
    p_.pieces.post_mix = add_sum(fp32(grads.post_mix), tokens * n, grid.x);
    p_.pieces.comb_mix = add_sum(fp32(grads.comb_mix), tokens * n * n, grid.x);
    p_.pieces.norm_weight = add_sum(grads.norm_weight, p_.hidden, grid.y);
    p_.pieces.fn = add_sum(grads.fn, p_.num_mixes * p_.projection_size, fn_shares);
  }

  int64_t scratch_floats() const { return scratch_floats_; }

  void launch(const StreamGuard& on) const {
    const Family& family = family_for(p_);
    if (sums_rows_) {
      slotmap::launch(family.rows, {.grid = dim3(p_.num_tokens), .block = kRowThreads}, on, p_);
    }
    if (projects_) {
      slotmap::launch(family.coefficients, {.grid = dim3(coefficient_ctas()), .block = kWarpSize},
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
    if (!(p.stages & (kSources | kFn)) && !p.grads.norm_weight.data) return;
    const auto [kernel, shape] = choose_columns(p, on.gpu());
    slotmap::launch(kernel, shape, on, p);
  }

  float* take(int64_t floats) {
    float* const start = scratch_ ? scratch_ + scratch_floats_ : nullptr;
    scratch_floats_ += round_up<int64_t>(floats, kAlignment / sizeof(float));
    return start;
  }

  float* add_sum(Weights total, int64_t size, int count) {
    if (!total.data) return nullptr;
    float* const pieces = take(size * count);
    sums_.each[sums_.count++] = {pieces, total, size, count};
    return pieces;
  }

  KernelParams p_;
  float* const scratch_;
  int64_t scratch_floats_ = 0;
  bool sums_rows_, projects_;
  Sums sums_{};
};

}  // namespace

void load_kernels(const StreamGuard& on) {
  static OncePerGpu<bool> loaded;
  loaded.get(on.gpu(), [] {
    for (const auto& by_shape : kFamilies) {
      for (const Family& family : by_shape) {
        slotmap::load(family.rows);
        slotmap::load(family.coefficients);
        for (const ColumnsVariant& variant : family.columns) {
          slotmap::load(variant.kernel, variant.max_shared_bytes);
        }
      }
    }
    slotmap::load(sums_kernel);
    return true;
  });
}

int64_t scratch_floats(const Params& params, const Tensors& grads, const Gpu& gpu) {
  return Plan(params, grads, nullptr, gpu).scratch_floats();
}

void launch(const Params& params, const Tensors& grads, float* scratch, const StreamGuard& on) {
  load_kernels(on);  // which reserves their shared memory
  Plan(params, grads, scratch, on.gpu()).launch(on);
}

}  // namespace slotmap::mhc::backward
