// Chooses which kernels a forward call launches.
#pragma once

#include <string>

#include "mhc/common/launch.h"

namespace slotmap::mhc {

struct Resources {
  float* workspace;
  const StreamGuard& on;
  const StreamGuard* side;  // for the plans that fork
};

// How much of a call the side stream runs.
enum class Side { kIdle, kReduce, kGemmAndReduce, kPostGemmAndReduce };

// One way to run a call, in one launch or several. All that can serve a call give the same bits.
struct Plan {
  const char* name;
  bool (*can_serve)(const Params&, const StreamGuard&);
  bool (*pays)(const Params&) = [](const Params&) { return true; };  // or a later plan is faster
  Side side;
  int64_t (*workspace_floats)(const Params&);  // or null
  void (*launch)(const Params&, const Resources&);
};

// The first plan that can serve the call and pays. The call has at least one token.
const Plan& choose_plan(const Params& params, const StreamGuard& on, bool has_side_stream);

void load_kernels(int device_index);

// For tests, benchmarks and `python -m slotmap`.
const char* last_plan();  // that this thread's last call took
// Makes the whole process take the named plan wherever that can serve, or none if the name is
// empty, and act as on a GPU with room for at most `max_clusters` of sm90_fused.
void force_plan(const std::string& name, int max_clusters);

}  // namespace slotmap::mhc
