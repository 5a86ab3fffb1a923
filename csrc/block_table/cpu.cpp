// The kernels' loops, for CPU tensors.
#include "block_table/launch.h"

namespace slotmap::block_table {

void run_step_on_cpu(const FullPacket& packet) {
  constexpr Lane kAlone = {.index = 0, .count = 1};
  const Step& step = packet.step;
  for (int group_idx = 0; group_idx < step.num_groups; ++group_idx) {
    const GroupWork work(step, packet.payload, group_idx);
    const GroupStep& group = work.group();
    for (int t = 0; t < step.slots.size; ++t) *group.num_unmapped += work.map_token(t);
    for (int req = 0; req < step.num_gathered_rows + step.num_idle_rows; ++req) {
      const int length = work.gather_row<1>(req, kAlone);
      if (group.dirty_lengths) group.dirty_lengths[req] = length;
    }
    // Last, the GPU's hardest order, so that a reader who misses an edit fails on the CPU too.
    for (int edit_idx = 0; edit_idx < group.num_edits; ++edit_idx) {
      work.apply_edit(edit_idx, kAlone);
    }
  }
}

void run_plain_mapping_on_cpu(const PlainMapping& mapping) {
  for (int t = 0; t < mapping.slots.size; ++t) mapping.map_token(t);
}

}  // namespace slotmap::block_table
