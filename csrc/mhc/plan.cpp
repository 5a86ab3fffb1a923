#include "mhc/plan.h"

#include <algorithm>
#include <atomic>
#include <stdexcept>

#include "mhc/backward/launch.h"
#include "runtime/text.h"

namespace slotmap::mhc {
namespace {

std::atomic<const Kernel*> forced = nullptr;
std::atomic<int> cluster_limit = INT32_MAX;
thread_local const char* last_name = "";

int hopper_clusters(const Params& p, const StreamGuard& on) {
  return std::min<int>(sm90_fused::max_clusters(p.hidden, on), cluster_limit);
}

template <int kTokens>
bool up_to(const Params& p) {
  return p.num_tokens <= kTokens;
}

constexpr Kernel kKernels[] = {
    {.name = "elementwise",
     .can_serve = [](const Params& p, const StreamGuard&) { return !p.fn.data; },
     .launch = [](const Params& p, const Resources& with) { post_collapse::launch(p, with.on); }},

    // The sublayer may overwrite `x` and a `projection_input`, so no side stream reads those.
    {.name = "projection forked",
     .can_serve =
         [](const Params& p, const StreamGuard&) {
           return portable::can_fork(p) && p.collapse != Collapse::kOwn && !p.projection_input;
         },
     .pays = up_to<128>,
     .side = Side::kProjects,
     .scratch_floats = splitk::scratch_floats,
     .launch = portable::launch_with_projection_forked},

    {.name = "finish forked",
     .can_serve =
         [](const Params& p, const StreamGuard&) {
           return portable::can_fork(p) &&
                  (p.collapse == Collapse::kOwn ? splitk::can_fuse(p)
                                                : p.projection_input != nullptr);
         },
     .pays = up_to<64>,
     .side = Side::kFinishes,
     .scratch_floats = splitk::scratch_floats,
     .launch = portable::launch_with_finish_forked},

    // A cluster needs 16 empty SMs, so beside another stream's kernel it may wait for all of that.
    // No batch of a decode step may, whatever its op. While a wide residual stays in L2, the next
    // row is faster.
    {.name = "hopper",
     .can_serve =
         [](const Params& p, const StreamGuard& on) {
           return sm90_fused::fits(p) && !p.config.shares_gpu && hopper_clusters(p, on) > 0;
         },
     .pays =
         [](const Params& p) {
           return p.num_tokens > 256 && !(p.residual_stays_in_l2 && p.hidden >= 4096);
         },
     .launch =
         [](const Params& p, const Resources& with) {
           sm90_fused::launch(p, hopper_clusters(p, with.on), with.on);
         }},

    {.name = "portable",
     .can_serve = [](const Params& p, const StreamGuard&) { return p.fn.data != nullptr; },
     .scratch_floats = portable::scratch_floats,
     .launch = portable::launch},
};

}  // namespace

const Kernel& select_kernel(const Params& params, const StreamGuard& on, bool has_side_stream) {
  const auto can_serve = [&](const Kernel& kernel) {
    return (has_side_stream || kernel.side == Side::kIdle) && kernel.can_serve(params, on);
  };
  const Kernel* chosen = forced;
  if (!chosen || !can_serve(*chosen)) {
    chosen = std::ranges::find_if(
        kKernels, [&](const Kernel& kernel) { return kernel.pays(params) && can_serve(kernel); });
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

const char* last_kernel() { return last_name; }

void force(const std::string& name, int max_clusters) {
  const Kernel* const found = std::ranges::find(kKernels, name, &Kernel::name);
  if (found == std::end(kKernels) && !name.empty()) {
    throw std::invalid_argument(concat("mhc has no kernel named ", name));
  }
  forced = name.empty() ? nullptr : found;
  cluster_limit = max_clusters;
}

}  // namespace slotmap::mhc
