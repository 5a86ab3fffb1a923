// The plans of a forward call: first the launches of each, then the table that chooses among them.
#include "mhc/plan.h"

#include <algorithm>
#include <atomic>
#include <stdexcept>

#include "mhc/backward/launch.h"
#include "mhc/common/partition.h"
#include "mhc/post_collapse/launch.h"
#include "mhc/quantize/launch.h"
#include "mhc/replay/launch.h"
#include "mhc/sm90_fused/launch.h"
#include "mhc/splitk/launch.h"
#include "runtime/streams.h"
#include "runtime/text.h"

namespace slotmap::mhc {
namespace {

using splitk::MixStore;

// A call that is not fusable takes a launch of its own for post. Returns what the GEMM has to do.
Params launch_unfused_post(const Params& params, const StreamGuard& on) {
  if (!params.x || is_fusable(params)) return params;
  Params post = params;
  post.collapse = Collapse::kNone;
  post_collapse::launch(post, on);
  return params.after_post();
}

bool fuses_collapse(const Params& params) { return is_fusable(params) && params.layer_input; }

int64_t layer_input_bytes(const Params& p) {
  return p.layer_input ? p.num_tokens * p.hidden * size_of(p.layer_input_dtype) : 0;
}

// Until the collapse the layer input's memory is free, and it may hold more partial sums than a
// workspace would.
int64_t splitk_workspace_floats(const Params& params) {
  const bool borrows =
      fuses_collapse(params) || layer_input_bytes(params) > splitk::workspace_limit(params);
  return borrows ? 0 : splitk::workspace_floats(params);
}

template <class Launch>
void for_each_pass(const Params& params, int64_t most, Launch launch) {
  for (int64_t first = 0; first < params.num_tokens; first += most) {
    launch(params.tokens_from(first, most), /*is_last=*/first + most >= params.num_tokens);
  }
}

void launch_splitk(const Params& params, const Resources& with) {
  const int sms = with.on.gpu().num_sms;
  if (fuses_collapse(params)) {
    return for_each_pass(params, splitk::kMaxPassTokens, [&](const Params& pass, bool is_last) {
      splitk::launch_reduce_collapse(pass, splitk::launch_gemm(pass, nullptr, sms, with.on),
                                     is_last ? MixStore::kLast : MixStore::kNotLast, with.on);
    });
  }
  float* const room = with.workspace ? with.workspace : static_cast<float*>(params.layer_input);
  const int64_t most = splitk::tokens_per_pass(
      params, with.workspace ? splitk::workspace_limit(params) : layer_input_bytes(params));
  for_each_pass(launch_unfused_post(params, with.on), most, [&](const Params& pass, bool is_last) {
    splitk::launch_reduce(pass, splitk::launch_gemm(pass, room, sms, with.on),
                          is_last && !params.layer_input, with.on);
  });
  if (!params.layer_input) return;
  Params rest = params.after_post();
  if (rest.collapse == Collapse::kOwn) {
    rest.collapse = Collapse::kCarried;
    rest.pre_mix = rest.new_pre_mix;
  }
  post_collapse::launch(rest, with.on);
}

// The side stream reads the workspace late, so no second pass may reuse it.
bool can_fork(const Params& params) {
  return params.fn.data &&
         splitk::tokens_per_pass(params, splitk::workspace_limit(params)) == params.num_tokens;
}

void launch_splitk_on_side(const Params& params, const Resources& with) {
  const int sms = tuning::side_stream_sms(params.num_tokens);
  const auto partials = splitk::launch_gemm(params, with.workspace, sms, *with.side);
  splitk::launch_reduce(params, partials, /*is_last=*/true, *with.side);
}

// The GEMM repeats post for itself, and stores nothing of it.
void launch_post_forked(const Params& params, const Resources& with) {
  fork(with.on, *with.side);
  post_collapse::launch(params, with.on);
  Params again = params;
  again.new_residual = nullptr;
  launch_splitk_on_side(again, with);
}

void launch_splitk_forked(const Params& params, const Resources& with) {
  if (!params.x) fork(with.on, *with.side);
  post_collapse::launch(params, with.on);
  if (params.x) fork(with.on, *with.side);
  launch_splitk_on_side(params.after_post(), with);
}

void launch_reduce_forked(const Params& params, const Resources& with) {
  const auto partials = splitk::launch_gemm(launch_unfused_post(params, with.on), with.workspace,
                                            with.on.gpu().num_sms, with.on);
  fork(with.on, *with.side);
  is_fusable(params)
      ? splitk::launch_reduce_collapse(params, partials, MixStore::kOnSideStream, with.on)
      : post_collapse::launch(params, with.on);
  splitk::launch_reduce(params, partials, /*is_last=*/true, *with.side);
}

std::atomic<const Plan*> forced = nullptr;
std::atomic<int> cluster_limit = INT32_MAX;
thread_local const char* last_name = "";

int sm90_clusters(const Params& p, const StreamGuard& on) {
  return std::min<int>(sm90_fused::max_clusters(p, on), cluster_limit);
}

template <int kTokens>
bool up_to(const Params& p) {
  return p.num_tokens <= kTokens;
}

constexpr Plan kPlans[] = {
    {.name = "post_collapse",
     .can_serve = [](const Params& p, const StreamGuard&) { return !p.fn.data; },
     .launch = [](const Params& p, const Resources& with) { post_collapse::launch(p, with.on); }},

    // The sublayer may overwrite a call's inputs, so the side stream reads them only if they are
    // promised to be static. Otherwise it reads nothing older than the latest residual.
    {.name = "post forked",
     .can_serve =
         [](const Params& p, const StreamGuard&) {
           return p.config.static_inputs && can_fork(p) && p.collapse != Collapse::kOwn &&
                  is_fusable(p) && p.x && p.new_residual != p.residual;
         },
     .pays = up_to<tuning::kMaxPostForkedTokens>,
     .side = Side::kPostGemmAndReduce,
     .workspace_floats = splitk::workspace_floats,
     .launch = launch_post_forked},

    {.name = "splitk forked",
     .can_serve =
         [](const Params& p, const StreamGuard&) {
           return can_fork(p) && p.collapse != Collapse::kOwn &&
                  (!p.projection_input || p.config.static_inputs);
         },
     .pays = up_to<tuning::kMaxForkedTokens>,
     .side = Side::kGemmAndReduce,
     .workspace_floats = splitk::workspace_floats,
     .launch = launch_splitk_forked},

    {.name = "reduce forked",
     .can_serve =
         [](const Params& p, const StreamGuard&) {
           return can_fork(p) &&
                  (p.collapse == Collapse::kOwn ? is_fusable(p) : p.projection_input != nullptr);
         },
     .pays = up_to<tuning::kMaxForkedTokens>,
     .side = Side::kReduce,
     .workspace_floats = splitk::workspace_floats,
     .launch = launch_reduce_forked},

    {.name = "sm90_fused",
     .can_serve = [](const Params& p, const StreamGuard& on) { return sm90_clusters(p, on) > 0; },
     .pays =
         [](const Params& p) {
           return p.num_tokens > tuning::kMaxDecodeTokens &&
                  !(p.residual_stays_in_l2 && p.hidden >= tuning::kMinHiddenForSplitkInL2);
         },
     .launch =
         [](const Params& p, const Resources& with) {
           sm90_fused::launch(p, sm90_clusters(p, with.on), with.on);
         }},

    {.name = "splitk",
     .can_serve = [](const Params& p, const StreamGuard&) { return p.fn.data != nullptr; },
     .workspace_floats = splitk_workspace_floats,
     .launch = launch_splitk},
};

}  // namespace

const Plan& choose_plan(const Params& params, const StreamGuard& on, bool has_side_stream) {
  const auto can_serve = [&](const Plan& plan) {
    return (has_side_stream || plan.side == Side::kIdle) && plan.can_serve(params, on);
  };
  const Plan* chosen = forced;
  if (!chosen || !can_serve(*chosen)) {
    chosen = std::ranges::find_if(
        kPlans, [&](const Plan& plan) { return plan.pays(params) && can_serve(plan); });
  }
  last_name = chosen->name;
  return *chosen;
}

void load_kernels(int device_index) {
  const StreamGuard on(find_gpu(device_index), nullptr);
  post_collapse::load_kernels();
  quantize::load_kernels();
  splitk::load_kernels(on);
  sm90_fused::load_kernels(on);
  backward::load_kernels(on);
  replay::load_kernels();
}

const char* last_plan() { return last_name; }

void force_plan(const std::string& name, int max_clusters) {
  const Plan* const found = std::ranges::find(kPlans, name, &Plan::name);
  if (found == std::end(kPlans) && !name.empty()) {
    throw std::invalid_argument(concat("mhc has no plan named ", name));
  }
  forced = name.empty() ? nullptr : found;
  cluster_limit = max_clusters;
}

}  // namespace slotmap::mhc
