// Post, several times over, with the streams in registers: three steps move 19 rows a token, where
// three launches would move 27. Grid: (tokens x parts of a row). A thread owns one vector.
#include "mhc/common/arithmetic.cuh"
#include "mhc/post_collapse/launch.h"
#include "mhc/replay/launch.h"
#include "runtime/launch.h"

namespace slotmap::mhc::replay {
namespace {

constexpr int kThreads = 128, kMaxSteps = 8, kStreams = kTunedStreams;

struct KernelParams {
  struct Step {
    const void* x;
    const float *post_mix, *comb_mix;
    void* new_residual;
    DType x_dtype;
  } steps[kMaxSteps];
  const void* residual;
  bool is_broadcast;
  int num_steps, hidden, parts;
};

template <class T>
__global__ __launch_bounds__(kThreads) void replay_kernel(const __grid_constant__ KernelParams p) {
  const int64_t token = blockIdx.x / p.parts;
  const int column = (blockIdx.x % p.parts * kThreads + threadIdx.x) * kVectorColumns;
  const int64_t in_row = token * p.hidden + column;
  const auto in_stream = [&](int i) { return (token * kStreams + i) * p.hidden + column; };
  ptx::pdl_wait_and_launch_dependents();
  if (column >= p.hidden) return;

  std::array<Packed<T, kVectorColumns>, kStreams> streams;
#pragma unroll
  for (int i = 0; i < kStreams; ++i) {
    const T* const from = static_cast<const T*>(p.residual);
    streams[i] = load<kVectorColumns>(from + (p.is_broadcast ? in_row : in_stream(i)));
  }
#pragma unroll 1
  for (int index = 0; index < p.num_steps; ++index) {
    const KernelParams::Step& step = p.steps[index];
    with_type_beside<T>(step.x_dtype, [&]<class X>(X) {
      const auto x = load<kVectorColumns>(static_cast<const X*>(step.x) + in_row);
      const auto mixes =
          read_post_mixes<kStreams>(step.post_mix, step.comb_mix, step.comb_mix, token);
      streams = posted(streams, x, mixes);
    });
#pragma unroll
    for (int i = 0; i < kStreams; ++i) {
      store(ptx::opaque(static_cast<T*>(step.new_residual) + in_stream(i)), streams[i]);
    }
  }
}

// By the DType.
void (*const kKernels[])(KernelParams) = {replay_kernel<bf16>, replay_kernel<fp16>,
                                          replay_kernel<float>};

}  // namespace

void load_kernels() {
  for (const auto kernel : kKernels) slotmap::load(kernel);
}

void launch(std::span<const Params> steps, const StreamGuard& on) {
  while (!steps.empty()) {
    const Params& first = steps[0];
    const int parts = ceil_div(first.hidden, kThreads * kVectorColumns);
    const bool fits = first.num_streams == kStreams && first.hidden % kVectorColumns == 0 &&
                      first.num_tokens * parts <= INT32_MAX;
    const int count = fits ? std::min<int>(steps.size(), kMaxSteps) : 1;
    if (count == 1) {
      post_collapse::launch(first, on);
    } else {
      KernelParams p{.residual = first.residual,
                     .is_broadcast = first.is_broadcast,
                     .num_steps = count,
                     .hidden = first.hidden,
                     .parts = parts};
      std::ranges::transform(steps.first(count), p.steps, [](const Params& step) {
        return KernelParams::Step{step.x, step.post_mix, step.comb_mix, step.new_residual,
                                  step.x_dtype};
      });
      slotmap::launch(kKernels[static_cast<int>(first.dtype)],
                      {.grid = dim3(first.num_tokens * parts), .block = kThreads}, on, p);
    }
    steps = steps.subspan(count);
  }
}

}  // namespace slotmap::mhc::replay
