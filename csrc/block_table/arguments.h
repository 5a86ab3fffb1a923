// Reads and checks the arguments of the block-table calls. Any of these may run Python code.
#pragma once

#include "block_table/slot.h"
#include "runtime/tensor.h"

namespace slotmap::block_table {

constexpr int kMaxCount = 1 << 30;  // of tokens or requests in a call; keeps their indices in int

inline bool is_list_or_tuple(py::handle object) {
  return PyList_Check(object.ptr()) || PyTuple_Check(object.ptr());
}

// A list or tuple with an entry for each `what`, as a tuple, which no other thread can change.
py::tuple read_entries(const char* op, const char* name, py::handle object, const char* what);
py::tuple read_per_group(const char* op, const char* name, py::handle object, size_t num_groups);

// An int or an object with __index__, but not a bool, clamped to int64.
int64_t read_integer(const char* op, const char* name, py::handle object);
std::string describe_integer(int64_t clamped);
int read_count(const char* op, const char* name, py::handle object, int64_t min, int64_t max);
int read_row(const char* op, const char* name, py::handle object, int num_rows);

// An int32 or int64 tensor, aligned to its elements. A vector has at least `min_size` of them.
Tensor read_index_tensor(const char* op, const char* name, py::handle object, int rank);
Tensor read_index_vector(const char* op, const char* name, py::handle object, Device device,
                         int64_t min_size = 0);
Indices indices_of(const Tensor& vector);  // absent if the vector is

// A tensor that the call writes, aligned to its elements.
Tensor read_out(const char* op, py::handle object, std::initializer_list<DType> dtypes, int rank,
                Device device);

// The slots along the last dimension of `buffer`, which must hold `num_tokens`.
Slots slots_of(const Tensor& buffer, int64_t num_tokens);

// The kernels would read `input` while they write `output`.
void require_apart(const Tensor& input, const Tensor& output, const char* output_name);

// Whether any two of these tensors, all on one device, may overlap.
bool any_overlap(std::vector<const Tensor*> tensors);

// The index tensors of a call, held alive. Any of them may be absent.
struct BatchTensors {
  Tensor query_start_loc, positions, idx_mapping, num_computed_tokens;

  Batch describe(int num_reqs) const;
  void require_apart_from(const Tensor& output, const char* output_name) const;
};

}  // namespace slotmap::block_table
