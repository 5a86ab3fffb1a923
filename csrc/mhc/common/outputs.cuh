// The stores of the [T, H] results. Every kernel with a collapse goes through these, and brings
// only its addressing. So a new output is written here and nowhere else.
#pragma once

#include "mhc/common/arithmetic.cuh"

namespace slotmap::mhc {

// The one store of the layer input: the collapse, after its norm if the call has one.
template <class T>
class LayerInput {
 public:
  // locate(tensor) returns the thread's first column of its token in a [T, H] tensor. It is called
  // here so that no address is worked out inside a kernel's loop.
  template <class Locate>
  SLOTMAP_DEVICE LayerInput(const Params& params, Locate locate)
      : first_(locate(params.layer_input)) {}

  // At `offset` columns past the first. Unless kVectorized, it stops after `count` elements.
  template <bool kVectorized = true, int kSize>
  SLOTMAP_DEVICE void store(const Packed<T, kSize>& values, int offset, int count = kSize) const {
    if constexpr (kVectorized) return mhc::store(first_ + offset, values);
    store_up_to(first_ + offset, count, values);
  }

 private:
  T* const first_;
};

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
