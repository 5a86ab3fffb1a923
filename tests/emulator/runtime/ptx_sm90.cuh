// csrc/runtime/ptx_sm90.cuh, as the PTX manual describes each instruction. Copies land at once.
#pragma once

#include "runtime/ptx.cuh"

namespace slotmap::ptx {

inline void cluster_arrive() {
  thread->cluster_phase = emulator::grid->cluster_barrier.phase;
  emulator::grid->cluster_barrier.arrive();
}

inline void cluster_wait() {
  emulator::wait_past(emulator::grid->cluster_barrier.phase, thread->cluster_phase);
}

inline bool elect_one() { return __syncwarp(), threadIdx.x % kWarpSize == 0; }

class alignas(8) Mbarrier {
 public:
  void init(int arrivals) { phase_ = 0, arrivals_ = pending_ = arrivals, bytes_ = 0; }
  static void fence_init() {}

  void arrive(int expected_bytes = 0) {
    require(pending_ > 0, "a phase must not get more arrivals than it expects");
    --pending_;
    count(-expected_bytes);
  }

  void count(int bytes) {
    bytes_ -= bytes;
    if (pending_ == 0 && bytes_ == 0) ++phase_, pending_ = arrivals_;
  }

  void wait(int phase) {
    while ((phase_ ^ phase) % 2 == 0) emulator::wait_past(phase_, phase_);
  }
  void wait_for_cluster(int phase) { wait(phase); }

 private:
  emulator::Phase phase_;
  uint64_t arrivals_ : 12, pending_ : 12;
  int64_t bytes_ : 24;
};
static_assert(sizeof(Mbarrier) == 8);

template <class Value>
void st_async(Value value, int rank, void* to, Mbarrier& barrier) {
  copy_aligned(emulator::in_cta(to, rank), &value, sizeof value, sizeof value);
  static_cast<Mbarrier*>(emulator::in_cta(&barrier, rank))->count(sizeof value);
}

inline void tma_load_1d(void* shared, const void* global, int bytes, Mbarrier& barrier) {
  copy_aligned(shared, global, bytes, 16);
  barrier.count(bytes);
}

// Of rows of 128 bytes, with the swizzle of that width.
inline void tma_load(void* shared, const CUtensorMap& opaque_map, int y, int z, Mbarrier& barrier,
                     CachePolicy) {
  const auto& map = reinterpret_cast<const emulator::TensorMap&>(opaque_map);
  const unsigned rows = map.box[1] * map.box[2] * map.box[3];
  for (unsigned row = 0; row < rows; ++row) {
    const uint64_t at[] = {0, y + row % map.box[1], z + row / map.box[1] % map.box[2],
                           row / map.box[1] / map.box[2]};
    bool is_inside = true;
    uint64_t offset = 0;
    for (int dim = 1; dim < 4; ++dim) {
      is_inside &= at[dim] < map.sizes[dim];
      offset += at[dim] * map.strides[dim];
    }
    for (unsigned vector = 0; vector < 8; ++vector) {
      char* const to = static_cast<char*>(shared) + row * 128 + (vector ^ row % 8) * 16;
      std::memset(to, 0, 16);
      if (is_inside) copy_aligned(to, map.data + offset + vector * 16, 16, 16);
    }
  }
  barrier.count(rows * 128);
}

inline void tma_prefetch(const CUtensorMap&, int, int) {}
inline void fence_proxy_async() {}

template <int kFrom, int kTo>
void setmaxnreg() {}

}  // namespace slotmap::ptx
