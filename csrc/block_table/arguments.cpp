#include "block_table/arguments.h"

#include "runtime/gil.h"

namespace slotmap::block_table {
namespace {

// hasattr would make and drop an exception for each of a list's numpy integers.
bool has_length(py::handle object) {
  PyTypeObject* const type = Py_TYPE(object.ptr());
  return PyType_GetSlot(type, Py_sq_length) || PyType_GetSlot(type, Py_mp_length);
}

void require_aligned(const Tensor& tensor) {
  if (tensor.is_aligned(size_of(tensor.dtype()))) return;
  tensor.fail("must be aligned to its elements, got an address that is not");
}

}  // namespace

py::tuple read_entries(const char* op, const char* name, py::handle object, const char* what) {
  if (is_list_or_tuple(object)) return py::reinterpret_borrow<py::object>(object);
  throw py::type_error(concat(op, ": ", name, " must be a list or tuple with an entry for each ",
                              what, ", got ", Py_TYPE(object.ptr())->tp_name));
}

py::tuple read_per_group(const char* op, const char* name, py::handle object, size_t num_groups) {
  py::tuple entries = read_entries(op, name, object, "group");
  if (entries.size() == num_groups) return entries;
  throw py::value_error(concat(op, ": ", name, " must have an entry for each of ", num_groups,
                               " groups, got ", entries.size()));
}

std::string describe_integer(int64_t value) {
  if (value == INT64_MAX) return concat(value, " or more");
  return concat(value, value == INT64_MIN ? " or less" : "");
}

int64_t read_integer(const char* op, const char* name, py::handle object) {
  py::object converted;
  if (!PyLong_CheckExact(object.ptr())) {
    // Tensors and arrays have __index__ too, even of bools, and reading one could wait for a GPU.
    if (PyBool_Check(object.ptr()) || !PyIndex_Check(object.ptr()) || has_length(object)) {
      throw py::type_error(
          concat(op, ": ", name, " must be an integer, got ", Py_TYPE(object.ptr())->tp_name));
    }
    park_if_python_exits([&] { object = PyNumber_Index(object.ptr()); });
    if (!object) throw py::error_already_set();
    converted = py::reinterpret_steal<py::object>(object);
  }
  int overflow;
  const int64_t value = PyLong_AsLongLongAndOverflow(object.ptr(), &overflow);
  return overflow == 0 ? value : overflow > 0 ? INT64_MAX : INT64_MIN;
}

int read_count(const char* op, const char* name, py::handle object, int64_t min, int64_t max) {
  const int64_t count = read_integer(op, name, object);
  if (min <= count && count <= max) return count;
  throw py::value_error(
      concat(op, ": ", name, " must be ", min, " to ", max, ", got ", describe_integer(count)));
}

int read_row(const char* op, const char* name, py::handle object, int num_rows) {
  const int64_t row = read_integer(op, name, object);
  if (0 <= row && row < num_rows) return row;
  throw py::index_error(concat(op, ": ", name, " must be a row from 0 to ", num_rows - 1, ", got ",
                               describe_integer(row)));
}

Tensor read_index_tensor(const char* op, const char* name, py::handle object, int rank) {
  Tensor tensor = Tensor::input(op, name, object);
  tensor.require_dtype({DType::kInt32, DType::kInt64}).require_rank(rank);
  require_aligned(tensor);
  return tensor;
}

Tensor read_index_vector(const char* op, const char* name, py::handle object, Device device,
                         int64_t min_size) {
  Tensor vector = read_index_tensor(op, name, object, 1);
  vector.require_device(device);
  const int64_t size = vector.size(0);
  if (size < min_size) vector.fail("must have at least ", min_size, " entries, got ", size);
  if (size > kMaxCount) vector.fail("must have at most ", kMaxCount, " entries, got ", size);
  return vector;
}

Indices indices_of(const Tensor& vector) {
  if (!vector) return {};
  return {vector.data(), vector.stride(0), vector.dtype()};
}

Tensor read_out(const char* op, py::handle object, std::initializer_list<DType> dtypes, int rank,
                Device device) {
  Tensor out = Tensor::output(op, "out", object);
  out.require_dtype(dtypes).require_rank(rank).require_device(device);
  require_aligned(out);
  return out;
}

Slots slots_of(const Tensor& buffer, int64_t num_tokens) {
  const int64_t size = buffer.size(-1);
  if (size < num_tokens || size > kMaxCount) {
    buffer.fail("must hold ", num_tokens, " to ", kMaxCount, " slots, got ", size);
  }
  return {.data = buffer.data<char>(),
          .byte_stride = buffer.stride(-1) * size_of(buffer.dtype()),
          .size = static_cast<int>(size),
          .is_int32 = buffer.dtype() == DType::kInt32};
}

void require_apart(const Tensor& input, const Tensor& output, const char* output_name) {
  if (input.may_overlap(output)) input.fail("must not share memory with ", output_name);
}

// In the order of their addresses, two neighbours overlap if any two tensors do.
bool any_overlap(std::vector<const Tensor*> tensors) {
  std::ranges::sort(tensors, {}, &Tensor::address);
  const auto overlap = [](const Tensor* a, const Tensor* b) { return a->may_overlap(*b); };
  return std::ranges::adjacent_find(tensors, overlap) != tensors.end();
}

Batch BatchTensors::describe(int num_reqs) const {
  return {.query_start_loc = indices_of(query_start_loc),
          .positions = indices_of(positions),
          .idx_mapping = indices_of(idx_mapping),
          .num_reqs = num_reqs,
          .num_tokens = positions ? static_cast<int>(positions.size(0)) : 0};
}

void BatchTensors::require_apart_from(const Tensor& output, const char* output_name) const {
  for (const Tensor* input : {&query_start_loc, &positions, &idx_mapping, &num_computed_tokens}) {
    require_apart(*input, output, output_name);
  }
}

}  // namespace slotmap::block_table
