#include "mhc/plan.h"

#include <algorithm>
#include <atomic>
#include <stdexcept>

#include "mhc/backward/launch.h"
#include "runtime/text.h"

namespace slotmap::mhc {
namespace {

std::atomic<const Plan*> forced = nullptr;
std::atomic<int> cluster_limit = INT32_MAX;
thread_local const char* last_name = "";

int sm90_clusters(const Params& p, const StreamGuard& on) {
  return std::min<int>(sm90_fused::max_clusters(p.hidden, on), cluster_limit);
}

template <int kTokens>
bool up_to(const Params& p) {
  return p.num_tokens <= kTokens;
}

constexpr Plan kPlans[] = {
    {.name = "post_collapse",
     .can_serve = [](const Params& p, const StreamGuard&) { return !p.fn.data; },
     .launch = [](const Params& p, const Resources& with) { post_collapse::launch(p, with.on); }},

    // The sublayer may overwrite `x` and a `projection_input`, so no side stream reads those.
    {.name = "splitk forked",
     .can_serve =
         [](const Params& p, const StreamGuard&) {
           return portable::can_fork(p) && p.collapse != Collapse::kOwn && !p.projection_input;
         },
     .pays = up_to<128>,
     .side = Side::kProjects,
     .workspace_floats = splitk::workspace_floats,
     .launch = portable::launch_with_projection_forked},

    {.name = "reduce forked",
     .can_serve =
         [](const Params& p, const StreamGuard&) {
           return portable::can_fork(p) &&
                  (p.collapse == Collapse::kOwn ? splitk::can_fuse(p)
                                                : p.projection_input != nullptr);
         },
     .pays = up_to<64>,
     .side = Side::kFinishes,
     .workspace_floats = splitk::workspace_floats,
     .launch = portable::launch_with_finish_forked},

    // A cluster needs 16 empty SMs, so beside another stream's kernel it may wait for all of that.
    // No batch of a decode step may, whatever its op. While a wide residual stays in L2, the next
    // row is faster.
    {.name = "sm90_fused",
     .can_serve =
         [](const Params& p, const StreamGuard& on) {
           return sm90_fused::fits(p) && !p.config.shares_gpu && sm90_clusters(p, on) > 0;
         },
     .pays =
         [](const Params& p) {
           return p.num_tokens > 256 && !(p.residual_stays_in_l2 && p.hidden >= 4096);
         },
     .launch =
         [](const Params& p, const Resources& with) {
           sm90_fused::launch(p, sm90_clusters(p, with.on), with.on);
         }},

    {.name = "splitk",
     .can_serve = [](const Params& p, const StreamGuard&) { return p.fn.data != nullptr; },
     .workspace_floats = portable::workspace_floats,
     .launch = portable::launch},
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
  splitk::load_kernels(on);
  sm90_fused::max_clusters(kMaxHidden, on);
  backward::load_kernels(on);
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
