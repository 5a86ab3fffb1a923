// Binds functions past pybind11's overload dispatch, which costs more than a row edit does.
#pragma once

#include <cxxabi.h>
#include <pybind11/pybind11.h>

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
    py::detail::try_translate_exceptions();
    return nullptr;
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

template <auto kMethod>
struct FastMethod;

// For a method whose arguments are all py::handle. Python must pass each of them, by position.
template <class Class, class Result, class... Handles, Result (Class::*kMethod)(Handles...)>
struct FastMethod<kMethod> {
  static void define(py::class_<Class>& type, const char* name) {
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
      // Python has checked the type of `self`, which a cast would look up again.
      const auto held = reinterpret_cast<py::detail::instance*>(self)->get_value_and_holder();
      if (!held.holder_constructed()) throw py::type_error("the object is not initialized");
      return invoke(*held.value_ptr<Class>(), arguments, std::index_sequence_for<Handles...>());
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
