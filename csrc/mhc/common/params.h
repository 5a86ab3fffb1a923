// What the mHC kernels are handed.
#pragma once

#include <algorithm>

#include "runtime/common.h"

namespace slotmap::mhc {

constexpr int kMaxStreams = 8;
constexpr int kTunedStreams = 4;  // what every published model has
constexpr int kMaxHidden = 65536;
constexpr int kMaxMixes = kMaxStreams * (kMaxStreams + 2);
constexpr int kAlignment = 16;  // of every pointer below but `scale` and `base`, in bytes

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

// slotmap.mhc.Config, field for field: Python packs it, and resolves each None.
struct Config {
  float rms_eps, pre_eps, sinkhorn_eps, post_multiplier;
  int sinkhorn_iters;
  float norm_eps;
  bool static_weights, shares_gpu, rms_eps_outside;
  float post_eps;
  bool transpose_comb;
  float softmax_eps, comb_min, comb_max;
};

// A call's tensors, or their gradients. A stage runs if its pointers are set. The void pointers
// are activations. With T tokens, n streams, H columns and M mixes:
struct Tensors {
  void* residual;  // [T, n, H], or [T, H] if it is broadcast over the streams

  // Post: new_residual[j] = post_mix[j] * x + sum_i comb_mix[i, j] * residual[i].
  // The later stages read the new residual.
  void* x;             // [T, H]
  float* post_mix;     // [T, n]
  float* comb_mix;     // [T, n, n], or null for the identity
  void* new_residual;  // [T, n, H]; may be `residual`

  // Projection: the next mixes, as many kinds of them as `fn` has rows for.
  void* projection_input;   // [T, K], or null for the streams end to end
  Weights fn, scale, base;  // [M, K], one for each kind, [M]
  float* new_pre_mix;       // [T, n]
  float* new_post_mix;      // [T, n], or null
  float* new_comb_mix;      // [T, n, n], or null
  float* stats;             // [T, 1 + M], kept for the backward pass; or null

  // Collapse: layer_input = sum_i pre_mix[i] * residual[i], rounded, then its RMSNorm.
  float* pre_mix;       // [T, n], if carried
  Weights norm_weight;  // [H], or null for no norm
  void* layer_input;    // [T, H]
  void* stream_mean;    // [T, H], or null
};

// One call.
struct Params : Tensors {
  int64_t num_tokens;
  int num_streams, hidden;
  int projection_size;  // K
  int num_mixes;        // n * (n + 2); 2n without a comb; n for mhc.head
  DType dtype;          // of the activations
  bool is_broadcast;
  bool residual_stays_in_l2;  // see launch.h
  Collapse collapse;
  Config config;

  SLOTMAP_HOST_DEVICE bool makes_post() const { return num_mixes > num_streams; }
  SLOTMAP_HOST_DEVICE bool makes_comb() const { return num_mixes > 2 * num_streams; }
  SLOTMAP_HOST_DEVICE int num_kinds() const { return 1 + makes_post() + makes_comb(); }
  SLOTMAP_HOST_DEVICE int num_stats() const { return kFirstMixStat + num_mixes; }

  // The later stages, once the post stage has run.
  Params after_post() const {
    Params later = *this;
    if (x) later.residual = new_residual;
    later.x = nullptr;
    return later;
  }

  // The same call on some of its tokens.
  Params tokens_from(int64_t first, int64_t most) const {
    Params part = *this;
    part.num_tokens = std::min(num_tokens - first, most);
    const auto skip = [&]<class T>(T*& data, int64_t bytes_a_token) {
      if (data) data = reinterpret_cast<T*>(reinterpret_cast<char*>(data) + first * bytes_a_token);
    };
    const int row = hidden * size_of(dtype), mix = num_streams * sizeof(float);
    skip(part.residual, is_broadcast ? row : num_streams * row);
    skip(part.new_residual, num_streams * row);
    skip(part.projection_input, projection_size * size_of(dtype));
    skip(part.stats, num_stats() * sizeof(float));
    for (void** data : {&part.x, &part.layer_input, &part.stream_mean}) skip(*data, row);
    for (float** data : {&part.post_mix, &part.pre_mix, &part.new_post_mix, &part.new_pre_mix}) {
      skip(*data, mix);
    }
    for (float** data : {&part.comb_mix, &part.new_comb_mix}) skip(*data, num_streams * mix);
    return part;
  }
};

}  // namespace slotmap::mhc
