// From a token's place in the batch to its slot in the cache. The CPU and the GPU run this code.
#pragma once

#include <algorithm>
#include <bit>

#include "runtime/common.h"

namespace slotmap::block_table {

constexpr int64_t kPadSlot = -1;
constexpr int64_t kUnmapped = -2;  // stored as kPadSlot, but counted
constexpr int64_t kNoRow = -1;     // the row of padding, and of a dummy request

// A vector of int32 or int64, whose contents nothing may trust.
//
// An element is read as two words, and an int32's second word is its own sign. With a branch or a
// ?: on the type, the GPU would wait for each element before it asked for the next.
class Indices {
 public:
  Indices() = default;
  Indices(const void* data, int64_t stride, DType dtype)
      : data_(static_cast<const char*>(data)),
        byte_stride_(stride * size_of(dtype)),
        high_offset_(dtype == DType::kInt64 ? 4 : 0),
        high_shift_(dtype == DType::kInt64 ? 0 : 31) {}

  SLOTMAP_HOST_DEVICE explicit operator bool() const { return data_ != nullptr; }

  SLOTMAP_HOST_DEVICE int64_t operator[](uint32_t i) const { return at(i * byte_stride_); }

  SLOTMAP_HOST_DEVICE int64_t at(int64_t byte_offset) const {
    const auto low = *reinterpret_cast<const uint32_t*>(data_ + byte_offset);
    const auto high = *reinterpret_cast<const int32_t*>(data_ + byte_offset + high_offset_);
    return int64_t{high >> high_shift_} << 32 | low;
  }

 private:
  const char* data_;
  int64_t byte_stride_;
  uint32_t high_offset_, high_shift_;
};

struct Batch {
  Indices query_start_loc;  // [num_reqs + 1]; if absent, request i has token i alone
  Indices positions;        // [num_tokens]
  Indices idx_mapping;      // [num_reqs]; if absent, request i has row i
  int num_reqs;
  int num_tokens;

  SLOTMAP_HOST_DEVICE int64_t row_of(int req) const { return idx_mapping ? idx_mapping[req] : req; }
};

struct Token {
  int64_t row;
  int64_t position;
};

// Finds the request whose range of query_start_loc holds token `t`. The loads stay in bounds and
// the search ends whatever query_start_loc holds, sorted or not.
SLOTMAP_HOST_DEVICE Token find_token(const Batch& batch, int t) {
  if (t >= batch.num_tokens || batch.num_reqs == 0) return {kNoRow};
  const Indices& starts = batch.query_start_loc;
  if (!starts) {
    return t < batch.num_reqs ? Token{batch.row_of(t), batch.positions[t]} : Token{kNoRow};
  }

  // This guess is right for decodes and for one prefill after them, and then all five loads share
  // one trip to memory. A && in place of a & would put them in series.
  const int guess = std::min(t, batch.num_reqs - 1);
  const Token token = {batch.row_of(guess), batch.positions[t]};
  const bool is_real = t < starts[batch.num_reqs];
  if (is_real & (starts[guess] <= t) & (t < starts[guess + 1])) return token;
  if (!is_real || t < starts[0]) return {kNoRow};

  int low = 0, high = batch.num_reqs;  // starts[low] <= t < starts[high]
  while (high - low > 1) {
    const int middle = low + (high - low) / 2;
    (starts[middle] <= t ? low : high) = middle;
  }
  return {batch.row_of(low), token.position};
}

// Divides numbers that are not negative. A GPU takes about 100 cycles unless it can shift.
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(uint32_t value)
      : value_(value), shift_(std::has_single_bit(value) ? std::countr_zero(value) : -1) {}

  SLOTMAP_HOST_DEVICE int64_t value() const { return value_; }
  SLOTMAP_HOST_DEVICE int64_t divide(uint64_t n) const {
    return shift_ >= 0 ? n >> shift_ : n / value_;
  }

 private:
  uint32_t value_;
  int shift_;
};

// How a request's positions are dealt to ranks, and a rank's share is cut into blocks.
struct Paging {
  Divisor block_size;  // the kernel block size
  Divisor cp_size;     // 1 for a group that every rank holds whole
  Divisor cp_interleave;
  int cp_rank;
};

// The slot formula. `table` has num_rows, width, and block(row, column), which is negative for a
// column that is not live. A slot above `max_slot` is unmapped too.
template <class Table>
SLOTMAP_HOST_DEVICE int64_t slot_of(Token token, const Paging& paging, const Table& table,
                                    uint64_t max_slot) {
  if (token.row == kNoRow) return kPadSlot;
  if ((token.row < 0) | (token.row >= table.num_rows) | (token.position < 0)) return kUnmapped;

  int64_t position = token.position;
  if (paging.cp_size.value() > 1) {
    const int64_t run = paging.cp_interleave.divide(position);
    const int64_t round = paging.cp_size.divide(run);
    if (run - round * paging.cp_size.value() != paging.cp_rank) return kPadSlot;
    position -= (run - round) * paging.cp_interleave.value();  // less the other ranks' runs
  }

  const int64_t column = paging.block_size.divide(position);
  if (column >= table.width) return kUnmapped;
  const int64_t block = table.block(token.row, column);
  const uint64_t slot =
      position + (static_cast<uint64_t>(block) - column) * paging.block_size.value();
  return (block < 0) | (slot > max_slot) ? kUnmapped : static_cast<int64_t>(slot);
}

// Where slots go: a vector of int32 or int64. All `size` of them are written, since a graph may
// read past the batch.
struct Slots {
  char* data;
  int64_t byte_stride;
  int size;
  bool is_int32;

  SLOTMAP_HOST_DEVICE uint64_t max_slot() const { return is_int32 ? INT32_MAX : INT64_MAX; }

  SLOTMAP_HOST_DEVICE void store(int t, int64_t slot) const {
    char* const target = data + t * byte_stride;
    if (slot == kUnmapped) slot = kPadSlot;
    if (is_int32) {
      *reinterpret_cast<int32_t*>(target) = static_cast<int32_t>(slot);
    } else {
      *reinterpret_cast<int64_t*>(target) = slot;
    }
  }
};

// A table that the caller owns, in which every id from 0 up counts as live.
struct PlainTable {
  Indices entries;
  int64_t row_bytes, column_bytes;  // strides
  int64_t num_rows, width;
  int64_t max_id;  // the last whose block starts at a slot that int64 can hold

  SLOTMAP_HOST_DEVICE int64_t block(int64_t row, int64_t column) const {
    const int64_t id = entries.at(row * row_bytes + column * column_bytes);
    return id <= max_id ? id : -1;
  }
};

// The work of slotmap.compute_slot_mapping.
struct PlainMapping {
  Batch batch;
  PlainTable table;
  Paging paging;
  Slots slots;

  SLOTMAP_HOST_DEVICE void map_token(int t) const {
    slots.store(t, slot_of(find_token(batch, t), paging, table, slots.max_slot()));
  }
};

}  // namespace slotmap::block_table
