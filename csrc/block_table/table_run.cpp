// Packs a planned step with the pending edits, and sends it to the device.
#include "block_table/table.h"

namespace slotmap::block_table {
namespace {

constexpr int kGroupsPerLaunch = 128;
static_assert(kGroupsPerLaunch * sizeof(GroupStep) < kMaxPayloadBytes / 2, "edits need room too");

bool has_work(const Step& step) {
  return step.slots.size > 0 || step.num_gathered_rows > 0 || step.num_idle_rows > 0;
}

bool has_pending(const std::shared_ptr<Group>& group) { return group->rows.has_pending(); }

// Runs `step` for groups that fit one launch. It may be called without the GIL.
void send(const Queue& queue, const Step& step, std::span<const std::shared_ptr<Group>> groups,
          bool uploads, std::span<const Tensor> gather_out) {
  const int num_groups = groups.size();
  FullPacket packet;  // not zeroed: that would cost more than the rest of the call
  const std::span steps(reinterpret_cast<GroupStep*>(packet.payload), groups.size());
  for (int g = 0; g < num_groups; ++g) {
    steps[g] = groups[g]->step;
    if (gather_out.empty()) continue;
    steps[g].gathered = gather_out[g].data<int32_t>();
    steps[g].gathered_stride = gather_out[g].stride(0);
    steps[g].dirty_lengths = nullptr;
  }

  // Edits that overflow a packet go ahead in packets of their own; the step joins the last.
  for (bool is_last = false; !is_last;) {
    is_last = true;
    int end = steps.size_bytes(), max_edits = 0;
    for (int g = 0; uploads && g < num_groups; ++g) {
      const Rows::Packed packed = groups[g]->rows.pack_edits(packet.payload, end);
      steps[g].edits_offset = std::exchange(end, packed.end);
      steps[g].num_edits = packed.num_edits;
      max_edits = std::max(max_edits, packed.num_edits);
      is_last &= packed.is_complete;
    }
    packet.step = is_last ? step : Step{};
    packet.step.num_groups = num_groups;
    packet.step.num_rows = groups.front()->rows.num_rows();
    packet.step.max_edits = max_edits;
    if (max_edits > 0 || has_work(packet.step)) queue.run(packet, end);

    // Only now, so that a launch that throws leaves its edits pending.
    for (int g = 0; uploads && g < num_groups; ++g) {
      const auto* first = reinterpret_cast<const RowEdit*>(packet.payload + steps[g].edits_offset);
      groups[g]->rows.mark_uploaded({first, first + steps[g].num_edits});
    }
  }
}

}  // namespace

// Makes the next launch rewrite whatever a caller may have written to. A capture runs nothing, so
// there it is left to the commit before the replay.
void Table::heal(const Queue& queue, Sync sync) {
  for (const auto& group : groups_) {
    if (sync.tables && group->table.has_suspect_rows(num_rows_) && !queue.is_capturing()) {
      group->table.trust_rows(num_rows_);
      group->rows.invalidate_device();
    }
    if (group->gathered.has_suspect_rows(sync.num_gathered_rows) && !queue.is_capturing()) {
      group->gathered.trust_rows(sync.num_gathered_rows);
      queue.submit([&] { queue.fill(group->dirty_lengths, -1, sync.num_gathered_rows); });
    }
  }
}

void Table::run(const char* op, const Step& planned, Sync sync,
                std::span<const Tensor> gather_out) {
  if (groups_.empty()) return;
  for (const auto& group : groups_) {
    if (sync.tables) group->table.look_for_writes();
    if (sync.num_gathered_rows > 0) group->gathered.look_for_writes();
  }
  const Queue queue(device());
  Lock lock = lock_buffers(op, queue);
  heal(queue, sync);
  const bool uploads = sync.tables && std::ranges::any_of(groups_, has_pending);
  if (!uploads && !has_work(planned)) return;

  queue.submit([&] {
    if (uploads && queue.is_capturing()) {
      // Each replay would upload these edits again, over whatever the rows hold by then.
      throw std::runtime_error(concat(op, ": edits are pending during graph capture; call ",
                                      "commit_block_table() before the capture and each replay"));
    }
    for (int first = 0; first < num_groups(); first += kGroupsPerLaunch) {
      const int count = std::min(kGroupsPerLaunch, num_groups() - first);
      Step step = planned;
      if (step.slots.size > 0) step.slots.data += first * step.slots_group_stride;
      send(queue, step, std::span(groups_).subspan(first, count), uploads,
           gather_out.empty() ? gather_out : gather_out.subspan(first, count));
    }
  });
  lock.unlock();

  const bool gathers = planned.num_gathered_rows + planned.num_idle_rows > 0;
  tell_autograd({.slots = planned.slots.data == slots_.data(),
                 .tables = uploads,
                 .gathered = gathers && gather_out.empty()});
}

}  // namespace slotmap::block_table
