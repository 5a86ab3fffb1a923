// The stores of the [T, H] results. Every kernel with a collapse goes through these, and brings
// only its addressing. So a new output is written here and nowhere else.
#pragma once

#include <cuda_fp8.h>

#include "mhc/common/arithmetic.cuh"

namespace slotmap::mhc {

// The one store of the layer input: the collapse, after its norm if the call has one, and rounded
// once more if the layer input is narrower than the residual's T.
template <class T>
class LayerInput {
 public:
  // `index` is that of the thread's first element. Make this outside a kernel's loop, which then
  // works out no address.
  SLOTMAP_DEVICE LayerInput(const Params& params, int64_t index)
      : dtype_(dtype_beside<T>(params.layer_input_dtype)),
        first_(ptx::opaque(static_cast<char*>(params.layer_input) + index * size_of(dtype_))) {}

  // At `offset` columns past the first. Unless kVectorized, it stops after `count` elements.
  template <bool kVectorized = true, int kSize>
  SLOTMAP_DEVICE void store(const Packed<T, kSize>& values, int offset, int count = kSize) const {
    with_type_beside<T>(dtype_, [&]<class U>(U) {
      U* const to = static_cast<U*>(first_) + offset;
      if constexpr (kVectorized) return mhc::store(to, convert<U>(values));
      store_up_to(to, count, convert<U>(values));
    });
  }

 private:
  const DType dtype_;
  void* const first_;
};

// The largest magnitude.
template <class T, int kSize>
SLOTMAP_DEVICE float amax(const Packed<T, kSize>& vector) {
  const Floats<kSize> values = widen(vector);
  float most = fabsf(values[0]);
#pragma unroll
  for (int i = 1; i < kSize; ++i) most = fmaxf(most, fabsf(values[i]));
  return most;
}

// The one quantizer: a thread's part of the FP8 copy, made of the layer input as it was rounded.
// In torch, for each group of kGroup columns:
//   scale = 2 ** ceil(log2(max(amax / 448, 1e-10))); values = (layer_input / scale).to(e4m3)
// Only the last step rounds, so the bits do not depend on which threads hold a group.
//
// Whole warps call the stores. A thread whose columns do not exist writes nothing.
template <int kGroup>
class Fp8Copy {
 public:
  // `column` is the thread's first.
  SLOTMAP_DEVICE Fp8Copy(const Params& params, int64_t token, unsigned column)
      : out_(params.fp8),
        column_(column),
        values_(ptx::opaque(out_.values + token * params.hidden + column)),
        scales_(ptx::opaque(out_.scales + token * out_.token_stride)) {}

  // For lanes that hold adjacent vectors.
  template <class T, int kSize>
  SLOTMAP_DEVICE void store_adjacent(const Packed<T, kSize>& vector, bool exists = true) const {
    const uint32_t exponent = scale_exponent(lane_max<kGroup / kSize>(amax(vector)));
    if (!exists) return;
    store_values(vector, 0, exponent);
    store_scale(column_ / kGroup, exponent, column_ % kGroup == 0);
  }

  // For lanes that each hold vector_of(k_tile), whose amax is own[k_tile], in every K tile of a
  // slice. It has no branch for each K tile, so that their latencies overlap.
  //
  // A large group is two K tiles. So if slices have an odd number, each even slice shares its last
  // group with the next, and the two must be the halves of one warp.
  template <size_t kKTiles, class VectorOf>
  SLOTMAP_DEVICE void store_slice(const std::array<float, kKTiles>& own, VectorOf vector_of,
                                  bool exists = true) const {
    constexpr bool kIsLarge = kGroup > kKTileColumns, kShares = kIsLarge && kKTiles % 2;
    constexpr int kGroups = kIsLarge ? (kKTiles + 1) / 2 : kKTiles;  // in which a lane has a part
    constexpr int kSize = std::tuple_size_v<decltype(widen(vector_of(0)))>;
    constexpr int kLanes = std::min(kGroup, kKTileColumns) / kSize;  // of a group
    const bool starts_midway = kShares && column_ % kGroup >= kKTileColumns;

    // A shared group comes last here, at whichever end of the slice it lies.
    Floats<kGroups> most;
    if constexpr (kIsLarge) {
      const auto from_first_whole = [&](int k) {
        const float same = own[k], next = own[(k + 1) % kKTiles];
        return starts_midway ? next : same;
      };
#pragma unroll
      for (int g = 0; g < kGroups; ++g) most[g] = from_first_whole(2 * g);
#pragma unroll
      for (int g = 0; g < kKTiles / 2; ++g) most[g] = fmaxf(most[g], from_first_whole(2 * g + 1));
      if constexpr (kShares) {
        static_assert(2 * kLanes == kWarpSize);
        most.back() = fmaxf(most.back(), __shfl_xor_sync(kFullMask, most.back(), kLanes));
      }
    } else {
      most = own;
    }
    uint32_t exponents[kGroups];
#pragma unroll
    for (int g = 0; g < kGroups; ++g) exponents[g] = scale_exponent(lane_max<kLanes>(most[g]));
    if (!exists) return;

#pragma unroll
    for (int k = 0; k < kKTiles; ++k) {
      const uint32_t from_start = exponents[kIsLarge ? k / 2 : k];
      const uint32_t from_midway = exponents[k == 0 ? kGroups - 1 : (k - 1) / 2];
      store_values(vector_of(k), k * kKTileColumns, starts_midway ? from_midway : from_start);
    }
    // A group's lanes take one scale each. That of a shared group is the even slice's to store.
#pragma unroll
    for (int first = 0; first < kGroups; first += kLanes) {
      const int mine = first + column_ / kSize % kLanes;
      uint32_t exponent = exponents[first];
#pragma unroll
      for (int g = first + 1; g < kGroups; ++g) exponent = g == mine ? exponents[g] : exponent;
      const int step = kIsLarge ? 1 : kKTileColumns / kGroup;
      store_scale(column_ / kGroup + starts_midway + mine * step, exponent,
                  mine < kGroups - starts_midway);
    }
  }

