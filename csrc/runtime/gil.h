// Gives up the GIL in a way that a daemon thread survives while Python exits.
//
// Before 3.14, Python calls pthread_exit in a thread that asks for the GIL once the interpreter is
// finalizing. That unwinds our frames, whose destructors would touch Python objects without the
// GIL, and it aborts the process at the first noexcept. So we park the thread, as 3.14 does.
#pragma once

#include <Python.h>
#include <unistd.h>

namespace slotmap {

// Runs one call of Python's C API that may give up the GIL. It throws nothing of its own.
template <class Call>
void park_if_python_exits(const Call& call) {
  struct Guard {
    bool has_returned = false;
    ~Guard() {
      while (!has_returned) pause();
    }
  } guard;
  call();
  guard.has_returned = true;
}

// In place of py::gil_scoped_release.
class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  ~WithoutGil() {
    park_if_python_exits([&] { PyEval_RestoreThread(state_); });
  }
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;

 private:
  PyThreadState* state_;
};

}  // namespace slotmap
