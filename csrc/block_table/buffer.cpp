#include "block_table/buffer.h"

#include <stdexcept>
#include <utility>

namespace slotmap::block_table {
namespace {

py::object narrow(const Tensor& tensor, int dim, int size) {
  return tensor.object().attr("narrow")(dim, 0, size);
}

}  // namespace

py::object prefix_of(const Tensor& out, int dim, int size) {
  return out.size(dim) == size ? out.object() : narrow(out, dim, size);
}

Buffer::Buffer(const char* description, Tensor tensor, int dim)
    : Tensor(std::move(tensor)),
      description_(description),
      dim_(dim),
      storage_(object().attr("untyped_storage")()),
      storage_bytes_(py::len(storage_)),
      version_property_(py::module_::import("slotmap._torch").attr("version_property")) {}

// A storage that has moved is an error, and we do not follow it: CUDA graphs hold the old address,
// and what a new block holds need not be what we wrote.
void Buffer::require_in_place(const char* op) const {
  if (!storage_) return;
  if (PyObject_Size(storage_.ptr()) == storage_bytes_ && has_prefix(object(), 0, size(0))) return;
  throw std::runtime_error(concat(
      op, ": the storage of ", description_,
      " was moved or resized through a view of it, as by share_memory_(), a multiprocessing "
      "queue, resize_() or a larger out=. Do that to a clone; this table must be built anew"));
}

py::object Buffer::prefix(int size) {
  views_.resize(kCachedSizes);
  Views& views = views_[size % kCachedSizes];
  for (const py::object& view : views) {
    // Its last holder may have changed it in place.
    if (view && view.ref_count() == 1 && has_prefix(view, dim_, size)) return view;
  }
  py::object view = narrow(*this, dim_, size);
  if (has_prefix(view, dim_, size)) {  // a tracer may have made a fake or a wrapper
    std::swap(views[0], views[1]);
    views[0] = view;
  }
  return view;
}

void Buffer::look_for_writes() {
  if (!storage_) return;
  PyObject* const property = version_property_.ptr();
  const auto version = py::reinterpret_steal<py::object>(
      Py_TYPE(property)->tp_descr_get(property, object().ptr(), nullptr));
  if (!version) throw py::error_already_set();
  const int64_t count = PyLong_AsLongLong(version.ptr());
  if (std::exchange(version_, count) != count) num_trusted_rows_ = 0;
}

}  // namespace slotmap::block_table
