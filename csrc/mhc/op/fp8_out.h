// A call's `fp8_out`: its checks, and the memory that the kernels write for it.
#pragma once

#include <span>

#include "mhc/common/params.h"
#include "runtime/tensor.h"

namespace slotmap::mhc {

class Fp8Target {
 public:
  // Reads (values, scales), for a layer input of this shape and device. `out` may be absent.
  Fp8Target(const char* op, py::handle pair, const Shape& shape, Device device, const Tensor& out);

  // Where the kernels write. For a tensor that they cannot address, or that shares memory with one
  // of the `inputs`, that is a stand-in, which finish() copies to it. Needs at least one token.
  Fp8Out bind(std::span<const Tensor> inputs);
  bool has_stand_in() const { return values_stand_in_ || scales_stand_in_; }
  void finish() const;

 private:
  Tensor values_, scales_, values_stand_in_, scales_stand_in_;
};

}  // namespace slotmap::mhc
