// What the mHC kernels are handed.
//
// An op is a choice among three things: post, the projection and the collapse. The pre, post and
// comb mixes are H_pre, H_post and H_res in the mHC paper. A carried pre mix is one that the
// previous boundary made, which engines also call delayed.
#pragma once

#include <algorithm>
#include <stdexcept>
#include <string_view>
#include <type_traits>

#include "runtime/common.h"

namespace slotmap::mhc {

constexpr int kMaxStreams = 8;
constexpr int kTunedStreams = 4;  // what every published model has
constexpr int kMaxHidden = 65536;
constexpr int kMaxMixes = kMaxStreams * (kMaxStreams + 2);
constexpr int kAlignment = 16;  // of every pointer below but `scale`, `base` and `scales`, in bytes

// A token's statistics are its sum of squares, then its product with each row of `fn`.
constexpr int kSquaresStat = 0;
constexpr int kFirstMixStat = 1;

// Where the collapse takes its mix from.
enum class Collapse : uint8_t { kNone, kOwn, kCarried, kFirst };

// Learned values, which may be fp32, bf16 or fp16 whatever the activations are.
struct Weights {
  void* data;
  DType dtype;

  SLOTMAP_HOST_DEVICE const void* address(int index) const {
    return static_cast<const char*>(data) + index * size_of(dtype);
  }
};

// The fields of slotmap.mhc.Config, which fills them by name with each None resolved.
// clang-format off
#define SLOTMAP_MHC_CONFIG(X) \
  X(float, rms_eps)           \
  X(float, pre_eps)           \
  X(float, sinkhorn_eps)      \
  X(float, post_multiplier)   \
  X(int,   sinkhorn_iters)    \
  X(float, norm_eps)          \
  X(bool,  static_weights)    \
  X(bool,  shares_gpu)        \
  X(bool,  rms_eps_outside)   \
  X(bool,  static_inputs)     \
  X(float, post_eps)          \
  X(bool,  transpose_comb)    \
  X(float, softmax_eps)       \
  X(float, comb_min)          \
  X(float, comb_max)

// Every tensor that an op takes or makes: its type, name, role and shape. One row declares a
// tensor. Its pointer below, its offset in a pass, its checks, its allocation, and what Python
// knows of it all follow from that row.
//
// void* is an activation, in the dtype that Params::dtype_of() gives, and float* is fp32. In a
// shape, t is the tokens, n the streams, H the hidden size, K and M the columns and rows of `fn`,
// P the kinds of mix and S the statistics.
#define SLOTMAP_MHC_TENSORS(X)                                                                  \
  X(void*,   residual,         kArgument, "tnH") /* or "tH", if is_broadcast */                 \
  /* Post: new_residual[j] = post_mix[j] * x + sum_i comb_mix[i, j] * residual[i].           */ \
  /* The projection and the collapse then read the new residual.                             */ \
  X(void*,   x,                kArgument, "tH")                                                 \
  X(float*,  post_mix,         kArgument, "tn")                                                 \
  X(float*,  comb_mix,         kOptional, "tnn") /* null for the identity */                    \
  X(void*,   new_residual,     kResult,   "tnH") /* may be `residual` */                        \
  /* The projection: the next mixes, as many kinds of them as `fn` has rows for.             */ \
  X(void*,   projection_input, kOptional, "tK")  /* null for the streams end to end */          \
  X(Weights, fn,               kArgument, "MK")                                                 \
  X(Weights, scale,            kArgument, "P")                                                  \
  X(Weights, base,             kArgument, "M")                                                  \
  X(float*,  new_pre_mix,      kResult,   "tn")                                                 \
  X(float*,  new_post_mix,     kResult,   "tn")                                                 \
  X(float*,  new_comb_mix,     kResult,   "tnn")                                                \
  X(float*,  stats,            kResult,   "tS")  /* kept for the backward pass */               \
  /* The collapse: layer_input = sum_i pre_mix[i] * residual[i], rounded, then its RMSNorm.  */ \
  X(float*,  pre_mix,          kArgument, "tn")  /* if carried */                               \
  X(Weights, norm_weight,      kOptional, "H")   /* null for no norm */                         \
  X(void*,   layer_input,      kResult,   "tH")                                                 \
  X(void*,   stream_mean,      kResult,   "tH")
// clang-format on

#define SLOTMAP_FIELD(Type, name, ...) Type name;

struct Config {
  SLOTMAP_MHC_CONFIG(SLOTMAP_FIELD)
};

// A call's tensors, or their gradients. Those that it lacks are null, and post, the projection and
// the collapse each run if their pointers are set.
struct Tensors {
  SLOTMAP_MHC_TENSORS(SLOTMAP_FIELD)
};

#undef SLOTMAP_FIELD

// The FP8 copy of the layer input, which common/outputs.cuh defines. It has no row above, since the
// caller brings it, with strides and dtypes of its own, and it has no gradient.
struct Fp8Out {
  static constexpr int kSmallGroup = 32, kLargeGroup = 128;

