// The table of the tensors that mHC ops take and make. Their checks, their allocation and their
// way into a kernel all follow from it, for their gradients too. slotmap/mhc/_ops.py says which
// op has which.
#pragma once

#include <array>
#include <string_view>

#include "mhc/common/params.h"
#include "runtime/tensor.h"

namespace slotmap::mhc {

enum class Kind {
  kActivation,  // in the residual's dtype
  kMix,         // in fp32
  kWeight,      // in any of the three
};

struct Operand {
  const char* name;
  Kind kind;
  // t: the token dimensions; n: streams; H: columns; K: columns of `fn`; M: its rows; P: kinds of
  // mix; S: statistics.
  const char* dims;
  void (*bind)(Tensors&, const Tensor&);
  bool may_be_none = false;
};

template <auto kField>
void bind(Tensors& tensors, const Tensor& tensor) {
  using Field = std::remove_reference_t<decltype(tensors.*kField)>;
  if constexpr (std::is_same_v<Field, Weights>) {
    tensors.*kField = {tensor.data(), tensor.dtype()};
  } else {
    tensors.*kField = static_cast<Field>(tensor.data());
  }
}

// Arguments are checked in this order, since the first three set the sizes.
inline constexpr Operand kOperands[] = {
    {"residual", Kind::kActivation, "tnH", bind<&Tensors::residual>},
    {"projection_input", Kind::kActivation, "tK", bind<&Tensors::projection_input>, true},
    {"fn", Kind::kWeight, "MK", bind<&Tensors::fn>},
    {"scale", Kind::kWeight, "P", bind<&Tensors::scale>},
    {"base", Kind::kWeight, "M", bind<&Tensors::base>},
    {"x", Kind::kActivation, "tH", bind<&Tensors::x>},
    {"post_mix", Kind::kMix, "tn", bind<&Tensors::post_mix>},
    {"comb_mix", Kind::kMix, "tnn", bind<&Tensors::comb_mix>, true},
    {"pre_mix", Kind::kMix, "tn", bind<&Tensors::pre_mix>},
    {"norm_weight", Kind::kWeight, "H", bind<&Tensors::norm_weight>, true},

    {"new_residual", Kind::kActivation, "tnH", bind<&Tensors::new_residual>},
    {"layer_input", Kind::kActivation, "tH", bind<&Tensors::layer_input>},
    {"stream_mean", Kind::kActivation, "tH", bind<&Tensors::stream_mean>},
    {"new_post_mix", Kind::kMix, "tn", bind<&Tensors::new_post_mix>},
    {"new_comb_mix", Kind::kMix, "tnn", bind<&Tensors::new_comb_mix>},
    {"new_pre_mix", Kind::kMix, "tn", bind<&Tensors::new_pre_mix>},
    {"stats", Kind::kMix, "tS", bind<&Tensors::stats>},
};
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
  bool is_result() const { return index >= Id("new_residual").index; }
};

// A value for each row.
template <class Value>
struct ByOperand : std::array<Value, kNumOperands> {
  Value& operator[](Id id) { return this->data()[id.index]; }
  const Value& operator[](Id id) const { return this->data()[id.index]; }
};

}  // namespace slotmap::mhc
