// One thread's columns of one token in post and the collapse: what it reads, computes and writes.
#pragma once

#include "mhc/common/outputs.cuh"

namespace slotmap::mhc::post_collapse {

// A bit mask of what a kernel does. It is a template argument, since a run-time branch would keep
// the loads on its two sides from being in flight together. Such a kernel takes four streams, in
// rows of whole vectors. With kAnyWork, a kernel reads the mask and n from its parameters, and
// makes no FP8 copy. kFp8 promises that no warp lies across the end of a part.
enum Work { kPost = 1, kCollapse = 2, kNorm = 4, kFp8 = 8 };
constexpr int kAnyWork = 0;

struct KernelParams : Params {
  int64_t first_token;
  int work;
  int part_columns;  // of a CTA, or in generic_kernel of a half-warp
  bool evicts_first, prefetches;
  bool holds_in_shared;  // whether the collapse waits there for its norm
};

// Addresses kWidth columns of one token, in every tensor. It takes up to kStreams streams, and
// kVectorized promises rows of whole vectors.
template <class T, int kWidth, int kWork, int kStreams = kTunedStreams, bool kVectorized = true>
class TileAccessor {
 public:
  using Vector = Packed<T, kWidth>;
  using RawGain = Packed<float, kWidth>;  // see load_raw()

  struct Inputs {
    std::array<Vector, kStreams> streams;
    Vector raw_x;
  };

  struct TokenMixes {
    PostMixes<kStreams> post;
    Floats<kStreams> pre;
  };

  // At column begin + column. With a loop, pass the CTA's first column as `begin`, which is uniform
  // and so saves registers. Without one, pass it all as `begin`, so that the addresses are worked
  // out before the PDL wait.
  SLOTMAP_DEVICE TileAccessor(const KernelParams& params, int begin, int column)
      : p_(params),
        load_policy_(ptx::CachePolicy::evict_first_if(params.evicts_first)),
        store_policy_(ptx::CachePolicy::evict_last_if(params.residual_stays_in_l2)),
        token_(params.first_token + blockIdx.y),
        begin_(begin),
        in_row_(token_ * params.hidden + begin_),
        in_streams_(token_ * params.hidden * n() + begin_),
        column_(column) {}

  SLOTMAP_DEVICE bool has(Work flag) const { return (kWork == kAnyWork ? p_.work : kWork) & flag; }
  SLOTMAP_DEVICE int part_size() const { return min(p_.part_columns, p_.hidden - begin_); }
  SLOTMAP_DEVICE int column() const { return column_; }
  SLOTMAP_DEVICE bool is_in_part() const { return column_ < part_size(); }
  SLOTMAP_DEVICE void advance(int columns) { column_ += columns; }

  // Starts all that the thread will read towards L2.
  SLOTMAP_DEVICE void prefetch() const {
#pragma unroll
    for (int i = 0; i < kStreams; ++i) {
      if (reads_stream(i)) ptx::prefetch_l2(stream(i));
    }
    if (has(kPost)) {
      with_type_beside<T>(p_.x_dtype, [&]<class X>(X) { ptx::prefetch_l2(in_row<X>(p_.x)); });
      ptx::prefetch_l2(p_.post_mix + token_ * n());
      if (p_.comb_mix) ptx::prefetch_l2(p_.comb_mix + token_ * n() * n());
    }
    if (has(kCollapse) && !takes_first()) ptx::prefetch_l2(p_.pre_mix + token_ * n());
    if (has(kNorm)) ptx::prefetch_l2(gain());
  }

  SLOTMAP_DEVICE Inputs read_inputs() const {
    const auto read_once = [&](const auto* from) {
      if constexpr (kVectorized) return load_once<kWidth>(from, load_policy_);
      return read(from);
    };
    Inputs inputs{};
#pragma unroll
    for (int i = 0; i < kStreams; ++i) {
      if (reads_stream(i)) inputs.streams[i] = read_once(stream(i));
    }
    if (has(kPost)) {
      inputs.raw_x =
          load_raw<T>(p_.x_dtype, [&]<class X>(X) { return read_once(in_row<X>(p_.x)); });
    }
    return inputs;
  }

  // Call it after read_inputs(). The compiler may move the mixes to uniform registers right here,
  // and a load that came later would wait for their whole trip to memory.
  SLOTMAP_DEVICE TokenMixes read_mixes() const {
    static_assert(kWork != kAnyWork);
    TokenMixes mixes{};
    if (has(kPost)) {
      mixes.post = read_post_mixes<kStreams>(p_.post_mix, p_.comb_mix, p_.comb_mix, token_);
    }
    if (has(kCollapse) && !takes_first()) mixes.pre = read_mix<kStreams>(p_.pre_mix, token_);
    return mixes;
  }

  // The same into shared memory, for any n. The whole CTA calls it, and a thread copies one mix.
  // Streams past n are zeros. With -0 as their mix they change no bit, and post needs no branches.
  SLOTMAP_DEVICE void stage_mixes(TokenMixes& shared) const {
#pragma unroll 1
    for (unsigned index = threadIdx.x; index < kStreams * kStreams; index += blockDim.x) {
      const int i = index / kStreams, j = index % kStreams;
      float comb = -0.f, post = 0.f, pre = 0.f;
      if (const int64_t row = token_ * n() + i; i < n() && j < n()) {
        comb = p_.comb_mix ? p_.comb_mix[row * n() + j] : i == j;
        if (has(kPost)) post = p_.post_mix[row];
        if (has(kCollapse) && !takes_first()) pre = p_.pre_mix[row];
      }
      shared.post.comb[i][j] = comb;
      if (j == 0) shared.post.post[i] = post, shared.pre[i] = pre;
    }
    __syncthreads();
  }

