// Reads an op's arguments, and holds them to the table in operands.h.
#include "mhc/op/op.h"

#include <cstring>

namespace slotmap::mhc {
namespace {

constexpr DType kFloats[] = {DType::kBFloat16, DType::kFloat16, DType::kFloat32};

}  // namespace

py::bytes pack_config(const py::dict& fields) {
  Config config;
  std::memset(&config, 0, sizeof config);  // its padding too
  size_t count = 0;
  const auto read = [&]<class T>(T& field, py::handle name) {
    PyObject* const value = PyDict_GetItem(fields.ptr(), name.ptr());
    if (!value)
      throw py::type_error(
          concat("mhc.Config lacks the kernels' field ", name.cast<std::string>()));
    field = py::cast<T>(py::handle(value));
    ++count;
  };
#define SLOTMAP_READ(Type, name)                                    \
  static const py::handle name = PyUnicode_InternFromString(#name); \
  read(config.name, name);
  SLOTMAP_MHC_CONFIG(SLOTMAP_READ)
#undef SLOTMAP_READ
  if (count != fields.size()) {
    throw py::type_error(
        concat("mhc.Config has ", fields.size(), " fields, and SLOTMAP_MHC_CONFIG only ", count));
  }
  return {reinterpret_cast<const char*>(&config), sizeof config};
}

py::dict describe_operands() {
  py::dict rows;
  for (const Operand& operand : kOperands) {
    rows[operand.name] =
        py::dict(py::arg("dims") = operand.dims, py::arg("is_fp32") = operand.kind == Kind::kFp32,
                 py::arg("is_weight") = operand.kind == Kind::kWeight,
                 py::arg("is_optional") = operand.role == Role::kOptional,
                 py::arg("is_result") = operand.role == Role::kResult);
  }
  return rows;
}

Op::Op(const std::string& name, const std::vector<std::string>& arguments,
       const std::vector<std::string>& results)
    : name_("mhc." + name) {
  for (const std::string& argument : arguments) {
    arguments_.push_back(find_operand(argument == "layer_input_dtype" ? "layer_input" : argument));
  }
  for (const std::string& result : results) results_.push_back(find_operand(result));
  for (const Id id : results_) makes_[id] = true;
}

void Op::check(py::handle arguments, py::handle config) const {
  const Call checked(*this, arguments, config);
}

Call::Call(const Op& op, py::handle arguments, py::handle config)
    : makes(op.makes_), op_(op.name_.c_str()) {
  if (!PyTuple_Check(arguments.ptr()) || py::len(arguments) != op.arguments_.size() ||
      !PyBytes_Check(config.ptr()) || py::len(config) != sizeof(Config)) {
    throw py::type_error(concat(op_, ": the extension takes a tuple of ", op.arguments_.size(),
                                " arguments and a config of ", sizeof(Config), " bytes"));
  }
  std::memcpy(&params.config, PyBytes_AS_STRING(config.ptr()), sizeof(Config));

  ByOperand<py::handle> given{};
  py::handle layer_input_dtype = Py_None;
  for (size_t i = 0; i < op.arguments_.size(); ++i) {
    const Id id = op.arguments_[i];
    PyObject* const value = PyTuple_GET_ITEM(arguments.ptr(), i);
    if (id->role != Role::kResult) {
      if (value != Py_None || id->role != Role::kOptional) given[id] = value;
    } else if (id == "layer_input") {
      layer_input_dtype = value;
    } else if (PyBool_Check(value)) {
      makes[id] = value == Py_True;
    } else {
      throw py::type_error(
          concat(op_, ": ", id->name, " must be a bool, got ", Py_TYPE(value)->tp_name));
    }
  }

  // These come first, since they set the sizes to which the rest are held.
  read_residual(given["residual"]);
  if (given["x"]) read_x(given["x"]);
  if (!layer_input_dtype.is_none()) {
    params.layer_input_dtype =
        read_dtype(op_, "layer_input_dtype", layer_input_dtype, dtypes_beside_residual());
  }
  if (given["fn"]) read_projection(given["projection_input"], given["fn"]);
  if (given["x"] && makes["new_post_mix"] && bool(given["comb_mix"]) != makes["new_comb_mix"]) {
    throw py::type_error(concat(op_, ": comb_mix must be ",
                                given["comb_mix"] ? "None, as fn has no rows for one, got a value"
                                                  : "a tensor, as fn has rows for one, got None"));
  }
  if (makes["layer_input"]) params.collapse = choose_collapse(given["pre_mix"]);
  if (params.collapse != Collapse::kCarried) given["pre_mix"] = {};
  for (int id = 0; id < kNumOperands; ++id) {
    if (given[id] && !tensors[id]) tensors[id] = read(id, given[id]);
  }
}

void Call::read_residual(py::handle object) {
  const Tensor& residual = tensors["residual"] = Tensor::input(op_, "residual", object);
  residual.require_dtype(kFloats);
  if (residual.rank() < 2 || residual.size(-2) < 1 || residual.size(-2) > kMaxStreams ||
      residual.size(-1) < 1 || residual.size(-1) > kMaxHidden) {
    residual.fail("must have shape [..., streams, hidden], with 1 to ", kMaxStreams,
                  " streams and a hidden size of 1 to ", kMaxHidden, ", got ", residual.shape());
  }
  tokens_ = Shape(std::span(residual.shape()).first(residual.rank() - 2));
  params.num_streams = residual.size(-2);
  params.hidden = residual.size(-1);
  params.num_tokens = residual.numel() / (params.num_streams * params.hidden);
  params.dtype = params.x_dtype = params.layer_input_dtype = residual.dtype();
}

// A sublayer may be narrower than an fp32 residual.
std::span<const DType> Call::dtypes_beside_residual() const {
  return params.dtype == DType::kFloat32 ? std::span<const DType>(kFloats)
                                         : std::span(&params.dtype, 1);
}

void Call::read_x(py::handle object) {
  tensors["x"] = read("x", object);
  params.x_dtype = tensors["x"].dtype();
}

void Call::read_projection(py::handle projection_input, py::handle fn_object) {
  const int n = params.num_streams;
  params.projection_size = n * params.hidden;
  if (projection_input) {
    const Tensor& input = tensors["projection_input"] =
        read_any_shape("projection_input", projection_input);
    const int64_t size = input.require_rank(tokens_.size() + 1).size(-1);
    if (size < 1 || size > kMaxStreams * kMaxHidden) {
      input.fail("must have 1 to ", kMaxStreams * kMaxHidden, " columns, got ", size);
    }
    params.projection_size = size;
    input.require_shape(shape_of("projection_input"));
  }

  const Tensor& fn = tensors["fn"] = read_any_shape("fn", fn_object);
  if (fn.rank() == 2 && fn.size(0) == 2 * n) makes["new_comb_mix"] = false;
  makes["new_pre_mix"] = true;  // mhc.head does not return it, but may pass it between kernels
  params.num_mixes = n + n * makes["new_post_mix"] + n * n * makes["new_comb_mix"];
  if (const Shape shape = shape_of("fn"); fn.shape() != shape) {
    fn.fail("must have shape ", shape, " for ", n, " streams ",
            projection_input ? concat("and a projection_input of ", params.projection_size)
                             : concat("of ", params.hidden),
            ", got ", fn.shape());
  }
}

Collapse Call::choose_collapse(py::handle pre_mix) const {
  if (!pre_mix) return Collapse::kOwn;
  if (!py::isinstance<py::str>(pre_mix)) return Collapse::kCarried;
  const auto is = [&](const char* word) {
    return PyUnicode_CompareWithASCIIString(pre_mix.ptr(), word) == 0;
  };
  if (is("first")) return Collapse::kFirst;
  if (is("own") && tensors["fn"]) return Collapse::kOwn;
  throw py::value_error(concat(op_, ": pre_mix must be ", tensors["fn"] ? "'own', " : "",
                               "'first' or a tensor, got ", std::string(py::repr(pre_mix))));
}

Tensor Call::read_any_shape(Id id, py::handle object) const {
  Tensor tensor = Tensor::input(op_, id->name, object);
  if (id->kind == Kind::kWeight) {
    tensor.require_dtype(kFloats);
  } else if (id == "x") {
    tensor.require_dtype(dtypes_beside_residual());
  } else {
    tensor.require_dtype({dtype_of(id)});
  }
  tensor.require_device(tensors["residual"].device());
  return tensor;
}

Tensor Call::read(Id id, py::handle object) const {
  Tensor tensor = read_any_shape(id, object);
  Shape shape = shape_of(id);
  if (id == "post_mix" && tensor.rank() == tensors["residual"].rank()) shape.push_back(1);
  tensor.require_shape(shape);
  return tensor;
}

void Call::make_results() {
  const Allocator allocator(tensors["residual"]);
  for (int index = 0; index < kNumOperands; ++index) {
    const Id id = index;
    if (!makes[id] || tensors[id]) continue;
    tensors[id] = allocator.make(shape_of(id), dtype_of(id));
  }
}

DType Call::dtype_of(Id id) const {
  return id->kind == Kind::kFp32 ? DType::kFloat32 : params.dtype_of(id->name);
}

Shape Call::shape_of(Id id) const {
  Shape shape;
  for (const char dim : std::string_view(id->dims)) {
    dim == 't' ? void(shape = tokens_) : shape.push_back(params.dim_size(dim));
  }
  return shape;
}

void Call::bind(bool may_broadcast) {
  Tensor& residual = tensors["residual"];
  params.is_broadcast = may_broadcast && residual.stride(-2) == 0;
  if (params.is_broadcast) residual = residual.select(-2, 0);
  pack_and_bind(tensors, params);
}

void Call::pack_and_bind(ByOperand<Tensor>& tensors, Tensors& pointers) {
  for (int index = 0; index < kNumOperands; ++index) {
    const Id id = index;
    if (!tensors[id]) continue;
    tensors[id].pack(id == "scale" || id == "base" ? size_of(tensors[id].dtype()) : kAlignment);
    id->bind(pointers, tensors[id]);
  }
}

}  // namespace slotmap::mhc
