// An mHC op as Python sees it: a choice among post, the projection and the collapse.
#pragma once

#include <span>

#include "mhc/op/operands.h"

namespace slotmap::mhc {

// The `config` that an Op takes, from a value for each field by name.
py::bytes pack_config(const py::dict& fields);

// The table of operands, for slotmap/mhc/_ops.py.
py::dict describe_operands();

// Refuses an `out` that Op::forward() would, for a result that was made without it.
void check_out(const std::string& op, py::handle out, py::handle new_residual);

class Op {
 public:
  // A row of slotmap/mhc/_ops.py.
  Op(const std::string& name, const std::vector<std::string>& arguments,
     const std::vector<std::string>& results);

  // forward.cpp. Returns the results, with None for those not made, and then the statistics if
  // they are asked for. CPU tensors are only checked, and the result is None.
  py::object forward(py::handle arguments, py::handle config, py::handle out,
                     py::handle side_stream, py::handle saves_stats, py::handle fp8_out);

  // Fills `fp8_out` from a layer input that was made without it. CPU tensors are only checked, and
  // the result is false.
  bool quantize(py::handle layer_input, py::handle fp8_out) const;

  // Refuses what forward() would refuse of these arguments, and runs nothing.
  void check(py::handle arguments, py::handle config) const;

  // backward.cpp. Takes a gradient or None for each result, and a flag for each argument that
  // wants one, on which a result with a gradient must depend. Returns those gradients.
  py::list backward(py::handle arguments, py::handle config, py::handle stats,
                    const std::vector<py::handle>& grads, const std::vector<bool>& flags);

  // replay.cpp. Runs calls of mhc.post in order. Each is its arguments, and a fresh tensor for its
  // result, of which the next may take a view.
  void replay(const std::vector<std::pair<py::handle, py::handle>>& calls, py::handle config);

 private:
  friend class Call;

  std::string name_;  // "mhc.pre"
  std::vector<Id> arguments_, results_;
  ByOperand<bool> makes_{};
};

// One call of an op: its arguments, checked against each other, and the results made so far.
class Call {
 public:
  Call(const Op& op, py::handle arguments, py::handle config);

  // Reads a tensor that must have the dtype, the device and the shape of row `id`.
  Tensor read(Id id, py::handle object) const;
  // Allocates those that have no tensor yet.
  void make_results();
  Shape shape_of(Id id) const;

  // Points `params` at the tensors. A residual that is expanded over its streams may stay one row.
  void bind(bool may_broadcast);
  // Replaces the tensors that are strided or misaligned by copies, and points at them all.
  static void pack_and_bind(ByOperand<Tensor>& tensors, Tensors& pointers);

  ByOperand<Tensor> tensors;  // those that are absent convert to false
  ByOperand<bool> makes;      // the results that the call has
  Params params{};            // with no pointer set until bind()

 private:
  void read_residual(py::handle object);
  std::span<const DType> dtypes_beside_residual() const;
  void read_x(py::handle object);
  void read_projection(py::handle projection_input, py::handle fn);
  Collapse choose_collapse(py::handle pre_mix) const;
  Tensor read_any_shape(Id id, py::handle object) const;
  DType dtype_of(Id id) const;  // of any but a weight

  const char* op_;
  Shape tokens_;
};

}  // namespace slotmap::mhc
