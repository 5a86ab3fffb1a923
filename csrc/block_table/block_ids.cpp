#include "block_table/block_ids.h"

#include <pybind11/numpy.h>

#include "block_table/arguments.h"
#include "runtime/gil.h"

namespace slotmap::block_table {
namespace {

[[noreturn]] void refuse_id(const Destination& to, int64_t max_id, int64_t id, int64_t index) {
  throw py::value_error(concat(to.op, ": ", to.id_name, " must be 0 to ", max_id, ", got ",
                               describe_integer(id), " at index ", index, " for row ", to.row,
                               " of group ", to.group_idx));
}

[[noreturn]] void refuse_size(const Destination& to, size_t bytes) {
  const std::string message = concat(to.op, ": no host memory for the ", bytes,
                                     " bytes of kernel blocks that ", to.name, " makes");
  py::set_error(PyExc_MemoryError, message.c_str());
  throw py::error_already_set();
}

// Adds the kernel blocks of `count` ids. Keep the first loop bare: a prefill's step is mostly it.
template <class IdAt>
void split_ids(int64_t count, IdAt id_at, const Destination& to, std::vector<int32_t>& blocks) {
  to.require_room(count);  // first, since a broadcast tensor can be of any length
  const int k = to.blocks_per_id;
  const uint64_t max_id = k == 1 ? INT32_MAX : (uint32_t{INT32_MAX} + 1) / k - 1;
  try {
    blocks.resize(blocks.size() + count * k);
  } catch (const std::bad_alloc&) {
    refuse_size(to, (blocks.size() + count * k) * sizeof(int32_t));
  }
  int32_t* const first = blocks.data() + blocks.size() - count * k;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t id = id_at(i);
    if (static_cast<uint64_t>(id) > max_id) refuse_id(to, max_id, id, i);
    first[i] = id;
  }
  for (int64_t i = count - 1; k > 1 && i >= 0; --i) {  // from the end, so that it works in place
    const int32_t id = first[i];
    for (int part = 0; part < k; ++part) first[i * k + part] = id * k + part;
  }
}

// The value of a plain int that fits one of CPython's digits, without a call; else negative.
int64_t small_integer(PyObject* object) {
  if (!PyLong_CheckExact(object)) return -1;
  const auto* number = reinterpret_cast<PyLongObject*>(object);
#if PY_VERSION_HEX >= 0x030C0000
  return PyUnstable_Long_IsCompact(number) ? PyUnstable_Long_CompactValue(number) : -1;
#else
  return Py_SIZE(object) == 1 ? int64_t{number->ob_digit[0]} : Py_SIZE(object) == 0 ? 0 : -1;
#endif
}

void read_list_or_tuple(py::handle ids, const Destination& to, std::vector<int32_t>& blocks) {
  const Py_ssize_t count = PySequence_Fast_GET_SIZE(ids.ptr());
  PyObject** items = PySequence_Fast_ITEMS(ids.ptr());
  const auto id_at = [&](int64_t i) {
    if (const int64_t id = small_integer(items[i]); id >= 0) [[likely]] {
      return id;
    }
    const int64_t id =
        read_integer(to.op, to.id_name, py::reinterpret_borrow<py::object>(items[i]));
    // That may have run an __index__, which may have changed the list.
    if (PySequence_Fast_GET_SIZE(ids.ptr()) != count) {
      throw py::value_error(concat(to.op, ": ", to.name, " must not change while it is read"));
    }
    items = PySequence_Fast_ITEMS(ids.ptr());
    return id;
  };
  split_ids(count, id_at, to, blocks);
}

void read_range(py::handle ids, const Destination& to, std::vector<int32_t>& blocks) {
  const Py_ssize_t count = PyObject_Size(ids.ptr());
  if (count < 0) PyErr_Clear();  // too long for len(), let alone for a list
  to.require_room(count < 0 ? INT64_MAX : count);
  read_list_or_tuple(py::list(py::reinterpret_borrow<py::object>(ids)), to, blocks);
}

void read_array(const py::array& ids, const Destination& to, std::vector<int32_t>& blocks) {
  if (const char kind = ids.dtype().kind(); kind != 'i' && kind != 'u') {
    throw py::type_error(concat(to.op, ": ", to.name, " must have an integer dtype, got ",
                                std::string(py::str(ids.dtype()))));
  }
  if (ids.ndim() != 1) {
    throw py::value_error(concat(to.op, ": ", to.name, " must have 1 dimension, got ", ids.ndim()));
  }
  to.require_room(ids.size());
  // A packed and aligned copy. A uint64 that wraps becomes negative, and is refused as such.
  PyObject* copy;
  park_if_python_exits([&] { copy = PyObject_CallMethod(ids.ptr(), "astype", "s", "int64"); });
  if (copy == nullptr) throw py::error_already_set();
  const py::array wide = py::reinterpret_steal<py::object>(copy);
  const auto* data = static_cast<const int64_t*>(wide.data());
  split_ids(wide.size(), [data](int64_t i) { return data[i]; }, to, blocks);
}

void read_tensor(py::handle ids, const Destination& to, std::vector<int32_t>& blocks) {
  const Tensor tensor = read_index_tensor(to.op, to.name, ids, 1);
  const Indices values = indices_of(tensor.require_device(Device{}));
  split_ids(tensor.size(0), [values](int64_t i) { return values[i]; }, to, blocks);
}

}  // namespace

void Destination::require_room(int64_t num_blocks) const {
  if (num_blocks <= capacity) return;
  throw RowFull(concat(op, ": ", name, " must fit row ", row, " of group ", group_idx,
                       ", whose capacity is ", capacity, " blocks, got a row of ",
                       describe_integer(num_blocks)));
}

void BlockLists::read(py::handle ids, const Destination& to) {
  if (is_list_or_tuple(ids)) {
    read_list_or_tuple(ids, to, blocks_);
  } else if (PyRange_Check(ids.ptr())) {
    read_range(ids, to, blocks_);
  } else if (is_tensor(ids)) {
    read_tensor(ids, to, blocks_);
  } else if (py::isinstance<py::array>(ids)) {
    read_array(ids.cast<py::array>(), to, blocks_);
  } else {
    throw py::type_error(
        concat(to.op, ": ", to.name,
               " must be a list, tuple, range, numpy array or CPU tensor of ids, got ",
               Py_TYPE(ids.ptr())->tp_name));
  }
  ends_.push_back(blocks_.size());
}

}  // namespace slotmap::block_table