  SLOTMAP_DEVICE RawGain read_gain() const {
    return load_raw<float>(p_.norm_weight.dtype,
                           [&]<class W>(W) { return read(static_cast<const W*>(gain())); });
  }

  SLOTMAP_DEVICE Floats<kWidth> widen_gain(const RawGain& raw) const {
    return widen_raw(p_.norm_weight.dtype, raw);
  }

  // Writes the new residual and the optional outputs. Returns the collapse, if the work includes
  // it.
  SLOTMAP_DEVICE Vector mix(Inputs inputs, const TokenMixes& mixes) const {
    auto& streams = inputs.streams;
    if (has(kPost)) {
      const auto x = widen_raw(p_.x_dtype, inputs.raw_x);
      const Columns before(streams);  // any past n add nothing: see stage_mixes()
#pragma unroll
      for (int j = 0; j < kStreams; ++j) {
        if (j >= n()) break;
        streams[j] = before.post(j, x, mixes.post);
        T* const to = in_stream(p_.new_residual, j);
        if constexpr (kWork & kCollapse) {
          store(to, streams[j], store_policy_);
        } else {
          write(to, streams[j]);
        }
      }
    }
    if (!has(kCollapse)) return {};
    const Columns after(streams, n());
    store_stream_outputs(p_, after, [&](void* to, Vector vector) { write(in_row(to), vector); });
    return collapse(streams[0], after, mixes);
  }

  // What mix() returned in this thread, from the streams as it left them.
  SLOTMAP_DEVICE Vector collapse_again(const TokenMixes& mixes) const {
    std::array<Vector, kStreams> streams{};
#pragma unroll
    for (int i = 0; i < kStreams; ++i) {
      if (reads_stream(i))
        streams[i] = read(has(kPost) ? in_stream(p_.new_residual, i) : stream(i));
    }
    return collapse(streams[0], Columns(streams, n()), mixes);
  }

  SLOTMAP_DEVICE void store_layer_input(const Vector& values) const {
    const LayerInput<T> out(p_, in_row_ + column_);
    out.template store<kVectorized>(values, 0, part_size() - column_);
    if constexpr (kWork & kFp8) {
      with_fp8_copy(p_, token_, begin_ + column_,
                    [&](const auto& copy) { copy.store_adjacent(values); });
    }
  }

  SLOTMAP_DEVICE T* layer_input() const { return in_row(p_.layer_input); }

  // These two stop at the end of the row. The accessor must be in it.
  template <class U>
  SLOTMAP_DEVICE Packed<U, kWidth> read(const U* from) const {
    return load_up_to<kWidth, kVectorized>(from, kVectorized ? kWidth : part_size() - column_);
  }

  SLOTMAP_DEVICE void write(T* global, const Vector& vector) const {
    if constexpr (kVectorized) return store(ptx::opaque(global), vector);
    store_up_to(global, part_size() - column_, vector);
  }

 private:
  SLOTMAP_DEVICE int n() const { return kWork == kAnyWork ? p_.num_streams : kStreams; }
  SLOTMAP_DEVICE bool takes_first() const { return p_.collapse == Collapse::kFirst; }
  SLOTMAP_DEVICE bool has_wide_gain() const { return p_.norm_weight.dtype == DType::kFloat32; }
  SLOTMAP_DEVICE bool reads_stream(int i) const {
    return i == 0 || (i < n() && (has(kPost) || !takes_first() || has_stream_outputs(p_)));
  }

  SLOTMAP_DEVICE Vector collapse(const Vector& first, const Columns<T, kWidth, kStreams>& streams,
                                 const TokenMixes& mixes) const {
    return takes_first() ? first : narrow<T>(streams.collapse(mixes.pre));
  }

  // The address of these columns in a [T, H] tensor, and in stream `i` of a [T, n, H] one.
  template <class U = T>
  SLOTMAP_DEVICE U* in_row(const void* tensor) const {
    return static_cast<U*>(const_cast<void*>(tensor)) + in_row_ + column_;
  }
  SLOTMAP_DEVICE T* in_stream(const void* tensor, int i) const {
    return static_cast<T*>(const_cast<void*>(tensor)) + in_streams_ + i * int64_t{p_.hidden} +
           column_;
  }
  // Only kAnyWork runs post on a broadcast residual, which would cost the others a dozen
  // instructions.
  SLOTMAP_DEVICE const T* stream(int i) const {
    const bool is_broadcast = !(kWork & kPost) && p_.is_broadcast;
    const int64_t stride = is_broadcast ? 0 : p_.hidden;
    return static_cast<const T*>(p_.residual) + (is_broadcast ? in_row_ : in_streams_) +
           i * stride + column_;
  }
  SLOTMAP_DEVICE const void* gain() const {
    return static_cast<const char*>(p_.norm_weight.data) +
           (begin_ + column_) * (has_wide_gain() ? 4 : 2);
  }

  const KernelParams& p_;
  const ptx::CachePolicy load_policy_, store_policy_;
  const int64_t token_;
  const int begin_;
  const int64_t in_row_, in_streams_;
  int column_;
};

}  // namespace slotmap::mhc::post_collapse
