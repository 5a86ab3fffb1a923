#include "block_table/ops.h"

#include "block_table/arguments.h"
#include "block_table/queue.h"

namespace slotmap::block_table {
namespace {

constexpr const char* kOp = "compute_slot_mapping";

// The batch has a request for each entry of idx_mapping; without that, for each range of
// query_start_loc; and without that too, for each token.
int count_requests(const BatchTensors& in) {
  if (in.idx_mapping) return in.idx_mapping.size(0);
  return in.query_start_loc ? in.query_start_loc.size(0) - 1 : in.positions.size(0);
}

void map(const Tensor& table, const BatchTensors& in, int block_size, const Tensor& slots) {
  const PlainMapping mapping = {.batch = in.describe(count_requests(in)),
                                .table = {.entries = {table.data(), 1, table.dtype()},
                                          .row_bytes = table.stride(0) * size_of(table.dtype()),
                                          .column_bytes = table.stride(1) * size_of(table.dtype()),
                                          .num_rows = table.size(0),
                                          .width = table.size(1),
                                          .max_id = INT64_MAX / block_size},
                                .paging = {.block_size = Divisor(block_size),
                                           .cp_size = Divisor(1),
                                           .cp_interleave = Divisor(1)},
                                .slots = slots_of(slots, in.positions.size(0))};
  if (mapping.slots.size == 0) return;
  const Queue queue(table.device());
  queue.submit([&] { queue.run(mapping); });
}

}  // namespace

py::object compute_slot_mapping(py::handle block_table, py::handle query_start_loc,
                                py::handle positions, py::handle block_size, py::handle out,
                                py::handle idx_mapping) {
  const Tensor table = read_index_tensor(kOp, "block_table", block_table, 2);
  const Device device = table.device();
  BatchTensors in = {.positions = read_index_vector(kOp, "positions", positions, device)};
  if (!idx_mapping.is_none()) {
    in.idx_mapping = read_index_vector(kOp, "idx_mapping", idx_mapping, device);
  }
  if (!query_start_loc.is_none()) {
    const int64_t min_size = (in.idx_mapping ? in.idx_mapping.size(0) : 0) + 1;
    in.query_start_loc =
        read_index_vector(kOp, "query_start_loc", query_start_loc, device, min_size);
  }
  const int size = read_count(kOp, "block_size", block_size, 1, INT32_MAX);
  const Tensor slots = out.is_none()
                           ? table.new_empty(in.positions.shape(), DType::kInt64)
                           : read_out(kOp, out, {DType::kInt32, DType::kInt64}, 1, device);
  in.require_apart_from(slots, "out");
  require_apart(table, slots, "out");

  map(table, in, size, slots);
  if (!out.is_none()) mark_written(py::make_tuple(out));
  return slots.object();
}

}  // namespace slotmap::block_table
