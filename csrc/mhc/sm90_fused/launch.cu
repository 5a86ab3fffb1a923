// A whole mHC boundary in one launch and one pass over memory: a persistent, warp-specialized
// kernel with a TMA pipeline, which splits K across a thread block cluster.
//
// Grid: (CTAs of a cluster, clusters). `fn` is as large as 48 tokens, so it must not be read again
// for each tile. A cluster keeps all of it in registers, and its CTAs each own one or two slices of
// every stream. Clusters take tiles of 8 tokens in turn, and their CTAs exchange partial sums
// through distributed shared memory.
//
// Each of the five warp roles has a file. docs/mhc-kernels.md draws the pipeline.
#include <algorithm>
#include <stdexcept>
#include <utility>

#include "mhc/quantize/launch.h"
#include "mhc/sm90_fused/coefficient_warp.cuh"
#include "mhc/sm90_fused/launch.h"
#include "mhc/sm90_fused/mma_warps.cuh"
#include "mhc/sm90_fused/norm_warps.cuh"
#include "mhc/sm90_fused/post_warps.cuh"
#include "mhc/sm90_fused/producer_warp.cuh"
#include "runtime/launch.h"
#include "runtime/once_per_gpu.h"
#include "runtime/streams.h"
#include "runtime/text.h"

namespace slotmap::mhc::sm90_fused {
namespace {

constexpr int kLaunchRegisters = 65536 / kThreads;

// Registers a thread, by role. The weights take 24 for each K tile.
template <int kKTiles>
struct Registers {
  static constexpr int kAtLaunch = kLaunchRegisters;
  static constexpr int kMma = std::clamp(24 * kKTiles + 40, kAtLaunch, 200);
  static constexpr int kOthers = kKTiles == kMaxRegisterKTiles ? 48 : 64;
  static constexpr int kPost = 4 * kAtLaunch - 2 * kMma - kOthers;
};

template <class Cta>
__global__ __launch_bounds__(kThreads,
                             1) void fused_kernel(const __grid_constant__ KernelParams params) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  using Budget = Registers<Cta::kRegisterKTiles>;
  const Cta cta{params, *ptx::dynamic_shared<typename Cta::Shared>()};
  const int warp = __shfl_sync(kFullMask, threadIdx.x / kWarpSize, 0);  // known to be uniform

  // Every warp passes two cluster barriers, each as late as it can. After the first, all CTAs have
  // initialized their mbarriers. After the second, all that they sent has landed, and they may
  // exit.
  if (warp != kProducerWarp) ptx::cluster_arrive();
  if (warp < kMmaWarps) {
    ptx::setmaxnreg<Budget::kAtLaunch, Budget::kMma>();
    run_mma_warp(cta, warp);
  } else if (warp < kFirstNormWarp) {
    ptx::setmaxnreg<Budget::kAtLaunch, Budget::kPost>();
    PostWarps(cta).run();
  } else {
    ptx::setmaxnreg<Budget::kAtLaunch, Budget::kOthers>();
    if (warp == kProducerWarp) {
      run_producer_warp(cta);
    } else if (warp == kCoefficientWarp) {
      run_coefficient_warp(cta);
    } else {
      run_norm_warp(cta);
    }
  }
  __syncwarp();
  ptx::cluster_wait();
#else
  __trap();  // max_clusters() keeps other GPUs away
#endif
}

struct Variant {
  void (*kernel)(KernelParams);
  size_t shared_bytes;

