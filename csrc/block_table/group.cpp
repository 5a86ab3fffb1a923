#include "block_table/group.h"

namespace slotmap::block_table {
namespace {

int field(py::handle layout, const char* name) { return layout.attr(name).cast<int>(); }

py::array read_only_view(const std::shared_ptr<Group>& group, const int32_t* data,
                         const Shape& shape) {
  const py::capsule owner(new std::shared_ptr<Group>(group),
                          [](void* held) { delete static_cast<std::shared_ptr<Group>*>(held); });
  const py::array_t<int32_t> view(shape, data, owner);
  view.attr("setflags")(py::arg("write") = false);
  return view;
}

}  // namespace

Group::Group(py::handle layout, int num_rows, bool is_gathered, const Tensor& neighbour)
    : rows(num_rows, field(layout, "width")),
      blocks_per_id(field(layout, "block_size") / field(layout, "kernel_block_size")),
      capacity(rows.width() / blocks_per_id),
      table("the block table", neighbour.new_empty({num_rows, rows.width()}, DType::kInt32), 0),
      gathered(is_gathered ? Buffer("a gathered table",
                                    neighbour.new_empty(table.shape(), DType::kInt32), 0)
                           : Buffer()),
      lengths(neighbour.new_empty({num_rows}, DType::kInt32)),
      dirty_lengths(is_gathered ? neighbour.new_empty({num_rows}, DType::kInt32) : Tensor()),
      num_unmapped(neighbour.new_empty({1}, DType::kInt64)),
      step{.table = table.data<int32_t>(),
           .lengths = lengths.data<int32_t>(),
           .gathered = gathered.data<int32_t>(),
           .gathered_stride = rows.width(),
           .dirty_lengths = dirty_lengths.data<int32_t>(),
           .num_unmapped = num_unmapped.data<int64_t>(),
           .paging = {.block_size = Divisor(field(layout, "kernel_block_size")),
                      .cp_size = Divisor(field(layout, "cp_size")),
                      .cp_interleave = Divisor(field(layout, "cp_interleave")),
                      .cp_rank = field(layout, "cp_rank")},
           .width = rows.width(),
           .window_reach = field(layout, "window_reach"),
           .has_slots = layout.attr("has_slots").cast<bool>()} {}

py::array host_ids(const std::shared_ptr<Group>& group) {
  return read_only_view(group, group->rows.ids(), group->table.shape());
}

py::array host_lengths(const std::shared_ptr<Group>& group) {
  return read_only_view(group, group->rows.lengths(), group->lengths.shape());
}

}  // namespace slotmap::block_table
