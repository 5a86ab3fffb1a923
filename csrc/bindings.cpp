// The names of slotmap._C, and nothing else. slotmap/_C.pyi gives their types.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "block_table/block_ids.h"
#include "block_table/ops.h"
#include "block_table/table.h"
#include "mhc/op/bindings.h"
#include "runtime/fast_method.h"
#include "runtime/fingerprints.h"
#include "runtime/gil.h"
#include "runtime/gpu.h"
#include "runtime/support.h"
#include "runtime/tensor.h"

PYBIND11_MODULE(_C, module) {
  using namespace slotmap;
  import_torch();

  module.attr("INTERFACE_FINGERPRINT") = kInterfaceFingerprint;
  module.attr("SOURCES_FINGERPRINT") = kSourcesFingerprint;
  module.attr("CUDA_VERSION") = CUDART_VERSION;
  module.def("built_architectures", &built_architectures);
  module.def("require_driver", &require_driver);
  module.def("require_code", &require_code);
  define_fast_predicate<are_plain>(module, "are_plain");
  define_fast_predicate<any_requires_grad>(module, "any_requires_grad");

  using block_table::Table;
  py::register_local_exception<block_table::RowFull>(module, "RowFull", PyExc_ValueError);
  module.def("compute_slot_mapping", &block_table::compute_slot_mapping);
  module.def("block_table_load_kernels", &block_table::load_kernels, py::call_guard<WithoutGil>());

  FastClass<Table> table(module, "Table");
  table.def(py::init<const std::vector<py::handle>&, int, py::handle>())
      .def("select", &Table::select)
      .def("slots", &Table::slots)
      .def("device_table", &Table::device_table)
      .def("gathered", &Table::gathered)
      .def("ids", &Table::ids)
      .def("copy_ids", &Table::copy_ids)
      .def("lengths", &Table::lengths)
      .def("gather_nothing", &Table::gather_nothing)
      .def("clear", &Table::clear)
      .def("pad_slots", &Table::pad_slots)
      .def("zero_gathered", &Table::zero_gathered)
      .def("mark_gathered_dirty", &Table::mark_gathered_dirty)
      .def("num_unmapped", &Table::num_unmapped);
  FastMethod<&Table::add_row>::define(table, "add_row");
  FastMethod<&Table::append_row>::define(table, "append_row");
  FastMethod<&Table::set_rows>::define(table, "set_rows");
  FastMethod<&Table::truncate_row>::define(table, "truncate_row");
  FastMethod<&Table::clear_row>::define(table, "clear_row");
  FastMethod<&Table::move_row>::define(table, "move_row");
  FastMethod<&Table::swap_row>::define(table, "swap_row");
  FastMethod<&Table::commit>::define(table, "commit");
  FastMethod<&Table::commit_tables>::define(table, "commit_tables");
  FastMethod<&Table::map_slots>::define(table, "map_slots");
  FastMethod<&Table::map_padded_slots>::define(table, "map_padded_slots");
  FastMethod<&Table::gather>::define(table, "gather");
  FastMethod<&Table::prepare>::define(table, "prepare");

  mhc::define_names(module);
}
