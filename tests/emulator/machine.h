// Runs a grid on the CPU: a cluster at a time, and each of its threads on a stack of its own.
//
// Only one thread ever runs. A warp goes as far as it can before another gets a turn, in an order
// that changes with every CTA, so a missing barrier shows as a wrong result.
#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <cstdint>
#include <deque>
#include <functional>
#include <span>
#include <vector>

namespace emulator {

using Phase = uint16_t;

struct Barrier {
  Phase phase = 0;
  int expected = 0, arrived = 0;

  void arrive() { ++arrived, settle(); }
  void leave() { --expected, settle(); }  // for a thread that has ended
  void sync();

 private:
  void settle() {
    if (arrived == expected) arrived = 0, ++phase;
  }
};

using Words = std::array<uint32_t, 6>;
using Lanes = std::array<Words, 32>;

struct Warp : Barrier {
  Lanes brought[2];
};

struct Copy {
  void* to;
  const void* from;
};

struct Cta {
  uint3 index;
  std::vector<Warp> warps;
  std::array<Barrier, 16> barriers;
  std::span<char> dynamic_shared;
  char* static_shared;  // any one address in it
  bool has_waited;
};

struct Thread {
  uint3 index;
  Cta* cta;
  bool has_waited;
  Phase cluster_phase;
  std::vector<Copy> open_copies;
  std::deque<std::vector<Copy>> copy_groups;
};

struct Grid {
  dim3 size, block;
  size_t shared_bytes;
  dim3 cluster_shape;
  std::function<void()> kernel;

  bool launches_dependents = false;
  std::vector<Cta> cluster;
  Barrier cluster_barrier;

  unsigned cluster_size() const { return cluster_shape.x * cluster_shape.y; }
};

extern Grid* grid;
extern Thread* thread;

void run(Grid& grid);

// For the running thread.
void wait_past(const Phase& phase, Phase old);
const Lanes& exchange(const Words& mine);  // with the whole warp
void* in_cta(void* shared, int rank);
void require(bool condition, const char* rule);

}  // namespace emulator
