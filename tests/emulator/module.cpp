// The module `emulated`: mHC's names from slotmap._C, taking CPU tensors for a GPU's.
#include <dlpack/dlpack.h>

#include "device.h"
#include "mhc/op/bindings.h"

namespace py = pybind11;

namespace {

constexpr char kAttribute[] = "__dlpack_c_exchange_api__", kCapsule[] = "dlpack_exchange_api";
DLPackExchangeAPI real, disguised;

void import_torch_in_disguise() {
  const py::object tensor = py::module_::import("torch").attr("Tensor");
  const py::object capsule = tensor.attr(kAttribute);
  disguised = real =
      *static_cast<DLPackExchangeAPI*>(PyCapsule_GetPointer(capsule.ptr(), kCapsule));
  disguised.dltensor_from_py_object_no_sync = [](void* object, DLTensor* view) {
    const int status = real.dltensor_from_py_object_no_sync(object, view);
    view->device = {kDLCUDA, emulator::current_gpu};
    return status;
  };
  disguised.current_work_stream = [](DLDeviceType, int32_t, void** stream) {
    *stream = nullptr;
    return 0;
  };
  const py::object private_names = py::module_::import("slotmap._torch");
  const py::object allocate = private_names.attr("empty_on_current_gpu");

  tensor.attr(kAttribute) = py::capsule(&disguised, kCapsule);
  private_names.attr("empty_on_current_gpu") = py::none();
  slotmap::import_torch();
  tensor.attr(kAttribute) = capsule;
  private_names.attr("empty_on_current_gpu") = allocate;
}

}  // namespace

PYBIND11_MODULE(emulated, module) {
  import_torch_in_disguise();
  slotmap::mhc::define_names(module);

  using emulator::Launch;
  py::class_<Launch>(module, "Launch")
      .def_readonly("is_on_side_stream", &Launch::is_on_side_stream)
      .def_readonly("cluster_size", &Launch::cluster_size)
      .def_readonly("launches_dependents", &Launch::launches_dependents);
  module.def("take_launches", [] { return std::exchange(emulator::launches, {}); });
  module.def("join", &emulator::join);
  module.def("set_capture_id", [](int id) { emulator::capture_id = id; });
  module.def("use", [](int gpu, bool is_in_green_context) {
    emulator::current_gpu = gpu;
    emulator::is_in_green_context = is_in_green_context;
  });
}
