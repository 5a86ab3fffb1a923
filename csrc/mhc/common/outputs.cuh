// The stores of the [T, H] results. Every kernel with a collapse goes through these, and brings
// only its addressing. So a new output is written here and nowhere else.
#pragma once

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
