// One step of a table: upload edits, gather rows, map slots. The CPU and the GPU run this code.
//
// The three parts run at once, in no order. That is safe because readers never look at what the
// upload writes: they take an edited row's new ids and length from the edit itself.
#pragma once

#include <cstddef>

#include "block_table/slot.h"

namespace slotmap::block_table {

// Any run of changes to a row comes to this: keep a prefix, put ids after it, zero what is left.
struct RowEdit {
  int row;
  int kept;        // columns [0, kept) stay
  int length;      // columns [kept, length) take the new ids
  int old_length;  // columns [length, old_length) become 0
  int ids_offset;  // of the new ids in the payload, in bytes
};

// One KV-cache group, as a step sees it.
struct GroupStep {
  int32_t* table;    // [num_rows, width]; 0 outside the live blocks
  int32_t* lengths;  // [num_rows]: live blocks
  int32_t* gathered;
  int64_t gathered_stride;  // between rows, in elements
  // [num_rows]: each gathered row is 0 from this column on, which makes a gather cost what the
  // live blocks do, at any width. It lives on the device since the host cannot see graph replays.
  // Null for a caller's `out`, which is written to its full width.
  int32_t* dirty_lengths;
  int64_t* num_unmapped;
  Paging paging;
  int width;
  int window_reach;  // in tokens; 0 for no window
  bool has_slots;
  int edits_offset;  // in the payload, in bytes; sorted by row, at most one for each
  int num_edits;
};

struct Step {
  Batch batch;
  Slots slots;                  // of the first group; of size 0 if none are wanted
  int64_t slots_group_stride;   // in bytes
  Indices num_computed_tokens;  // [num_rows]; if absent, no window is masked
  int num_groups;
  int num_rows;
  int num_gathered_rows;  // the batch's rows, then rows of zeros
  int num_idle_rows;      // after those, to be zeroed where an earlier step left them dirty
  int max_edits;          // in any one group
};

// All that a step needs travels as its kernel's parameter, which CUDA copies during the launch. So
// there is no staging buffer for the host to overwrite, and no table of pointers on the device.
template <int kPayloadBytes>
struct Packet {
  Step step;
  alignas(GroupStep) std::byte payload[kPayloadBytes];  // every GroupStep, then edits and ids
};

constexpr int kMaxPayloadBytes = 32000;
using FullPacket = Packet<kMaxPayloadBytes>;
static_assert(sizeof(FullPacket) <= 32764, "CUDA's limit on a kernel's parameters");

// A thread's place among those that share a row.
struct Lane {
  int index;
  int count;
};

// A row as it stands once the step's edits are in.
struct Row {
  const int32_t* old_ids;
  const int32_t* new_ids;
  int kept;
  int length;

  SLOTMAP_HOST_DEVICE int32_t operator[](int column) const {
    return column < kept ? old_ids[column] : column < length ? new_ids[column - kept] : 0;
  }
};

// The work of one group in a step.
class GroupWork {
 public:
  SLOTMAP_HOST_DEVICE GroupWork(const Step& step, const std::byte* payload, int group_idx)
      : num_rows(step.num_rows),
        width(reinterpret_cast<const GroupStep*>(payload)[group_idx].width),
        step_(step),
        payload_(payload),
        group_(reinterpret_cast<const GroupStep*>(payload)[group_idx]),
        slots_(step.slots) {
    slots_.data += group_idx * step.slots_group_stride;
  }

  const int num_rows, width;

  SLOTMAP_HOST_DEVICE const GroupStep& group() const { return group_; }

  SLOTMAP_HOST_DEVICE int64_t block(int row_idx, int column) const {
    if (const RowEdit* edit = find_edit(row_idx)) {
      return column < edit->length ? edited_row(*edit)[column] : -1;
    }
    // The id is loaded beside the length; behind a test of the length, it would wait for it.
    return table_row(row_idx)[column] | -int{column >= group_.lengths[row_idx]};
  }

  SLOTMAP_HOST_DEVICE void store_slot(int t, int64_t slot) const { slots_.store(t, slot); }

  // Returns whether the token must be counted as unmapped.
  SLOTMAP_HOST_DEVICE bool map_token(int t) const {
    const Token token = group_.has_slots ? find_token(step_.batch, t) : Token{kNoRow};
    const int64_t slot = slot_of(token, group_.paging, *this, slots_.max_slot());
    store_slot(t, slot);
    return slot == kUnmapped;
  }

