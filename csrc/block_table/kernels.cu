// The block-table kernels, which deal out the work of step.h and slot.h.
//
// step_kernel uploads row edits, gathers rows and maps slots in one launch. Grid: (jobs, KV-cache
// groups), and a CTA owns one of the Jobs below. plain_mapping_kernel maps slots for a table that
// the caller owns. Grid: slots / 256, and a thread owns a slot.
//
// Every thread does its PDL wait before it launches dependents or exits: see ptx.cuh.
#include "block_table/launch.h"
#include "runtime/launch.h"
#include "runtime/ptx.cuh"

namespace slotmap::block_table {
namespace {

constexpr int kThreads = 256;
constexpr int kSlotsPerPad = 2048;  // a CTA takes longer to start than to store a few more
constexpr int kIdsInFlight = 1024;  // in the gather of one row

// Along the grid's x, a CTA has one of five jobs, in this order.
struct Jobs {
  int map;     // kThreads slots each, as far as the batch has positions
  int pad;     // kSlotsPerPad of the remaining slots each
  int gather;  // one row each
  int sweep;   // kWarpSize idle rows each
  int edit;    // one edit each

  SLOTMAP_HOST_DEVICE explicit Jobs(const Step& step)
      : map(ceil_div<unsigned>(std::min(step.batch.num_tokens, step.slots.size), kThreads)),
        pad(ceil_div<unsigned>(std::max(step.slots.size - map * kThreads, 0), kSlotsPerPad)),
        gather(step.num_gathered_rows),
        sweep(ceil_div<unsigned>(step.num_idle_rows, kWarpSize)),
        edit(step.max_edits) {}

  unsigned total() const { return map + pad + gather + sweep + edit; }
};

SLOTMAP_DEVICE Lane cta_lane() { return {static_cast<int>(threadIdx.x), kThreads}; }

// Has its own PDL wait: with the wait after the choice of job, the kernel ends sooner.
SLOTMAP_DEVICE void map(const GroupWork& work, int t, int num_slots) {
  ptx::pdl_wait_and_launch_dependents();
  if (t >= num_slots) return;
  if (work.map_token(t)) {
    atomicAdd(reinterpret_cast<unsigned long long*>(work.group().num_unmapped), 1);
  }
}

SLOTMAP_DEVICE void pad(const GroupWork& work, int first, int num_slots) {
#pragma unroll
  for (int offset = 0; offset < kSlotsPerPad; offset += kThreads) {
    const int t = first + offset + threadIdx.x;
    if (t < num_slots) work.store_slot(t, kPadSlot);
  }
}

SLOTMAP_DEVICE void gather(const GroupWork& work, int req) {
  const int length = work.gather_row<kIdsInFlight / kThreads>(req, cta_lane());
  __syncthreads();  // every warp has read the old dirty length
  if (threadIdx.x == 0 && work.group().dirty_lengths) work.group().dirty_lengths[req] = length;
}

// Idle rows are nearly always clean already. Every warp reads the same dirty lengths, one a lane.
SLOTMAP_DEVICE void sweep(const GroupWork& work, int first_req, int end_req) {
  const int req = first_req + threadIdx.x % kWarpSize;
  const int dirty = req < end_req ? work.dirty_length(req) : 0;
  for (unsigned left = __ballot_sync(kFullMask, dirty > 0); left != 0; left &= left - 1) {
    const int lane = __ffs(left) - 1;
    work.zero_gathered_row(first_req + lane, __shfl_sync(kFullMask, dirty, lane), cta_lane());
  }
  __syncthreads();  // every warp has read the old dirty lengths
  if (threadIdx.x < kWarpSize && dirty > 0) work.group().dirty_lengths[req] = 0;
}

// __grid_constant__ lets us index the packet in place; without it each thread would copy it.
template <int kPayloadBytes>
__global__ void __launch_bounds__(kThreads)
    step_kernel(const __grid_constant__ Packet<kPayloadBytes> packet) {
  const Step& step = packet.step;
  const GroupWork work(step, packet.payload, blockIdx.y);
  const Jobs jobs(step);

  int job = blockIdx.x;
  if (job < jobs.map) return map(work, job * kThreads + threadIdx.x, step.slots.size);
  ptx::pdl_wait_and_launch_dependents();  // for all the other jobs
  job -= jobs.map;
  if (job < jobs.pad) return pad(work, jobs.map * kThreads + job * kSlotsPerPad, step.slots.size);
  job -= jobs.pad;
  if (job < jobs.gather) return gather(work, job);
  job -= jobs.gather;
  if (job < jobs.sweep) {
    const int first_idle = step.num_gathered_rows;
    return sweep(work, first_idle + job * kWarpSize, first_idle + step.num_idle_rows);
  }
  job -= jobs.sweep;
  if (job < work.group().num_edits) work.apply_edit(job, cta_lane());
}

__global__ void __launch_bounds__(kThreads)
    plain_mapping_kernel(const __grid_constant__ PlainMapping mapping) {
  ptx::pdl_wait_and_launch_dependents();
  const int t = blockIdx.x * kThreads + threadIdx.x;
  if (t < mapping.slots.size) mapping.map_token(t);
}

// A launch copies the whole parameter, used or not, so the kernel comes in several sizes.
template <int kSize, int... kLarger>
struct StepKernels {
  static void load_all() {
    load(step_kernel<kSize>);
    (load(step_kernel<kLarger>), ...);
  }

  static void launch_smallest(const FullPacket& packet, int payload_bytes, const LaunchShape& shape,
                              const StreamGuard& on) {
    if constexpr (sizeof...(kLarger) > 0) {
      if (payload_bytes > kSize) {
        return StepKernels<kLarger...>::launch_smallest(packet, payload_bytes, shape, on);
      }
    }
    // A smaller packet is a prefix of the full one.
    launch(step_kernel<kSize>, shape, on, reinterpret_cast<const Packet<kSize>&>(packet));
  }
};

using Kernels = StepKernels<768, 3840, 12288, kMaxPayloadBytes>;

}  // namespace

void load_kernels(int device_index) {
  const StreamGuard on(find_gpu(device_index), nullptr);
  Kernels::load_all();
  load(plain_mapping_kernel);
}

void launch_step(const FullPacket& packet, int payload_bytes, const StreamGuard& on) {
  const dim3 grid(Jobs(packet.step).total(), packet.step.num_groups);
  Kernels::launch_smallest(packet, payload_bytes, {.grid = grid, .block = kThreads}, on);
}

void launch_plain_mapping(const PlainMapping& mapping, const StreamGuard& on) {
  const unsigned grid = ceil_div(mapping.slots.size, kThreads);
  launch(plain_mapping_kernel, {.grid = grid, .block = kThreads}, on, mapping);
}

}  // namespace slotmap::block_table
