#include "block_table/rows.h"

#include <algorithm>
#include <cstring>
#include <new>
#include <ranges>

namespace slotmap::block_table {

Rows::Rows(int num_rows, int width)
    : width_(width),
      ids_(static_cast<int32_t*>(std::calloc(int64_t{num_rows} * width + 1, sizeof(int32_t)))),
      lengths_(num_rows),
      device_rows_(num_rows) {
  if (!ids_) throw std::bad_alloc();
  pending_.reserve(num_rows);
}

void Rows::mark_changed(int row, int from_column) noexcept {
  DeviceRow& device = device_rows_[row];
  device.kept = std::min(device.kept, from_column);
  if (device.is_pending) return;
  device.is_pending = true;
  pending_.push_back(row);
}

void Rows::truncate(int row, int length) noexcept {
  if (length >= lengths_[row]) return;
  std::fill(row_ids(row) + length, row_ids(row) + lengths_[row], 0);
  lengths_[row] = length;
  mark_changed(row, length);
}

void Rows::append(int row, std::span<const int32_t> ids) noexcept {
  if (ids.empty()) return;
  std::ranges::copy(ids, row_ids(row) + lengths_[row]);
  mark_changed(row, lengths_[row]);
  lengths_[row] += ids.size();
}

void Rows::assign(int row, std::span<const int32_t> ids) noexcept {
  const std::span<const int32_t> old_ids(row_ids(row), lengths_[row]);
  const int kept = std::ranges::mismatch(ids, old_ids).in1 - ids.begin();
  truncate(row, kept);
  append(row, ids.subspan(kept));
}

void Rows::move(int source, int target) noexcept {
  if (source == target) return;
  truncate(target, 0);
  append(target, {row_ids(source), static_cast<size_t>(lengths_[source])});
  truncate(source, 0);
}

void Rows::swap(int a, int b) noexcept {
  const int longer = std::max(lengths_[a], lengths_[b]);
  if (a == b || longer == 0) return;
  std::swap_ranges(row_ids(a), row_ids(a) + longer, row_ids(b));
  std::swap(lengths_[a], lengths_[b]);
  mark_changed(a, 0);
  mark_changed(b, 0);
}

void Rows::clear() noexcept {
  for (int row = 0; row < num_rows(); ++row) truncate(row, 0);
  std::ranges::fill(device_rows_, DeviceRow{});
  pending_.clear();
}

void Rows::invalidate_device() noexcept {
  for (int row = 0; row < num_rows(); ++row) {
    mark_changed(row, 0);
    device_rows_[row].length = width_;
  }
}

Rows::Packed Rows::pack_edits(std::span<std::byte> payload, int offset) {
  constexpr int kEditWords = sizeof(RowEdit) / sizeof(int32_t);
  RowEdit* const edits = reinterpret_cast<RowEdit*>(payload.data() + offset);
  int free_words = (payload.size() - offset) / sizeof(int32_t);
  int num_edits = 0;
  size_t num_whole = 0;
  for (const int row : std::views::reverse(pending_)) {
    if (free_words <= kEditWords) break;
    const DeviceRow& device = device_rows_[row];
    const int length = std::min(lengths_[row], device.kept + free_words - kEditWords);
    edits[num_edits++] = {
        .row = row, .kept = device.kept, .length = length, .old_length = device.length};
    free_words -= kEditWords + length - device.kept;
    num_whole += length == lengths_[row];
  }

  // The kernel searches the edits by row. Runners mostly make them in that order.
  const std::span taken(edits, num_edits);
  std::ranges::reverse(taken);
  if (!std::ranges::is_sorted(taken, {}, &RowEdit::row)) {
    std::ranges::sort(taken, {}, &RowEdit::row);
  }

  offset += taken.size_bytes();
  for (RowEdit& edit : taken) {
    const int bytes = (edit.length - edit.kept) * sizeof(int32_t);
    std::memcpy(payload.data() + offset, row_ids(edit.row) + edit.kept, bytes);
    edit.ids_offset = offset;
    offset += bytes;
  }
  return {.num_edits = num_edits, .end = offset, .is_complete = num_whole == pending_.size()};
}

void Rows::mark_uploaded(std::span<const RowEdit> edits) noexcept {
  int num_whole = 0;  // whole rows are on top of the stack: only the deepest may be partial
  for (const RowEdit& edit : edits) {
    const bool is_whole = edit.length == lengths_[edit.row];
    device_rows_[edit.row] = {.length = edit.length, .kept = edit.length, .is_pending = !is_whole};
    num_whole += is_whole;
  }
  pending_.resize(pending_.size() - num_whole);
}

}  // namespace slotmap::block_table
