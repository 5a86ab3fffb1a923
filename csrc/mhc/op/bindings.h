// mHC's names in slotmap._C. The tests' emulator has them too.
#pragma once

#include <pybind11/stl.h>

#include "mhc/op/op.h"
#include "mhc/plan.h"
#include "runtime/fast_method.h"

namespace slotmap::mhc {

inline void define_names(py::module_& module) {
  FastClass<Op> op(module, "MhcOp");
  op.def(py::init<std::string, std::vector<std::string>, std::vector<std::string>>())
      .def("check", &Op::check)
      .def("quantize", &Op::quantize)
      .def("backward", &Op::backward)
      .def("replay", &Op::replay);
  FastMethod<&Op::forward>::define(op, "forward");
  module.def("mhc_check_out", &check_out);
  module.def("mhc_pack_config", &pack_config);
  module.attr("MHC_OPERANDS") = describe_operands();
  module.attr("MHC_MAX_FORKED_TOKENS") = tuning::kMaxForkedTokens;
  module.def("mhc_load_kernels", &load_kernels);
  module.def("mhc_last_plan", &last_plan);
  module.def("mhc_force_plan", &force_plan, py::arg("plan") = "",
             py::arg("max_clusters") = INT32_MAX);
}

}  // namespace slotmap::mhc