  uint8_t* values;                     // [t, H] of e4m3; null if the call has no copy
  uint8_t* scales;                     // [t, H / group]
  int64_t token_stride, group_stride;  // of `scales`, in bytes
  int group;                           // the columns that share a scale
  DType scale_dtype;                   // fp32 or e8m0
};

// One call.
struct Params : Tensors {
  int64_t num_tokens;
  int num_streams, hidden;
  int projection_size;  // K
  int num_mixes;        // n * (n + 2); 2n without a comb; n for mhc.head
  DType dtype;          // of the residual
  // Always set. Each is `dtype`, unless that is fp32: then it may also be bf16 or fp16.
  DType x_dtype, layer_input_dtype;
  bool is_broadcast;          // the streams of `residual` are one row, which no projection reads
  bool residual_stays_in_l2;  // see tuning.h
  Collapse collapse;
  Config config;
  Fp8Out fp8;

  SLOTMAP_HOST_DEVICE bool makes_post() const { return num_mixes > num_streams; }
  SLOTMAP_HOST_DEVICE bool makes_comb() const { return num_mixes > 2 * num_streams; }
  SLOTMAP_HOST_DEVICE int num_kinds() const { return 1 + makes_post() + makes_comb(); }
  SLOTMAP_HOST_DEVICE int num_stats() const { return kFirstMixStat + num_mixes; }

  // Of an activation, and of its gradient.
  DType dtype_of(std::string_view name) const {
    return name == "x" ? x_dtype : name == "layer_input" ? layer_input_dtype : dtype;
  }

  // Of a letter in a shape, other than t.
  int dim_size(char dim) const {
    switch (dim) {
      case 'n':
        return num_streams;
      case 'H':
        return hidden;
      case 'K':
        return projection_size;
      case 'M':
        return num_mixes;
      case 'P':
        return num_kinds();
      case 'S':
        return num_stats();
    }
    throw std::logic_error("mhc: a shape in SLOTMAP_MHC_TENSORS has an unknown letter");
  }

  // The rest of the call, once post has run.
  Params after_post() const {
    Params later = *this;
    if (x) later.residual = new_residual, later.is_broadcast = false;
    later.x = nullptr;
    return later;
  }

  // The same call on at most `most` tokens, from token `first` on.
  Params tokens_from(int64_t first, int64_t most) const {
    Params pass = *this;
    pass.num_tokens = std::min(num_tokens - first, most);
    if (first == 0) return pass;
#define SLOTMAP_SKIP(Type, name, role, dims) pass.name = skip_tokens(name, #name, dims, first);
    SLOTMAP_MHC_TENSORS(SLOTMAP_SKIP)
#undef SLOTMAP_SKIP
    if (is_broadcast) pass.residual = skip_tokens(residual, "residual", "tH", first);
    if (fp8.values) pass.fp8.values += first * hidden, pass.fp8.scales += first * fp8.token_stride;
    return pass;
  }

 private:
  static Weights skip_tokens(Weights weights, const char*, const char*, int64_t) { return weights; }

  template <class T>
  T* skip_tokens(T* data, const char* name, const char* dims, int64_t tokens) const {
    if (!data) return nullptr;
    int64_t elements = 1;
    for (; *dims; ++dims) elements *= *dims == 't' ? tokens : dim_size(*dims);
    if constexpr (std::is_void_v<T>) {
      return static_cast<char*>(data) + elements * size_of(dtype_of(name));
    } else {
      return data + elements;
    }
  }
};

}  // namespace slotmap::mhc