  LaunchShape shape(int ctas, int clusters) const {
    return {.grid = dim3(ctas, clusters),
            .block = kThreads,
            .shared_bytes = shared_bytes,
            .cluster = dim3(ctas)};
  }
};

template <class Cta>
Variant variant_for() {
  return {fused_kernel<Cta>, sizeof(typename Cta::Shared)};
}

enum Kind { kBf16, kFullBf16, kFullBf16WithFp8, kFp32, kNumKinds };

// Only H = 4096 and 5120, which are served in FP8, have a kernel that makes the copy. With the
// seven K tiles of H = 7168 that is far slower than a separate launch, and a pair of slices has
// eight.
template <int kSliceKTiles, int kSlices = 1>
std::array<Variant, kNumKinds> variants() {
  std::array<Variant, kNumKinds> by_kind{};
  by_kind[kBf16] = variant_for<CtaOf<bf16, kSliceKTiles, false, kSlices>>();
  by_kind[kFullBf16] = variant_for<CtaOf<bf16, kSliceKTiles, true, kSlices>>();
  if constexpr (kSlices == 1 && (kSliceKTiles == 4 || kSliceKTiles == 5)) {
    by_kind[kFullBf16WithFp8] = variant_for<CtaOf<bf16, kSliceKTiles, true, kSlices, true>>();
  }
  by_kind[kFp32] = variant_for<CtaOf<float, kSliceKTiles, false, kSlices>>();
  return by_kind;
}

// By the K tiles in a slice, from the fewest up, and then the same for pairs of slices.
constexpr int kUnpairedVariants = kMaxSliceKTiles - kMinSliceKTiles + 1;
const std::array kVariants{variants<3>(), variants<4>(), variants<5>(),    variants<6>(),
                           variants<7>(), variants<8>(), variants<3, 2>(), variants<4, 2>()};

int slices_per_cta(const Params& params) {
  const bool is_too_large =
      params.config.shares_gpu && count_slices(params.hidden) > tuning::kMaxClusterBesideOthers;
  return is_too_large ? 2 : 1;
}

int cluster_size(const Params& params) {
  return count_slices(params.hidden) / slices_per_cta(params);
}

using BySize = std::array<int, kMaxSlices + 1>;

// Readies the kernels on the current GPU, and returns how many clusters of each size run at once.
// A CTA takes a whole SM in every variant.
BySize configure(const StreamGuard& on) {
  for (const auto& by_kind : kVariants) {
    for (const Variant& variant : by_kind) {
      if (!variant.kernel) continue;
      check_cuda(cudaFuncSetAttribute(reinterpret_cast<const void*>(variant.kernel),
                                      cudaFuncAttributeNonPortableClusterSizeAllowed, 1),
                 "allowing clusters of 16");
      // setmaxnreg would wait for ever for registers that the CTA was never given.
      const int registers = slotmap::load(variant.kernel, variant.shared_bytes).numRegs;
      if (registers != kLaunchRegisters) {
        throw std::runtime_error(concat("slotmap: the sm90_fused kernel needs ", kLaunchRegisters,
                                        " registers a thread, and this build gave it ", registers,
                                        ": rebuild with no CUDAFLAGS that limit them"));
      }
    }
  }
  const Variant& any = kVariants[0][kBf16];
  const void* const kernel = reinterpret_cast<const void*>(any.kernel);
  const int largest = max_cluster_size(kernel, any.shape(kMaxSlices, 1), on);
  BySize clusters{};
  for (int ctas = kMinSlices; ctas <= largest; ctas *= 2) {
    const LaunchConfig config(any.shape(ctas, 1), on);
    check_cuda(cudaOccupancyMaxActiveClusters(&clusters[ctas], kernel, &config),
               "counting clusters");
  }
  return clusters;
}

int max_clusters_of(int ctas, const StreamGuard& on) {
  static OncePerGpu<BySize> clusters;
  if (on.gpu().architecture != 90 || !can_launch_clusters(on)) return 0;
  return clusters.get(on.gpu(), [&] { return configure(on); })[ctas];
}

// The TMA descriptor of [tokens, streams, H], whose box lands as SwizzledKTile[streams][K tiles].
CUtensorMap map_slices(const void* tensor, DType dtype, unsigned streams, const Params& params) {
  static const auto encode = SLOTMAP_DRIVER_FUNCTION(cuTensorMapEncodeTiled);
  constexpr cuuint32_t kLine = kLineBytes / sizeof(bf16);  // fp32 goes as twice as many of these
  const int element_bytes = size_of(dtype);
  const cuuint64_t row_bytes = params.hidden * element_bytes;
  const cuuint32_t cta_bytes =
      slices_per_cta(params) * k_tiles_per_slice(params.hidden) * kKTileColumns * element_bytes;
  const cuuint64_t sizes[] = {kLine, cuuint64_t(params.num_tokens), row_bytes / kLineBytes,
                              streams};
  const cuuint64_t strides[] = {streams * row_bytes, kLineBytes, row_bytes};
  const cuuint32_t box[] = {kLine, cuuint32_t(tokens_per_tile(size_of(params.dtype))),
                            cta_bytes / kLineBytes, streams};
  const cuuint32_t steps[] = {1, 1, 1, 1};
  CUtensorMap map;
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, std::size(sizes), const_cast<void*>(tensor),
             sizes, strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  check_driver(status, "making a TMA descriptor");
  return map;
}

}  // namespace

void load_kernels(const StreamGuard& on) { max_clusters_of(kMinSlices, on); }

int max_clusters(const Params& params, const StreamGuard& on) {
  const bool fits = is_fusable(params) && params.dtype != DType::kFloat16 &&
                    slices_per_cta(params) * k_tiles_per_slice(params.hidden) <= kMaxSliceKTiles;
  const int most = fits ? max_clusters_of(cluster_size(params), on) : 0;
  // A neighbour leaves a GPC room for one cluster of its two, and a GPC of one none at all. So an
  // odd cluster would take a third wave to itself.
  return params.config.shares_gpu && most > 1 ? most / 2 * 2 : most;
}

void launch(const Params& params, int max_clusters, const StreamGuard& on) {
  KernelParams p{params};
  p.residual_map = map_slices(p.residual, p.dtype, p.is_broadcast ? 1 : kStreams, params);
  if (p.x) p.x_map = map_slices(p.x, p.x_dtype, 1, params);
  const int k_tiles = k_tiles_per_slice(params.hidden);
  const bool is_full = params.hidden == kMaxSlices * k_tiles * kKTileColumns;
  const int row = k_tiles - kMinSliceKTiles + (slices_per_cta(params) - 1) * kUnpairedVariants;
  const Kind kind = params.dtype == DType::kFloat32 ? kFp32 : is_full ? kFullBf16 : kBf16;
  const bool fuses_fp8 = p.fp8.values && kind == kFullBf16 &&
                         kVariants[row][kFullBf16WithFp8].kernel &&
                         k_tiles * kKTileColumns % p.fp8.group == 0;
  const Variant& variant = kVariants[row][fuses_fp8 ? kFullBf16WithFp8 : kind];
  p.evicts_first = evicts_inputs_first(params, on.gpu());
  const int tiles = ceil_div<int64_t>(params.num_tokens, tokens_per_tile(size_of(params.dtype)));
  const int clusters = count_token_splits(tiles, max_clusters);
  p.rounds = tiles / clusters;
  p.extra_tiles = tiles % clusters;
  slotmap::launch(variant.kernel, variant.shape(cluster_size(params), clusters), on, p);
  if (p.fp8.values && !fuses_fp8) quantize::launch(params, on);
}

}  // namespace slotmap::mhc::sm90_fused
