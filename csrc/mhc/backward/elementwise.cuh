// The elementwise step of columns_kernel: back through the collapse and post. Here a half-warp owns
// one token of the tile, and a lane a few of its columns in every stream.
//
// The gradient of the new residual is never stored:
//   d[j] = d_new_residual[j] + d_stream_mean / n + pre_mix[j] * d_collapse + d_flat[j]
//   d_source[k] = sum_j mixes[k, j] * d[j]        d_mixes[k, j] = sum(source[k] * d[j])
#pragma once

#include "mhc/backward/cta.cuh"

namespace slotmap::mhc::backward {

template <class Cta>
class Elementwise : Cta {
  using Cta::p, Cta::has, Cta::kStreams, Cta::kWidth;
  using T = typename Cta::T;
  using Terms = typename Cta::Terms;
  using Accessor = TileAccessor<typename Cta::Layout>;
  using Vector = typename Accessor::Vector;
  using Values = Floats<kWidth>;
  using Sources = std::array<Values, 1 + kStreams>;
  using Streams = std::array<Values, kStreams>;

 public:
  SLOTMAP_DEVICE explicit Elementwise(const Cta& cta)
      : Cta(cta),
        own_tiles_(column() < p.hidden ? this->count_tiles(row()) : 0),
        accessor_(p, Cta::first_token() + row(), column()) {}

  // Starts the loads of the first tile. A barrier must follow.
  SLOTMAP_DEVICE void start() {
    request(0);
    store(gain_grad(), Packed<float, kWidth>{});
    if (const int column = Cta::first_column() + threadIdx.x; threadIdx.x < Cta::kColumns) {
      const bool has_gain = p.has_norm && column < p.hidden;
      this->shared.gain[threadIdx.x] = has_gain ? load_weight(p.norm_weight, column) : 1.f;
    }
  }

  // Takes the tiles in order.
  SLOTMAP_DEVICE void run(int tile) {
    const Terms& terms = this->terms(tile)[row()];
    Sources sources{widen_raw(p.x_dtype, x_)};
    Streams streams, grads;
#pragma unroll
    for (int j = 0; j < kStreams; ++j) {
      streams[j] = sources[1 + j] = widen(residual_[j]);
      grads[j] = widen(given_[j]);
    }
    if (has(kPost)) streams = posted(sources, terms);
    if (has(kMean) && tile < own_tiles_) add_mean_grad(grads);
    if (has(kCollapse)) add_collapse_grad(grads, streams, terms);
    if (has(kFlat)) add_flat_grad(grads, streams, terms, tile);
    if (has(kFn)) hand_over(streams, tile);

    if (has(kSources)) {
      typename Accessor::Streams residual_grad;
#pragma unroll
      for (int i = 0; i < kStreams; ++i) residual_grad[i] = narrow<T>(grads[i]);
      if (has(kPost)) residual_grad = through_post(grads, sources, terms, tile);
      if (tile < own_tiles_ && p.grads.residual)
        accessor_.write_streams(p.grads.residual, residual_grad);
    }
    accessor_.skip_tokens(Cta::stride());
    request(tile + 1);
  }

  SLOTMAP_DEVICE void store_gain_grad() const {
    __syncthreads();
    const int column = Cta::first_column() + threadIdx.x;
    if (threadIdx.x >= Cta::kColumns || column >= p.hidden) return;
    p.partials.norm_weight[blockIdx.y * partial_pitch(p.hidden) + column] =
        pairwise_sum<kColumnTileTokens>(
            [&](int row) { return this->shared.gain_grads[row][threadIdx.x]; });
  }

 private:
  static SLOTMAP_DEVICE unsigned row() { return threadIdx.x / kTokenLanes; }
  static SLOTMAP_DEVICE unsigned lane() { return threadIdx.x % kTokenLanes; }
  static SLOTMAP_DEVICE int column() { return Cta::first_column() + lane() * kWidth; }

  // The lane's own sums, for which the registers have no room.
  SLOTMAP_DEVICE float* gain_grad() const {
    return this->shared.gain_grads[row()] + lane() * kWidth;
  }

  // The lane's Fragment of stream j, and its first column there.
  SLOTMAP_DEVICE Fragment& fragment(int tile, int j) const {
    const int index = j * Cta::kStreamFragments + lane() * kWidth / kFragmentColumns;
    return this->rows(tile)[row()].fragments[index];
  }
  static SLOTMAP_DEVICE int in_fragment() { return lane() * kWidth % kFragmentColumns; }

  // Outside the tensors the activations are zeros.
  SLOTMAP_DEVICE void request(int tile) {
    if (tile >= own_tiles_) [[unlikely]] {
      residual_ = given_ = {}, x_ = output_grad_ = {};
      return;
    }
    residual_ = accessor_.read_residual();
    x_ = has(kPost) ? accessor_.read_row(p.x, p.x_dtype) : Vector{};
    given_ = p.grads.new_residual ? accessor_.read_streams(p.grads.new_residual)
                                  : typename Accessor::Streams{};
    output_grad_ =
        has(kCollapse) ? accessor_.read_row(p.grads.layer_input, p.layer_input_dtype) : Vector{};
  }

