// The backward pass of an op: the gradients that it is given, those that it makes, and the launch.
#include "mhc/backward/launch.h"
#include "mhc/op/op.h"
#include "runtime/gil.h"

namespace slotmap::mhc {
namespace {

// The results whose gradients the backward kernels read. Any other's would be lost without a word.
constexpr Id kDifferentiable[] = {"new_residual", "layer_input",  "stream_mean",
                                  "new_pre_mix",  "new_post_mix", "new_comb_mix"};

void launch(Call& call, ByOperand<Tensor>& grads, const Allocator& allocator) {
  const StreamGuard on = current_stream(call.tensors["residual"].device());
  Tensors pointers{};
  call.bind(/*may_broadcast=*/true);
  Call::pack_and_bind(grads, pointers);
  const int64_t floats = backward::workspace_floats(call.params, pointers, on.gpu());
  const Tensor workspace = allocator.make({floats}, DType::kFloat32);
  const WithoutGil unlocked;
  backward::launch(call.params, pointers, workspace.data<float>(), on);
}

}  // namespace

py::list Op::backward(py::handle arguments, py::handle config, py::handle stats,
                      const std::vector<py::handle>& given, const std::vector<bool>& flags) {
  if (given.size() != results_.size() || flags.size() != arguments_.size()) {
    throw py::type_error(concat(name_, ": the backward pass takes ", results_.size(),
                                " gradients and ", arguments_.size(), " flags"));
  }
  for (size_t i = 0; i < given.size(); ++i) {
    if (!given[i].is_none() && std::ranges::count(kDifferentiable, results_[i]) == 0) {
      throw py::type_error(
          concat(name_, ": the backward kernels take no gradient of ", results_[i]->name));
    }
  }
  Call call(*this, arguments, config);
  auto& tensors = call.tensors;
  if (!tensors["residual"].device().is_cuda()) {
    tensors["residual"].fail("must be on a GPU for the backward kernels, got the CPU");
  }
  if (tensors["fn"]) tensors["stats"] = call.read("stats", stats);

  ByOperand<Tensor> grads;
  for (size_t i = 0; i < given.size(); ++i) {
    if (!given[i].is_none()) grads[results_[i]] = call.read(results_[i], given[i]);
  }
  const Allocator allocator(tensors["residual"]);
  py::list made;
  for (size_t i = 0; i < flags.size(); ++i) {
    if (!flags[i]) continue;
    const Id id = arguments_[i];
    if (!tensors[id]) throw py::type_error(concat(name_, ": ", id->name, " has no gradient"));
    grads[id] = allocator.make(tensors[id].shape(), tensors[id].dtype());
    made.append(grads[id].object());
  }

  if (call.params.num_tokens > 0) {
    launch(call, grads, allocator);
  } else {
    for (const py::handle grad : made) grad.attr("zero_")();
  }
  return made;
}

}  // namespace slotmap::mhc
