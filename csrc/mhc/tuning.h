// Every threshold that chooses a plan, a kernel or a grid, beside its reason.
//
// They were measured on an H100 or an H200, and `python -m benchmarks.mhc.thresholds` shows where
// the plans cross. Other GPUs take the same values, which scale with their SM count and their L2.
//
// No value here changes the bits of a forward call. Those that do are in common/partition.h, and
// a kernel's block size and register budget stand beside that kernel.
#pragma once

#include <cstdint>

namespace slotmap::mhc::tuning {

// ---- Every architecture: plans with a side stream ----

// The largest batch for which it pays to run post a second time on the side stream, so that the
// GEMM need not wait for the first. Without that, a serving engine's decode step of DeepSeek-V4.1
// is 3% slower at batch 1.
constexpr int kMaxPostForkedTokens = 32;

// The largest batch for which it pays to fork the projection, or its reduction alone. In a serving
// engine the latter gains 1 to 2% of DeepSeek-V4's decode step up to batch 8, and 0.5% at 128.
constexpr int kMaxForkedTokens = 128;

// The SMs of a GEMM on the side stream. Each holds up a CTA of the sublayer's first matmul.
constexpr int side_stream_sms(int64_t tokens) { return tokens <= 64 ? 32 : 64; }

// ---- Every architecture: L2 ----

// While a call's results fit this much of L2, its inputs are loaded as evict-first, since the next
// kernel wants only the results. For a larger batch that hint costs 2%.
constexpr double kEvictFirstL2Fraction = 0.6;

// A residual of up to this much of L2 is still there when a collapse reads it again. It is stored
// as evict-last, to outlast the sublayer's weights until the next boundary. The GPU honours that
// only within L2's share for persisting lines.
constexpr int resident_residual_bytes(int l2_bytes) { return l2_bytes / 3; }

// ---- Every architecture: splitk/ ----

// The GEMM's pipeline has as many stages as fit 150 KB of shared memory, from 3 to 6.
constexpr int kGemmPipelineBytes = 150 * 1024, kMinGemmStages = 3, kMaxGemmStages = 6;

// The workspace stays under 1% of the input plus 1 MB. A batch that needs more takes several
// passes.
constexpr int64_t workspace_bytes(int64_t input_bytes) { return input_bytes / 100 + 999'000; }

// Up to this many CTAs an SM, reduce_collapse_kernel limits its own occupancy. Under PDL its CTAs
// would otherwise pile up on the few SMs that are idle at launch, and share their path to L2.
constexpr int kMaxLimitedCtasPerSm = 2;

// How many tiles ahead of its registers generic_gemm_kernel prefetches into L2.
constexpr int kGenericPrefetchTiles = 2;

// ---- Every architecture: post_collapse/ ----

// Without a norm, CTAs are half size until full ones would number this many an SM, so that a small
// batch reaches more SMs.
constexpr int kFullSizeCtasPerSm = 3;

// Without a norm, a half-warp of generic_kernel takes this many K tiles once that still fills the
// GPU, so that a CTA stages its mixes for more than one load. Reasoned, not measured.
constexpr int kGenericPartKTiles = 4;

// A cluster is slow to start, so loop_kernel splits a row only until the grid has this many CTAs.
constexpr int enough_loop_ctas(int sms) { return 3 * sms / 2; }

// With a norm, loop_kernel is the faster once there are more clusters, one a token, than SMs.
constexpr int max_vector_norm_tokens(int sms) { return sms; }

// Before its PDL wait a kernel prefetches its inputs into L2, if `x` has up to this many bytes: so
// few arrive while the kernel ahead still runs. So does a batch whose results overflow L2, which
// gains 1 to 2%. One in between would lose up to 10%.
constexpr int kSmallBatchPrefetchBytes = 64 * 1024;

// ---- Every architecture: backward/ ----

// What a token split of columns_kernel costs, in tiles: it loads the weights again, and leaves one
// more partial sum to add.
constexpr int64_t kTokenSplitOverheadTiles = 3;

// The tensor cores round their sums towards zero, so each tile that a CTA adds to `fn`'s gradient
// shrinks it by up to 2e-7 of itself. This cap bounds that; sums_kernel rounds to nearest. It also
// gives a large batch several waves, so that an SM lost to a collective does not double its time.
constexpr int64_t kMaxTilesPerSplit = 96;

// ---- sm_90: sm90_fused/ ----

// A cluster needs up to 16 empty SMs, so beside another stream's kernel it may wait for all of that
// kernel. No decode batch may risk that, whatever its op.
constexpr int kMaxDecodeTokens = 256;

// Another stream's CTAs are dealt to all GPCs, so a few of them leave room for no cluster of 16.
// With under half of the SMs taken, some GPC always has room for one of 8.
constexpr int kMaxClusterBesideOthers = 8;

// From this width on, splitk is the faster for as long as the residual stays in L2.
constexpr int kMinHiddenForSplitkInL2 = 4096;

// The tiles that the producer loads before the weights are in. More would take their bandwidth.
constexpr int kTilesBeforeWeights = 2;

}  // namespace slotmap::mhc::tuning
