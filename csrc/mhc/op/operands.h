// The rows of SLOTMAP_MHC_TENSORS as run-time values, for the checks and allocations of a call and
// of its gradients. slotmap/mhc/_ops.py says which op has which.
#pragma once

#include <array>
#include <string_view>

#include "mhc/common/params.h"
#include "runtime/tensor.h"

namespace slotmap::mhc {

enum class Kind {
  kActivation,  // in the dtype that Params::dtype_of() gives
  kFp32,
  kWeight,  // in fp32, bf16 or fp16
};

enum class Role { kArgument, kOptional, kResult };  // an optional argument may be None

struct Operand {
  const char* name;
  Kind kind;
  Role role;
  const char* dims;
  void (*bind)(Tensors&, const Tensor&);
};

constexpr Kind kind_of(void* Tensors::*) { return Kind::kActivation; }
constexpr Kind kind_of(float* Tensors::*) { return Kind::kFp32; }
constexpr Kind kind_of(Weights Tensors::*) { return Kind::kWeight; }

template <auto kField>
void bind(Tensors& tensors, const Tensor& tensor) {
  if constexpr (kind_of(kField) == Kind::kWeight) {
    tensors.*kField = {tensor.data(), tensor.dtype()};
  } else {
    tensors.*kField = static_cast<std::decay_t<decltype(tensors.*kField)>>(tensor.data());
  }
}

#define SLOTMAP_OPERAND(Type, name, role, dims) \
  {#name, kind_of(&Tensors::name), Role::role, dims, bind<&Tensors::name>},
inline constexpr Operand kOperands[] = {SLOTMAP_MHC_TENSORS(SLOTMAP_OPERAND)};
#undef SLOTMAP_OPERAND
constexpr int kNumOperands = std::size(kOperands);

constexpr int find_operand(std::string_view name) {
  for (int index = 0; index < kNumOperands; ++index) {
    if (name == kOperands[index].name) return index;
  }
  throw py::value_error(concat("mhc has no tensor named ", name));
}

// A row of the table. A name that is written out is looked up by the compiler.
struct Id {
  int index;

  constexpr Id(int index) : index(index) {}
  consteval Id(const char* name) : index(find_operand(name)) {}
  bool operator==(const Id&) const = default;

  const Operand* operator->() const { return &kOperands[index]; }
};

// A value for each row.
template <class Value>
struct ByOperand : std::array<Value, kNumOperands> {
  Value& operator[](Id id) { return this->data()[id.index]; }
  const Value& operator[](Id id) const { return this->data()[id.index]; }
};

}  // namespace slotmap::mhc
