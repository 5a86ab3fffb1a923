// A table's buffer of which callers hold views, and so may do with them whatever torch allows.
#pragma once

#include <array>
#include <climits>

#include "runtime/tensor.h"

namespace slotmap::block_table {

// The first `size` entries of a caller's `out` along `dim`: `out` itself, if that is all of them.
py::object prefix_of(const Tensor& out, int dim, int size);

class Buffer : public Tensor {
 public:
  Buffer() = default;
  // Callers must get views of `tensor`, never the object itself. Results are cut along `dim`.
  Buffer(const char* description, Tensor tensor, int dim);

  // Throws if torch has moved or resized the storage under our pointer. Runs no Python code.
  void require_in_place(const char* op) const;

  // A view of the first `size` entries that nobody else holds.
  py::object prefix(int size);

  // Views share torch's version counter, so a count that is not ours shows a caller's write. It
  // does not show where, so every row is then suspect.
  void count_own_write() { ++version_; }
  void look_for_writes();  // may run Python code
  bool has_suspect_rows(int num_rows) const { return num_trusted_rows_ < num_rows; }
  void trust_rows(int num_rows) { num_trusted_rows_ = num_rows; }

 private:
  // Making a view costs about half of what a launch does, so those that callers have dropped are
  // used again. Two of a size, since a loop holds one result while it asks for the next.
  using Views = std::array<py::object, 2>;
  static constexpr int kCachedSizes = 257;  // a prime: padded sizes are multiples of a power of two

  const char* description_ = "";
  int dim_ = 0;
  py::object storage_;
  Py_ssize_t storage_bytes_ = 0;
  py::object version_property_;  // see slotmap/_torch.py
  int64_t version_ = 0;          // as of our last look, plus our own writes since
  int num_trusted_rows_ = INT_MAX;
  std::vector<Views> views_;  // by size modulo kCachedSizes; empty until the first is made
};

}  // namespace slotmap::block_table
