#include "runtime/tensor.h"

#include <dlpack/dlpack.h>

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

namespace slotmap {
namespace {

// In the order of DType.
constexpr std::array kDTypeNames = {"bfloat16", "float16",       "float32",       "int32",
                                    "int64",    "float8_e4m3fn", "float8_e8m0fnu"};
constexpr std::array<DLDataType, kDTypeNames.size()> kDLTypes = {{{kDLBfloat, 16, 1},
                                                                  {kDLFloat, 16, 1},
                                                                  {kDLFloat, 32, 1},
                                                                  {kDLInt, 32, 1},
                                                                  {kDLInt, 64, 1},
                                                                  {kDLFloat8_e4m3fn, 8, 1},
                                                                  {kDLFloat8_e8m0fnu, 8, 1}}};

constexpr const char* kNoMemory = "must have memory, got a tensor without any";

// These references are never released: static destructors run after the interpreter is gone.
struct {
  const DLPackExchangeAPI* exchange;
  PyTypeObject *tensor_type, *parameter_type;
  py::handle is_neg, untyped_storage, storage_offset, requires_grad, new_empty, dtype_keyword;
  py::handle empty_on_current_gpu, current_gpu, increment_version;  // see slotmap/_torch.py
  std::array<py::handle, kDTypeNames.size()> dtypes;
} torch;

py::object steal(PyObject* result) {
  if (result == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

py::object call(py::handle function, std::initializer_list<PyObject*> arguments,
                py::handle keywords = {}) {
  const size_t num_positional = arguments.size() - (keywords ? py::len(keywords) : 0);
  return steal(
      PyObject_Vectorcall(function.ptr(), arguments.begin(), num_positional, keywords.ptr()));
}

// Of value(dim) for each dimension, from the last to the first.
template <class Value>
py::tuple int_tuple(size_t rank, Value value) {
  py::tuple tuple(rank);
  while (rank-- > 0) PyTuple_SET_ITEM(tuple.ptr(), rank, py::int_(value(rank)).release().ptr());
  return tuple;
}

std::string describe(py::handle object, const char* attribute) {
  return py::str(object.attr(attribute));
}

std::string describe(std::span<const DType> dtypes) {
  std::string names;
  for (const DType dtype : dtypes) {
    names += concat(names.empty() ? "" : " or ", "torch.", kDTypeNames[static_cast<int>(dtype)]);
  }
  return names;
}

DType from_dlpack(DLDataType type) {
  const auto found = std::ranges::find_if(kDLTypes, [&](DLDataType known) {
    return known.code == type.code && known.bits == type.bits && known.lanes == type.lanes;
  });
  return static_cast<DType>(found - kDLTypes.begin());  // one past the last is kOther
}

}  // namespace

void import_torch() {
  const py::module_ module = py::module_::import("torch");
  py::object tensor_type = module.attr("Tensor");
  const py::object capsule = py::getattr(tensor_type, "__dlpack_c_exchange_api__", py::none());
  const DLPackExchangeAPIHeader* header = nullptr;
  if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api")) {
    header = static_cast<DLPackExchangeAPIHeader*>(
        PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  }
  while (header && header->version.major != DLPACK_MAJOR_VERSION) header = header->prev_api;
  torch.exchange = reinterpret_cast<const DLPackExchangeAPI*>(header);
  if (!torch.exchange || !torch.exchange->dltensor_from_py_object_no_sync) {
    throw py::import_error(concat("slotmap needs version ", DLPACK_MAJOR_VERSION,
                                  " of DLPack's C exchange API, which torch has from 2.11 on; got ",
                                  describe(module, "__version__")));
  }
  torch.is_neg = py::object(tensor_type.attr("is_neg")).release();
  torch.untyped_storage = py::object(tensor_type.attr("untyped_storage")).release();
  torch.storage_offset = py::object(tensor_type.attr("storage_offset")).release();
  torch.requires_grad = py::object(tensor_type.attr("requires_grad")).release();
  torch.new_empty = py::object(tensor_type.attr("new_empty")).release();
  const py::module_ private_names = py::module_::import("slotmap._torch");
  torch.empty_on_current_gpu = py::object(private_names.attr("empty_on_current_gpu")).release();
  torch.current_gpu = py::object(private_names.attr("current_gpu")).release();
  torch.increment_version = py::object(private_names.attr("increment_version")).release();
  torch.dtype_keyword = py::make_tuple("dtype").release();
  for (size_t i = 0; i < kDTypeNames.size(); ++i) {
    torch.dtypes[i] = py::object(module.attr(kDTypeNames[i])).release();
  }
  torch.tensor_type = reinterpret_cast<PyTypeObject*>(tensor_type.release().ptr());
  py::object parameter_type = module.attr("nn").attr("Parameter");
  torch.parameter_type = reinterpret_cast<PyTypeObject*>(parameter_type.release().ptr());
}

StreamGuard current_stream(Device device) {
  return {find_gpu(device.index), current_stream_handle(device)};
}

cudaStream_t current_stream_handle(Device device) {
  void* stream = nullptr;
  if (torch.exchange->current_work_stream(kDLCUDA, device.index, &stream) != 0) {
    throw py::error_already_set();
  }
  return static_cast<cudaStream_t>(stream);
}

bool is_tensor(py::handle object) { return PyObject_TypeCheck(object.ptr(), torch.tensor_type); }

DType read_dtype(const char* op, const char* name, py::handle object,
                 std::span<const DType> allowed) {
  for (const DType dtype : allowed) {
    if (object.is(torch.dtypes[static_cast<int>(dtype)])) return dtype;
  }
  throw py::type_error(concat(op, ": ", name, " must be ", describe(allowed), ", got ",
                              std::string(py::repr(object))));
}

bool are_plain(const py::tuple& values) {
  return std::all_of(values.begin(), values.end(), [](py::handle value) {
    const PyTypeObject* const type = Py_TYPE(value.ptr());
    return type == torch.tensor_type || type == torch.parameter_type || value.is_none() ||
           type == &PyUnicode_Type || type == &PyBool_Type ||
           type == Py_TYPE(torch.dtypes[0].ptr());
  });
}

bool any_requires_grad(const py::tuple& values) {
  PyObject* const property = torch.requires_grad.ptr();
  return std::any_of(values.begin(), values.end(), [&](py::handle value) {
    return is_tensor(value) &&
           steal(Py_TYPE(property)->tp_descr_get(property, value.ptr(), nullptr)).ptr() == Py_True;
  });
}

void mark_written(const py::tuple& tensors) { call(torch.increment_version, {tensors.ptr()}); }

Tensor::Tensor(const char* op, const char* name, py::object object)
    : op_(op), name_(name), object_(std::move(object)) {
  const auto fail_device = [&] {
    fail("must be on the CPU or a CUDA GPU, got ", describe(object_, "device"));
  };
  DLTensor view;
  if (torch.exchange->dltensor_from_py_object_no_sync(object_.ptr(), &view) != 0) {
    const py::error_already_set cause;
    if (!object_.attr("is_cpu").cast<bool>() && !object_.attr("is_cuda").cast<bool>()) {
      fail_device();
    }
    const std::string reason = py::str(cause.value());
    fail<py::type_error>("must be a plain dense tensor, got one with layout ",
                         describe(object_, "layout"), " and dtype ", describe(object_, "dtype"),
                         ": ", reason.substr(0, reason.find('\n')));
  }
  if (view.device.device_type == kDLCUDA) {
    device_.index = view.device.device_id;
  } else if (view.device.device_type != kDLCPU && view.device.device_type != kDLCUDAHost) {
    fail_device();
  }
  // Copied, because DLPack's arrays are valid only until we next call into Python.
  for (int dim = 0; dim < view.ndim; ++dim) {
    shape_.push_back(view.shape[dim]);
    strides_.push_back(view.strides[dim]);
  }
  dtype_ = from_dlpack(view.dtype);
  if (numel() == 0) return;
  if (view.data == nullptr) fail<py::type_error>(kNoMemory);
  data_ = static_cast<char*>(view.data) + view.byte_offset;
  element_bytes_ = ceil_div(view.dtype.bits * view.dtype.lanes, 8);
  int64_t last = 0;
  for (int dim = 0; dim < view.ndim; ++dim) last += (shape_[dim] - 1) * strides_[dim];
  span_ = (last + 1) * element_bytes_;
}

// The exchange API takes any object for a tensor, and knows nothing of its storage's size.
Tensor Tensor::argument(const char* op, const char* name, py::handle object) {
  if (!is_tensor(object)) {
    throw py::type_error(
        concat(op, ": ", name, " must be a torch.Tensor, got ", Py_TYPE(object.ptr())->tp_name));
  }
  Tensor tensor(op, name, py::reinterpret_borrow<py::object>(object));
  tensor.require_within_storage();
  return tensor;
}

// A storage can shrink under its views, as when FSDP frees a weight.
void Tensor::require_within_storage() const {
  if (span_ == 0) return;
  const int64_t offset = PyLong_AsLongLong(call(torch.storage_offset, {object_.ptr()}).ptr());
  if (offset < 0) throw py::error_already_set();
  const int64_t start = offset * element_bytes_;
  if (address() == static_cast<uintptr_t>(start)) fail<py::type_error>(kNoMemory);
  const int64_t capacity = py::len(call(torch.untyped_storage, {object_.ptr()}));
  if (start + span_ > capacity) {
    fail("must lie within its storage of ", capacity, " bytes, got a view that reaches byte ",
         start + span_);
  }
}

// The exchange API ignores this bit.
bool Tensor::is_negated() const { return call(torch.is_neg, {object_.ptr()}).ptr() == Py_True; }

Tensor Tensor::input(const char* op, const char* name, py::handle object) {
  Tensor tensor = argument(op, name, object);
  if (tensor.is_negated()) {
    tensor = Tensor(op, name, object.attr("resolve_neg")());
    tensor.is_copy_ = true;
  }
  return tensor;
}

Tensor Tensor::output(const char* op, const char* name, py::handle object) {
  Tensor tensor = argument(op, name, object);
  if (tensor.is_negated()) {
    tensor.fail("must hold its values as they are, got a lazily negated view");
  }
  if (tensor.overlaps_itself()) {
    tensor.fail("must not overlap itself, got shape ", tensor.shape_, " with strides ",
                tensor.strides_);
  }
  return tensor;
}

int64_t Tensor::numel() const {
  uint64_t count = 1;  // unsigned, since the sizes ahead of a zero may overflow
  for (const int64_t size : shape_) count *= size;
  return count;
}

bool Tensor::is_contiguous() const {
  if (numel() == 0) return true;
  int64_t expected = 1;
  for (int dim = rank() - 1; dim >= 0; expected *= shape_[dim--]) {
    if (shape_[dim] != 1 && strides_[dim] != expected) return false;
  }
  return true;
}

std::optional<int64_t> Tensor::row_stride() const {
  int64_t stride = 0, rows = 1;
  for (int dim = rank() - 2; dim >= 0; rows *= shape_[dim--]) {
    if (rows == 1) stride = strides_[dim];
    if (shape_[dim] != 1 && strides_[dim] != rows * stride) return std::nullopt;
  }
  return stride;
}

bool Tensor::is_same_view(const Tensor& other) const {
  if (data_ != other.data_ || dtype_ != other.dtype_ || shape_ != other.shape_) return false;
  for (int dim = 0; dim < rank(); ++dim) {
    if (shape_[dim] != 1 && strides_[dim] != other.strides_[dim]) return false;
  }
  return true;
}

bool Tensor::has_prefix(py::handle object, int dim, int64_t size) const {
  if (Py_TYPE(object.ptr()) != torch.tensor_type) return false;
  DLTensor view;
  if (torch.exchange->dltensor_from_py_object_no_sync(object.ptr(), &view) != 0) {
    PyErr_Clear();
    return false;
  }
  if (view.ndim != rank() || from_dlpack(view.dtype) != dtype_) return false;
  for (int d = 0; d < rank(); ++d) {
    if (view.shape[d] != (d == dim ? size : shape_[d])) return false;
    if (view.strides[d] != strides_[d]) return false;
  }
  if (size > 0 && span_ > 0) {
    return reinterpret_cast<uintptr_t>(view.data) + view.byte_offset == address();
  }
  const bool is_cuda = view.device.device_type == kDLCUDA;  // an empty view has no address
  return device_.index == (is_cuda ? view.device.device_id : -1);
}

// From the smallest stride up, each must step past all that the smaller ones reach.
bool Tensor::overlaps_itself() const {
  if (is_contiguous()) return false;
  std::vector<std::pair<int64_t, int64_t>> dims;
  for (int dim = 0; dim < rank(); ++dim) {
    if (shape_[dim] > 1) dims.emplace_back(strides_[dim], shape_[dim]);
  }
  std::ranges::sort(dims);
  int64_t reach = 0;
  for (const auto& [stride, size] : dims) {
    if (stride <= reach) return true;
    reach += (size - 1) * stride;
  }
  return false;
}

const Tensor& Tensor::require_dtype(std::span<const DType> allowed) const {
  if (std::ranges::find(allowed, dtype_) != allowed.end()) return *this;
  fail<py::type_error>("must have dtype ", describe(allowed), ", got ", describe(object_, "dtype"));
}

const Tensor& Tensor::require_device(Device device) const {
  if (device_ != device) fail("must be on ", device.name(), ", got ", device_.name());
  return *this;
}

const Tensor& Tensor::require_rank(int rank) const {
  if (this->rank() != rank) fail("must have ", rank, " dimension(s), got shape ", shape_);
  return *this;
}

const Tensor& Tensor::require_shape(const Shape& shape) const {
  if (shape_ != shape) fail("must have shape ", shape, ", got ", shape_);
  return *this;
}

void Tensor::pack(size_t alignment) {
  if (!is_contiguous() || !is_aligned(alignment)) *this = clone();
}

Tensor Tensor::clone() const {
  Tensor copy = new_empty(shape_, dtype_);
  copy.copy_from(*this);
  copy.is_copy_ = true;
  return copy;
}

Tensor Tensor::new_empty(const Shape& shape, DType dtype) const {
  return Allocator(*this).make(shape, dtype);
}

Tensor Tensor::select(int dim, int64_t index) const {
  return {op_, name_, object_.attr("select")(dim, index)};
}

void Tensor::copy_from(const Tensor& source) const {
  object_.attr("copy_")(source.object_.attr("detach")());
}

Allocator::Allocator(const Tensor& neighbour)
    : neighbour_(neighbour),
      takes_short_cut_(neighbour.device_.is_cuda() && !torch.empty_on_current_gpu.is_none() &&
                       call(torch.current_gpu, {}).cast<int>() == neighbour.device_.index) {}

Tensor Allocator::make(const Shape& shape, DType dtype) const {
  const py::tuple sizes = int_tuple(shape.size(), [&](size_t dim) { return shape[dim]; });
  PyObject* const torch_dtype = torch.dtypes[static_cast<int>(dtype)].ptr();
  if (!takes_short_cut_) {
    return {neighbour_.op_, neighbour_.name_,
            call(torch.new_empty, {neighbour_.object_.ptr(), sizes.ptr(), torch_dtype},
                 torch.dtype_keyword)};
  }
  uint64_t stride = 1;  // unsigned, as in numel()
  const py::tuple strides = int_tuple(shape.size(), [&](size_t dim) {
    return std::exchange(stride, stride * std::max<int64_t>(shape[dim], 1));
  });
  return {neighbour_.op_, neighbour_.name_,
          call(torch.empty_on_current_gpu, {sizes.ptr(), strides.ptr(), torch_dtype})};
}

}  // namespace slotmap
