#include "mhc/op/fp8_out.h"

#include <algorithm>

namespace slotmap::mhc {
namespace {

// Strided views may interleave, as when each row of values is followed by its scales. Only for
// contiguous tensors is a common range of addresses sure to be a mistake.
void require_apart(const Tensor& tensor, const Tensor& other, const char* other_name) {
  if (tensor.may_overlap(other) && tensor.is_contiguous() && other.is_contiguous()) {
    tensor.fail("must not overlap ", other_name, ", got the same memory");
  }
}

}  // namespace

Fp8Target::Fp8Target(const char* op, py::handle pair, const Shape& shape, Device device,
                     const Tensor& out) {
  if (!PyTuple_Check(pair.ptr()) || py::len(pair) != 2) {
    throw py::type_error(concat(op, ": fp8_out must be a tuple of 2 tensors"));
  }
  values_ = Tensor::output(op, "fp8_out[0]", PyTuple_GET_ITEM(pair.ptr(), 0));
  scales_ = Tensor::output(op, "fp8_out[1]", PyTuple_GET_ITEM(pair.ptr(), 1));
  values_.require_dtype({DType::kE4M3}).require_device(device).require_shape(shape);
  scales_.require_dtype({DType::kFloat32, DType::kE8M0}).require_device(device);

  const int64_t hidden = values_.size(-1);
  if (hidden == 0 || hidden % Fp8Out::kSmallGroup != 0) {
    throw py::value_error(concat(op, ": fp8_out needs a hidden size that ", Fp8Out::kSmallGroup,
                                 " divides, got ", hidden));
  }
  const auto shape_for = [&](int group) {
    auto groups = Shape(std::span(shape).first(shape.size() - 1));
    groups.push_back(hidden / group);
    return groups;
  };
  const Shape small = shape_for(Fp8Out::kSmallGroup), large = shape_for(Fp8Out::kLargeGroup);
  const bool can_be_large = hidden % Fp8Out::kLargeGroup == 0;
  if (scales_.shape() != small && !(can_be_large && scales_.shape() == large)) {
    scales_.fail("must have shape ",
                 can_be_large ? concat(large, " for groups of ", Fp8Out::kLargeGroup, " or ") : "",
                 small, " for groups of ", Fp8Out::kSmallGroup, ", got ", scales_.shape());
  }
  require_apart(scales_, values_, "fp8_out[0]");
  require_apart(values_, out, "out");
  require_apart(scales_, out, "out");
}

Fp8Out Fp8Target::bind(std::span<const Tensor> inputs) {
  const auto choose = [&](const Tensor& given, bool can_address,
                          Tensor& stand_in) -> const Tensor& {
    const auto overlaps = [&](const Tensor& input) { return given.may_overlap(input); };
    if (can_address && std::ranges::none_of(inputs, overlaps)) return given;
    return stand_in = given.new_empty(given.shape(), given.dtype());
  };
  const int scale_bytes = scales_.dtype() == DType::kE8M0 ? 1 : sizeof(float);
  const Tensor& values =
      choose(values_, values_.is_contiguous() && values_.is_aligned(kAlignment), values_stand_in_);
  const Tensor& scales =
      choose(scales_, scales_.row_stride() && scales_.is_aligned(scale_bytes), scales_stand_in_);
  return {.values = values.data<uint8_t>(),
          .scales = scales.data<uint8_t>(),
          .token_stride = *scales.row_stride() * scale_bytes,
          .group_stride = scales.stride(-1) * scale_bytes,
          .group = static_cast<int>(values.size(-1) / scales.size(-1)),
          .scale_dtype = scales.dtype()};
}

void Fp8Target::finish() const {
  if (values_stand_in_) values_.copy_from(values_stand_in_);
  if (scales_stand_in_) scales_.copy_from(scales_stand_in_);
  mark_written(py::make_tuple(values_.object(), scales_.object()));
}

}  // namespace slotmap::mhc