  SLOTMAP_HOST_DEVICE int dirty_length(int req) const {
    return group_.dirty_lengths ? clamp_to_width(group_.dirty_lengths[req]) : width;
  }

  // Returns the row's new dirty length, to be stored once every lane has read the old one.
  // A lane has kInFlight loads under way at once: by themselves they could not pass a store.
  template <int kInFlight>
  SLOTMAP_HOST_DEVICE int gather_row(int req, Lane lane) const {
    const int dirty = dirty_length(req);
    const int64_t row_idx = req < step_.batch.num_reqs ? step_.batch.row_of(req) : kNoRow;
    const bool has_row = 0 <= row_idx && row_idx < num_rows;
    const Row row = has_row ? find_row(row_idx) : Row{};
    const int first = has_row ? first_column_in_window(row_idx) : 0;

    int32_t* target = group_.gathered + req * group_.gathered_stride;
    const int end = std::max(row.length, dirty);
    for (int base = lane.index; base < end; base += kInFlight * lane.count) {
      int32_t ids[kInFlight];
      for (int i = 0, column = base; i < kInFlight; ++i, column += lane.count) {
        ids[i] = first <= column && column < row.length ? row[column] : 0;
      }
      for (int i = 0, column = base; i < kInFlight; ++i, column += lane.count) {
        if (column < end) target[column] = ids[i];
      }
    }
    return row.length;
  }

  SLOTMAP_HOST_DEVICE void zero_gathered_row(int req, int dirty, Lane lane) const {
    int32_t* target = group_.gathered + req * group_.gathered_stride;
    for (int column = lane.index; column < dirty; column += lane.count) target[column] = 0;
  }

  SLOTMAP_HOST_DEVICE void apply_edit(int edit_idx, Lane lane) const {
    const RowEdit edit = edits()[edit_idx];
    const Row row = edited_row(edit);
    int32_t* target = table_row(edit.row);
    const int end = std::max(edit.length, edit.old_length);
    for (int column = edit.kept + lane.index; column < end; column += lane.count) {
      target[column] = row[column];
    }
    if (lane.index == 0) group_.lengths[edit.row] = edit.length;
  }

 private:
  // Device memory may hold anything after a runner has put it to sleep. -1 means the full width.
  SLOTMAP_HOST_DEVICE int clamp_to_width(int32_t length) const {
    return std::min<uint32_t>(length, width);
  }

  SLOTMAP_HOST_DEVICE const RowEdit* edits() const {
    return reinterpret_cast<const RowEdit*>(payload_ + group_.edits_offset);
  }

  SLOTMAP_HOST_DEVICE const RowEdit* find_edit(int row_idx) const {
    for (int low = 0, high = group_.num_edits; low < high;) {
      const int middle = (low + high) / 2;
      const RowEdit* edit = edits() + middle;
      if (edit->row == row_idx) return edit;
      edit->row < row_idx ? low = middle + 1 : high = middle;
    }
    return nullptr;
  }

  SLOTMAP_HOST_DEVICE int32_t* table_row(int row_idx) const {
    return group_.table + int64_t{row_idx} * width;
  }

  SLOTMAP_HOST_DEVICE Row edited_row(const RowEdit& edit) const {
    return {.old_ids = table_row(edit.row),
            .new_ids = reinterpret_cast<const int32_t*>(payload_ + edit.ids_offset),
            .kept = edit.kept,
            .length = edit.length};
  }

  SLOTMAP_HOST_DEVICE Row find_row(int row_idx) const {
    if (const RowEdit* edit = find_edit(row_idx)) return edited_row(*edit);
    const int length = clamp_to_width(group_.lengths[row_idx]);
    return {.old_ids = table_row(row_idx), .kept = length, .length = length};
  }

  // Blocks below the window may have been freed and reused, and attention may still load them.
  SLOTMAP_HOST_DEVICE int first_column_in_window(int row_idx) const {
    if (group_.window_reach == 0 || !step_.num_computed_tokens) return 0;
    const int64_t num_computed = step_.num_computed_tokens[row_idx];
    if (num_computed <= group_.window_reach) return 0;
    const int64_t column = group_.paging.block_size.divide(num_computed - group_.window_reach);
    return std::min<int64_t>(column, width);
  }

  const Step& step_;
  const std::byte* payload_;
  const GroupStep group_;
  Slots slots_;
};

}  // namespace slotmap::block_table
