// Chooses the kernels of a forward call.
#pragma once

#include <string>

#include "mhc/launch.h"

namespace slotmap::mhc {

// How much of a call the side stream runs: each includes the one before.
enum class Side { kIdle, kFinishes, kProjects };

// One way to run a call, in one launch or several. All that can serve a call give the same bits.
struct Plan {
  const char* name;
  bool (*can_serve)(const Params&, const StreamGuard&);
  bool (*pays)(const Params&) = [](const Params&) { return true; };  // or a later row is faster
  Side side;
  int64_t (*workspace_floats)(const Params&);  // or null
  void (*launch)(const Params&, const Resources&);
};

// The first row of the table that serves the call, which has at least one token.
const Plan& choose_plan(const Params& params, const StreamGuard& on, bool has_side_stream);

void load_kernels(int device_index);

// For tests, benchmarks and `python -m slotmap`.
const char* last_plan();  // the row that this thread's last call took
// Makes the whole process take the named row wherever that can serve, or none if the name is
// empty, and act as on a GPU with room for at most `max_clusters` of the Hopper kernel.
void force_plan(const std::string& name, int max_clusters);

}  // namespace slotmap::mhc
