// Starts the tiles of columns_kernel towards L2. The registers have no room for a second tile, so
// its loads come late, and must not have to wait for device memory.
#pragma once

#include "mhc/backward/cta.cuh"

namespace slotmap::mhc::backward {

// Each of a token's lanes takes the CTA's columns in one row of one tensor.
template <class Cta>
class Prefetcher {
 public:
  SLOTMAP_DEVICE explicit Prefetcher(const Cta& cta) {
    const KernelParams& p = cta.p;
    const int n = p.num_streams, row = threadIdx.x / kTokenLanes, lane = threadIdx.x % kTokenLanes;
    const auto take = [&](int first_lane, const void* tensor, int rows, DType dtype) {
      const int row_bytes = p.hidden * size_of(dtype);
      if (!tensor || lane < first_lane || lane >= first_lane + rows || row_bytes < kBytes) return;
      const int64_t index = (Cta::first_token() + row) * rows + (lane - first_lane);
      const int start = min(Cta::first_column() * size_of(dtype), row_bytes - kBytes);
      next_ = static_cast<const char*>(tensor) + index * row_bytes + start;
      stride_ = Cta::stride() * rows * row_bytes;
      tiles_left_ = cta.count_tiles(row);
    };
    take(0, p.residual, p.is_broadcast ? 1 : n, p.dtype);
    take(n, p.grads.new_residual, n, p.dtype);
    take(2 * n, p.x, 1, p.x_dtype);
    take(2 * n + 1, p.grads.layer_input, 1, p.layer_input_dtype);
  }

  SLOTMAP_DEVICE void prefetch_next() {
#pragma unroll
    for (int at = 0; at < kBytes && tiles_left_ > 0; at += kLineBytes) ptx::prefetch_l2(next_ + at);
    next_ += stride_, --tiles_left_;
  }

 private:
  static constexpr int kBytes = Cta::kColumns * sizeof(typename Cta::T), kLineBytes = 128;

  const char* next_ = nullptr;
  unsigned stride_ = 0;
  int tiles_left_ = 0;
};

}  // namespace slotmap::mhc::backward
