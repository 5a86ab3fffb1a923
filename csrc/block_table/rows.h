// The host's copy of one group's table, and how far the device's copy lags behind it.
#pragma once

#include <cstdlib>
#include <memory>
#include <span>
#include <vector>

#include "block_table/step.h"

namespace slotmap::block_table {

// Callers check rows and capacity first. No edit throws, so an edit to many groups is all or none.
class Rows {
 public:
  Rows(int num_rows, int width);

  int num_rows() const { return static_cast<int>(lengths_.size()); }
  int width() const { return width_; }
  const int32_t* ids() const { return ids_.get(); }  // [num_rows, width]; 0 past each length
  const int32_t* lengths() const { return lengths_.data(); }

  void truncate(int row, int length) noexcept;
  void append(int row, std::span<const int32_t> ids) noexcept;
  void assign(int row, std::span<const int32_t> ids) noexcept;  // keeps the prefix that agrees
  void move(int source, int target) noexcept;                   // leaves the source empty
  void swap(int a, int b) noexcept;
  void clear() noexcept;  // the caller zeroes the device's copy
  // The device's copy may hold anything: every row is pending, to its full width.
  void invalidate_device() noexcept;

  bool has_pending() const { return !pending_.empty(); }

  struct Packed {
    int num_edits;
    int end;  // the offset of the payload's first free byte
    bool is_complete;
  };
  // Writes pending edits at `offset`, then their ids, as far as the payload holds them. A long row
  // goes in pieces, each an edit in its own right.
  Packed pack_edits(std::span<std::byte> payload, int offset);
  // Call it once the edits are launched, with no change to the rows since they were packed.
  void mark_uploaded(std::span<const RowEdit> edits) noexcept;

 private:
  struct DeviceRow {
    int length = 0;
    int kept = 0;  // this many leading ids are the same on the host
    bool is_pending = false;
  };
  struct Free {
    void operator()(int32_t* ids) const { std::free(ids); }
  };

  int32_t* row_ids(int row) { return ids_.get() + int64_t{row} * width_; }
  void mark_changed(int row, int from_column) noexcept;

  int width_;
  std::unique_ptr<int32_t[], Free> ids_;  // from calloc: pages that no row reaches cost nothing
  std::vector<int32_t> lengths_;
  std::vector<DeviceRow> device_rows_;
  std::vector<int> pending_;  // a stack of rows, each once; reserved in full
};

}  // namespace slotmap::block_table