  // The forward pass saves neither the new residual nor the collapse, since the backward pass reads
  // their sources anyway. Here they are not rounded, and neither are they in rows_kernel.
  static SLOTMAP_DEVICE Streams posted(const Sources& sources, const Terms& terms) {
    Streams streams;
#pragma unroll
    for (int k = 0; k <= kStreams; ++k) {
      const Floats<kStreams> mix = widen(terms.mixes[k]);
#pragma unroll
      for (int j = 0; j < kStreams; ++j) {
        if (k == 0) streams[j] = scaled(mix[j], sources[k]);
        if (k > 0) add_scaled(streams[j], mix[j], sources[k]);
      }
    }
    return streams;
  }

  SLOTMAP_DEVICE void add_mean_grad(Streams& grads) const {
    const Values mean_grad = widen(accessor_.read_row(p.grads.stream_mean, kDTypeOf<T>));
#pragma unroll
    for (int j = 0; j < kStreams; ++j) add_scaled(grads[j], 1.f / p.num_streams, mean_grad);
  }

  // Through the norm, whose gain's gradient it adds to.
  SLOTMAP_DEVICE void add_collapse_grad(Streams& grads, const Streams& streams,
                                        const Terms& terms) {
    const Floats<kStreams> pre_mix = widen(terms.pre_mix);
    Values grad = widen_raw(p.layer_input_dtype, output_grad_);
    if (p.has_norm) {
      const Values collapse = weighted_sum(pre_mix, streams);
      const Values gain = widen(load<kWidth>(this->shared.gain + lane() * kWidth));
      const auto [inverse, pull] = terms.norm;
      Values sums = widen(load<kWidth>(gain_grad()));
      grad = scaled(inverse, grad);
#pragma unroll
      for (int e = 0; e < kWidth; ++e) {
        sums[e] = fmaf(grad[e], collapse[e], sums[e]);
        grad[e] = fmaf(grad[e], gain[e], -pull * collapse[e]);
      }
      store(gain_grad(), narrow<float>(sums));
    }
#pragma unroll
    for (int j = 0; j < kStreams; ++j) add_scaled(grads[j], pre_mix[j], grad);
  }

  SLOTMAP_DEVICE void add_flat_grad(Streams& grads, const Streams& streams, const Terms& terms,
                                    int tile) const {
#pragma unroll
    for (int j = 0; j < kStreams; ++j) {
      add_scaled(grads[j], terms.flat, streams[j]);
      add_scaled(grads[j], 1.f, widen(load<kWidth>(fragment(tile, j).flat_grad + in_fragment())));
    }
  }

  // Leaves the new residual for Products::add_fn_grad().
  SLOTMAP_DEVICE void hand_over(Streams streams, int tile) const {
    __syncwarp();  // neighbouring lanes have read the Fragment
#pragma unroll
    for (int k = 0; k < kStreams * Cta::kHalves; ++k) {
      const int j = k / Cta::kHalves;
      store(fragment(tile, j).halves[k % Cta::kHalves] + in_fragment(), peel_bf16(streams[j]));
    }
  }

  static SLOTMAP_DEVICE Values weighted_sum(const Floats<kStreams>& mix, const Streams& streams) {
    Values sum = scaled(mix[0], streams[0]);
#pragma unroll
    for (int j = 1; j < kStreams; ++j) add_scaled(sum, mix[j], streams[j]);
    return sum;
  }

  // Stores the gradients of x and of the mixes, and returns that of the old residual.
  SLOTMAP_DEVICE auto through_post(const Streams& grads, const Sources& sources, const Terms& terms,
                                   int tile) const {
    typename Accessor::Streams residual_grad;
    Floats<1 + kStreams> mix_grads;  // for stream lane() % kStreams, over kStreams lanes
#pragma unroll
    for (int k = 0; k <= kStreams; ++k) {
      const Values grad = weighted_sum(widen(terms.mixes[k]), grads);
      if (k > 0) residual_grad[k - 1] = narrow<T>(grad);
      if (k == 0 && tile < own_tiles_ && p.grads.x) accessor_.write_row(p.grads.x, p.x_dtype, grad);
      Floats<kStreams> dots;
#pragma unroll
      for (int j = 0; j < kStreams; ++j) dots[j] = dot(sources[k], grads[j], 0.f);
      mix_grads[k] = scatter_lane_sums<1, kStreams>(dots)[0];
    }

    constexpr int kEntries = (1 + kStreams) * kStreams;
    const auto sums = scatter_lane_sums<kStreams, kTokenLanes>(mix_grads);
    const unsigned line = Cta::batch_tile(tile) + blockIdx.x * p.num_tiles;
    float* const to =
        ptx::opaque(p.partials.mixes + uint64_t{line} * (kColumnTileTokens * kEntries) +
                    (row() * kEntries + lane()));
#pragma unroll
    for (int k = 0; k < sums.size(); ++k) {
      if (p.partials.mixes && k * kTokenLanes + lane() < kEntries) to[k * kTokenLanes] = sums[k];
    }
    return residual_grad;
  }

  const int own_tiles_;  // in which this lane has a token and columns
  Accessor accessor_;
  typename Accessor::Streams residual_, given_;
  Vector x_, output_grad_;
};

}  // namespace slotmap::mhc::backward