 private:
  static constexpr uint32_t kBias = 127, kMantissaBits = 23;  // of fp32; e8m0 has the same bias

  static SLOTMAP_DEVICE float power_of_two(uint32_t exponent) {
    return __uint_as_float(exponent << kMantissaBits);
  }

  // 448 is 1.75 * 2^8, so the ceiling is amax's exponent less 8, and one more if its mantissa is
  // over 1.75: that is when adding just under 0.25 carries. 1e-10 rounds up to 2^-33. Even for a
  // NaN the scale is a power of two, which DeepGEMM asserts of a graph's padding too.
  static SLOTMAP_DEVICE uint32_t scale_exponent(float amax) {
    constexpr uint32_t kUnderQuarter = (1 << (kMantissaBits - 2)) - 1;
    return max((__float_as_uint(amax) + kUnderQuarter) >> kMantissaBits, kBias - 33 + 8) - 8;
  }

  // At `offset` columns past the first.
  template <class T, int kSize>
  SLOTMAP_DEVICE void store_values(const Packed<T, kSize>& vector, int offset,
                                   uint32_t exponent) const {
    const Floats<kSize> values = scaled(power_of_two(2 * kBias - exponent), widen(vector));
    Packed<uint8_t, kSize> bytes;
#pragma unroll
    for (int i = 0; i < bytes.kWords; ++i) {
      const float* const four = &values[4 * i];
      bytes.words[i] = __nv_fp8x4_e4m3(float4{four[0], four[1], four[2], four[3]}).__x;
    }
    store(values_ + offset, bytes);
  }

  SLOTMAP_DEVICE void store_scale(unsigned group, uint32_t exponent, bool is_mine) const {
    uint8_t* const scale = scales_ + group * out_.group_stride;
    const bool is_byte = out_.scale_dtype == DType::kE8M0;
    if (is_mine && is_byte) *scale = exponent;
    if (is_mine && !is_byte) *reinterpret_cast<float*>(scale) = power_of_two(exponent);
  }

  const Fp8Out& out_;
  const unsigned column_;
  uint8_t *const values_, *const scales_;
};

// Calls `body` with the call's Fp8Copy.
template <class Body>
SLOTMAP_DEVICE void with_fp8_copy(const Params& params, int64_t token, int column, Body body) {
  if (params.fp8.group == Fp8Out::kLargeGroup) {
    body(Fp8Copy<Fp8Out::kLargeGroup>(params, token, column));
  } else {
    body(Fp8Copy<Fp8Out::kSmallGroup>(params, token, column));
  }
}

// The optional outputs that are made of the streams after post. Some kernels read the streams again
// for these, and only if this is true.
SLOTMAP_DEVICE bool has_stream_outputs(const Params& params) { return params.stream_mean; }

// write(tensor, packed) stores the thread's columns in a [T, H] tensor.
template <class T, int kSize, size_t kStreams, class Write>
SLOTMAP_DEVICE void store_stream_outputs(const Params& params,
                                         const Columns<T, kSize, kStreams>& streams, Write write) {
  if (params.stream_mean) write(params.stream_mean, narrow<T>(streams.mean()));
}

}  // namespace slotmap::mhc
