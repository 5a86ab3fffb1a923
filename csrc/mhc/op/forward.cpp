// The forward pass of an op: its results, its streams, and the launch.
#include <optional>
#include <utility>

#include "mhc/op/fp8_out.h"
#include "mhc/op/op.h"
#include "mhc/op/side_stream.h"
#include "mhc/plan.h"
#include "mhc/quantize/launch.h"
#include "runtime/gil.h"
#include "runtime/streams.h"

namespace slotmap::mhc {
namespace {

Tensor read_out(const char* op, py::handle object, const Tensor& residual) {
  Tensor out = Tensor::output(op, "out", object);
  out.require_dtype({residual.dtype()}).require_device(residual.device());
  out.require_shape(residual.shape());
  return out;
}

// The kernels can write straight to `out` unless it is strided or shares memory with an input.
// The residual itself is fine, since no column is written before its last reader has it.
bool can_write_directly(const Tensor& out, const ByOperand<Tensor>& inputs) {
  if (!out.is_contiguous() || !out.is_aligned(kAlignment)) return false;
  for (const Tensor& input : inputs) {
    const bool is_in_place = &input == &inputs["residual"] && out.is_same_view(input);
    if (out.may_overlap(input) && !is_in_place) return false;
  }
  return true;
}

cudaStream_t read_stream(const std::string& op, py::handle stream, Device device) {
  const py::object handle = py::getattr(stream, "cuda_stream", py::none());
  if (handle.is_none() || stream.attr("device_index").cast<int>() != device.index) {
    throw py::value_error(concat(op, ": side_stream must be a torch.cuda.Stream on ", device.name(),
                                 ", got ", std::string(py::repr(stream))));
  }
  return reinterpret_cast<cudaStream_t>(handle.cast<uintptr_t>());
}

void describe(Call& call) {
  auto& tensors = call.tensors;
  Params& params = call.params;
  const bool is_projected = tensors["fn"] && !tensors["x"] && !tensors["projection_input"];
  call.bind(/*may_broadcast=*/!is_projected);
  for (int id = 0; id < kNumOperands; ++id) {
    // A copy of ours is still in flight, whatever the caller promised of the original.
    if (Id(id)->kind == Kind::kWeight && tensors[id].is_copy())
      params.config.static_weights = false;
  }
}

// Keeps what the side stream uses from being handed out again while it does.
void keep_for_side(const Call& call, const Tensor& workspace, Side work, const StreamGuard& on,
                   const StreamGuard& side, py::handle side_stream) {
  std::vector<Tensor> held{workspace};
  const auto keep = [&](std::initializer_list<Id> ids) {
    for (const Id id : ids) {
      const Tensor& tensor = call.tensors[id];
      if (id->kind == Kind::kWeight && !tensor.is_copy()) {
        tensor.object().attr("record_stream")(side_stream);  // FSDP frees it whoever holds it
      } else if (tensor) {
        held.push_back(tensor);
      }
    }
  };
  keep({"scale", "base", "new_pre_mix", "new_post_mix", "new_comb_mix", "stats"});
  if (work == Side::kPostGemmAndReduce) keep({"fn", "x", "residual", "post_mix", "comb_mix"});
  if (work == Side::kGemmAndReduce) {
    const Id streams = call.params.x ? Id("new_residual") : Id("residual");
    keep({"fn", call.params.projection_input ? Id("projection_input") : streams});
  }
  hold_until_joined(std::move(held), on, side);
}

// Returns whether it forked onto `side`, which may be null.
bool launch(Call& call, const StreamGuard& on, const StreamGuard* side, py::handle side_stream) {
  if (call.params.num_tokens == 0) return false;
  describe(call);
  call.params.residual_stays_in_l2 = residual_stays_in_l2(call.params, on.gpu());
  const Plan& plan = choose_plan(call.params, on, side != nullptr);
  Tensor workspace;
  if (const int64_t floats = plan.workspace_floats ? plan.workspace_floats(call.params) : 0) {
    workspace = call.tensors["residual"].new_empty({floats}, DType::kFloat32);
  }
  {
    const WithoutGil unlocked;  // a launch blocks while the stream's queue is full
    plan.launch(call.params, {workspace.data<float>(), on, side});
  }
  if (plan.side == Side::kIdle) return false;
  keep_for_side(call, workspace, plan.side, on, *side, side_stream);
  return true;
}

}  // namespace

void check_out(const std::string& op, py::handle out, py::handle new_residual) {
  read_out(op.c_str(), out, Tensor::input(op.c_str(), "new_residual", new_residual));
}

py::object Op::forward(py::handle arguments, py::handle config, py::handle out_object,
                       py::handle side_stream, py::handle saves_stats, py::handle fp8_out) {
  Call call(*this, arguments, config);
  auto& tensors = call.tensors;
  const Device device = tensors["residual"].device();
  const Tensor out =
      out_object.is_none() ? Tensor() : read_out(name_.c_str(), out_object, tensors["residual"]);
  std::optional<Fp8Target> fp8;
  if (!fp8_out.is_none()) {
    fp8.emplace(name_.c_str(), fp8_out, call.shape_of("layer_input"), device, out);
  }
  if (!device.is_cuda()) return py::none();
  const StreamGuard on = current_stream(device);
  std::optional<StreamGuard> side;
  if (!side_stream.is_none()) {
    // Under PDL, a kernel waiting there would hold an SM that the sublayer wants.
    side.emplace(on.gpu(), read_stream(name_, side_stream, device), /*allows_pdl=*/false);
  }

  join_earlier_forks(tensors, out, on, side ? &*side : nullptr);  // first: it frees memory

  const bool writes_out = out && can_write_directly(out, tensors);
  if (writes_out) tensors["new_residual"] = out;
  if (fp8 && call.params.num_tokens > 0) call.params.fp8 = fp8->bind(tensors);
  const bool has_stats = call.makes["stats"] = saves_stats.ptr() == Py_True;
  call.make_results();

  // A copy to `out` or `fp8_out` may overwrite what a side stream still reads, so it gets no work
  // then.
  const bool copies = out && !writes_out;
  const bool may_fork =
      side && side->handle() != on.handle() && !copies && !(fp8 && fp8->has_stand_in());
  const bool has_forked = launch(call, on, may_fork ? &*side : nullptr, side_stream);
  if (copies) out.copy_from(std::exchange(tensors["new_residual"], out));
  if (out) mark_written(py::make_tuple(out_object));
  if (fp8) fp8->finish();
  if (side && !has_forked && on.is_capturing()) add_to_capture(on, *side);

  py::tuple results(results_.size() + has_stats);
  for (size_t i = 0; i < results.size(); ++i) {
    results[i] = tensors[i < results_.size() ? results_[i] : "stats"].object();
  }
  return results;
}

bool Op::quantize(py::handle layer_input_object, py::handle fp8_out) const {
  Tensor layer_input = Tensor::input(name_.c_str(), "layer_input", layer_input_object);
  layer_input.require_dtype({DType::kBFloat16, DType::kFloat16, DType::kFloat32});
  if (layer_input.rank() == 0 || layer_input.size(-1) > kMaxHidden) {
    layer_input.fail("must have up to ", kMaxHidden, " columns, got shape ", layer_input.shape());
  }
  Fp8Target fp8(name_.c_str(), fp8_out, layer_input.shape(), layer_input.device(), /*out=*/{});
  if (!layer_input.device().is_cuda()) return false;
  if (layer_input.numel() > 0) {
    const StreamGuard on = current_stream(layer_input.device());
    layer_input.pack(kAlignment);
    Params params{};
    params.layer_input = layer_input.data();
    params.layer_input_dtype = layer_input.dtype();
    params.hidden = layer_input.size(-1);
    params.num_tokens = layer_input.numel() / params.hidden;
    params.fp8 = fp8.bind({&layer_input, 1});
    const WithoutGil unlocked;
    quantize::launch(params, on);
  }
  fp8.finish();
  return true;
}

}  // namespace slotmap::mhc
