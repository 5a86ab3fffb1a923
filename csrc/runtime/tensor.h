// torch tensors without libtorch: read through DLPack's C exchange API, made through Python.
#pragma once

#include <pybind11/pybind11.h>

#include <initializer_list>
#include <optional>
#include <span>

#include "runtime/common.h"
#include "runtime/gpu.h"
#include "runtime/shape.h"
#include "runtime/text.h"

namespace slotmap {

namespace py = pybind11;

struct Device {
  int index = -1;  // of the GPU; -1 is the CPU

  bool is_cuda() const { return index >= 0; }
  std::string name() const { return is_cuda() ? concat("cuda:", index) : "cpu"; }
  bool operator==(const Device&) const = default;
};

// Finds what we need of torch. Call it once, as the module loads; it does not initialize CUDA.
void import_torch();

// Makes a GPU current, with the stream that torch is using on it.
StreamGuard current_stream(Device device);
cudaStream_t current_stream_handle(Device device);

bool is_tensor(py::handle object);

// Reads the argument `name` of `op`, which must be one of these as a torch.dtype.
DType read_dtype(const char* op, const char* name, py::handle object,
                 std::span<const DType> allowed);

// Of a call's arguments: whether none can intercept it, as a subclass of Tensor might.
bool are_plain(const py::tuple& values);
bool any_requires_grad(const py::tuple& values);

// Tells autograd that these tensors, and so their views, were written behind its back.
void mark_written(const py::tuple& tensors);

// A dense tensor on the CPU or a GPU, held alive, with the names that its errors carry. An absent
// optional argument is a Tensor that converts to false and has null data. Needs the GIL throughout.
class Tensor {
 public:
  Tensor() = default;

  // Reads the argument `name` of `op`, which must lie within its storage. A lazily negated view
  // is resolved into a copy.
  static Tensor input(const char* op, const char* name, py::handle object);
  // The same for a tensor that the op writes: refused if it is negated or overlaps itself.
  static Tensor output(const char* op, const char* name, py::handle object);

  explicit operator bool() const { return static_cast<bool>(object_); }
  py::object object() const { return object_ ? object_ : py::none(); }
  template <class T = void>
  T* data() const {
    return static_cast<T*>(data_);
  }
  DType dtype() const { return dtype_; }
  Device device() const { return device_; }
  const Shape& shape() const { return shape_; }
  int rank() const { return static_cast<int>(shape_.size()); }
  int64_t size(int dim) const { return shape_[dim < 0 ? dim + rank() : dim]; }
  int64_t stride(int dim) const { return strides_[dim < 0 ? dim + rank() : dim]; }  // in elements
  int64_t numel() const;
  bool is_contiguous() const;
  // Of the dimensions before the last, if they can be viewed as one. The tensor must not be empty.
  std::optional<int64_t> row_stride() const;
  bool is_aligned(size_t bytes) const { return address() % bytes == 0; }
  bool is_copy() const { return is_copy_; }  // of the caller's tensor, made by input() or clone()
  bool is_same_view(const Tensor& other) const;
  // Whether `object` is, as it stands, what narrow(dim, 0, size) gives. Runs no Python code.
  bool has_prefix(py::handle object, int dim, int64_t size) const;
  // Whether the address ranges meet, as they do for interleaved views with no element in common.
  bool may_overlap(const Tensor& other) const {
    return address() < other.address() + other.span_ && other.address() < address() + span_ &&
           device_ == other.device_;
  }
  uintptr_t address() const { return reinterpret_cast<uintptr_t>(data_); }  // 0 if it is empty

  // Checks, which chain. Each names the argument, what it must be and what it was.
  const Tensor& require_dtype(std::span<const DType> allowed) const;
  const Tensor& require_dtype(std::initializer_list<DType> allowed) const {
    return require_dtype(std::span(allowed));
  }
  const Tensor& require_device(Device device) const;
  const Tensor& require_rank(int rank) const;
  const Tensor& require_shape(const Shape& shape) const;
  template <class Error = py::value_error, class... Parts>
  [[noreturn]] void fail(const Parts&... parts) const {
    throw Error(concat(op_, ": ", name_, " ", parts...));
  }

  // Replaces this tensor by a copy, unless it is contiguous and aligned.
  void pack(size_t alignment);
  Tensor clone() const;
  // From torch's allocator, on this tensor's device and the current stream.
  Tensor new_empty(const Shape& shape, DType dtype) const;
  // The view at `index` along `dim`, without that dimension.
  Tensor select(int dim, int64_t index) const;
  void copy_from(const Tensor& source) const;

 private:
  friend class Allocator;

  Tensor(const char* op, const char* name, py::object object);
  static Tensor argument(const char* op, const char* name, py::handle object);
  void require_within_storage() const;
  bool is_negated() const;
  bool overlaps_itself() const;

  const char* op_ = "";
  const char* name_ = "";
  py::object object_;
  void* data_ = nullptr;
  int64_t span_ = 0;  // in bytes, from the first element to the end of the last
  int element_bytes_ = 0;
  DType dtype_ = DType::kOther;
  Device device_;
  bool is_copy_ = false;
  Shape shape_, strides_;
};

// Tensor::new_empty(), for several tensors in a row.
class Allocator {
 public:
  explicit Allocator(const Tensor& neighbour);
  Tensor make(const Shape& shape, DType dtype) const;

 private:
  const Tensor& neighbour_;
  bool takes_short_cut_;
};

}  // namespace slotmap
