// Binds functions past pybind11's overload dispatch, which costs more than a row edit does.
#pragma once

#include <cxxabi.h>
#include <pybind11/pybind11.h>

#include <exception>
#include <type_traits>
#include <utility>

namespace slotmap {

namespace py = pybind11;

// Returns what `body` does, or null with its exception raised in Python.
template <class Body>
PyObject* translate_exceptions(const Body& body) {
  try {
    return body();
  } catch (abi::__forced_unwind&) {
    throw;  // the thread is exiting, and glibc aborts if that is swallowed
  } catch (...) {
    // pybind11 translates what its own functions throw, so one of those throws it again.
    const py::cpp_function rethrow(
        [error = std::current_exception()] { std::rethrow_exception(error); });
    return PyObject_CallNoArgs(rethrow.ptr());
  }
}

// For a question about one tuple.
template <bool (*kFunction)(const py::tuple&)>
void define_fast_predicate(py::module_& module, const char* name) {
  const PyCFunction call = [](PyObject*, PyObject* values) -> PyObject* {
    return translate_exceptions(
        [&] { return PyBool_FromLong(kFunction(py::reinterpret_borrow<py::object>(values))); });
  };
  static PyMethodDef definitions[] = {{name, call, METH_O}, {}};
  if (PyModule_AddFunctions(module.ptr(), definitions) != 0) throw py::error_already_set();
}

// A class whose Python objects end in a pointer to their C++ object, which the first fast call
// fills in. A py::cast in every call would look the type up each time.
template <class Class>
class FastClass : public py::class_<Class> {
 public:
  FastClass(py::module_& module, const char* name)
      : py::class_<Class>(module, name, py::module_local(),
                          py::custom_type_setup([](PyHeapTypeObject* type) {
                            offset_ = type->ht_type.tp_basicsize;
                            type->ht_type.tp_basicsize += sizeof(Class*);
                          })) {}

  // Python must have checked the type of `self`.
  static Class& unwrap(PyObject* self) {
    Class*& cached = *reinterpret_cast<Class**>(reinterpret_cast<char*>(self) + offset_);
    if (!cached) {
      // After __new__ alone, the cast gives raw memory, which pybind11 does not trace back to
      // `self`.
      Class* const object = py::handle(self).cast<Class*>();
      if (!py::cast(object, py::return_value_policy::reference).is(py::handle(self))) {
        throw py::type_error("the object is not initialized");
      }
      cached = object;
    }
    return *cached;
  }

 private:
  static inline Py_ssize_t offset_;
};

template <auto kMethod>
struct FastMethod;

// For a method whose arguments are all py::handle. Python must pass each of them, by position.
template <class Class, class Result, class... Handles, Result (Class::*kMethod)(Handles...)>
struct FastMethod<kMethod> {
  static void define(FastClass<Class>& type, const char* name) {
    static PyMethodDef definition = {
        name, reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(&call)), METH_FASTCALL};
    PyObject* method = PyDescr_NewMethod(reinterpret_cast<PyTypeObject*>(type.ptr()), &definition);
    if (method == nullptr) throw py::error_already_set();
    type.attr(name) = py::reinterpret_steal<py::object>(method);
  }

 private:
  static PyObject* call(PyObject* self, PyObject* const* arguments, Py_ssize_t count) {
    return translate_exceptions([&] {
      if (count != sizeof...(Handles)) throw py::type_error("wrong number of arguments");
      return invoke(FastClass<Class>::unwrap(self), arguments,
                    std::index_sequence_for<Handles...>());
    });
  }

  template <size_t... kIndices>
  static PyObject* invoke(Class& self, PyObject* const* arguments,
                          std::index_sequence<kIndices...>) {
    if constexpr (std::is_void_v<Result>) {
      (self.*kMethod)(arguments[kIndices]...);
      Py_RETURN_NONE;
    } else if constexpr (std::is_base_of_v<py::object, Result>) {
      return (self.*kMethod)(arguments[kIndices]...).release().ptr();
    } else {
      return py::cast((self.*kMethod)(arguments[kIndices]...)).release().ptr();
    }
  }
};

}  // namespace slotmap
