// What a stream can run, and the order between two of them.
#pragma once

#include <memory>

#include "runtime/launch.h"

namespace slotmap {

// check_cuda() for a function of the driver.
void check_driver(CUresult status, const char* doing);

// False before Hopper, and for a stream of a green context, whose SMs may not form any cluster.
bool can_launch_clusters(const StreamGuard& on);

// The most CTAs in a cluster of this kernel: a power of two, up to `largest.cluster.x`,
// and 1 where there are no clusters. Small GPUs and MIG slices allow fewer than the portable 8.
// The driver is asked once for each kernel, so `largest` must cover all of its launches.
int max_cluster_size(const void* kernel, const LaunchShape& largest, const StreamGuard& on);

// Marks the end of the work that a stream has so far.
class Event {
 public:
  explicit Event(const StreamGuard& on);
  // What `on` gets from now on runs after that work. CUDA keeps the event until then.
  void block(const StreamGuard& on) const;

 private:
  struct Destroy {
    void operator()(cudaEvent_t event) const { cudaEventDestroy(event); }
  };
  std::unique_ptr<CUevent_st, Destroy> event_;
};

inline void fork(const StreamGuard& from, const StreamGuard& to) { Event(from).block(to); }

// A graph that is being captured may only join a stream of its own. This makes `to` one, and gives
// a join nothing to wait for: an edge from `from`'s last kernel would delay the one after the join.
void add_to_capture(const StreamGuard& from, const StreamGuard& to);

}  // namespace slotmap
