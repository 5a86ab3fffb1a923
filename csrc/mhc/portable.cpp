// A call with a projection, as a chain of the kernels that every GPU runs.
#include "mhc/launch.h"
#include "runtime/streams.h"

namespace slotmap::mhc::portable {
namespace {

using splitk::Mixes;

// Runs the post stage, if there is one, and the first half of the projection.
splitk::Partials post_and_project(const Params& params, const Resources& with) {
  const int sms = with.on.gpu().num_sms;
  if (!params.x || splitk::can_fuse(params)) {
    return splitk::launch_gemm(params, with.workspace, sms, with.on);
  }
  Params post = params;
  post.collapse = Collapse::kNone;
  post_collapse::launch(post, with.on);
  return splitk::launch_gemm(params.after_post(), with.workspace, sms, with.on);
}

bool ends_in_collapse_kernel(const Params& params) {
  return splitk::can_fuse(params) && params.layer_input;
}

void launch_pass(const Params& params, bool is_last, const Resources& with) {
  const splitk::Partials partials = post_and_project(params, with);
  if (ends_in_collapse_kernel(params)) {
    return splitk::launch_reduce_collapse(params, partials,
                                          is_last ? Mixes::kLast : Mixes::kNotLast, with.on);
  }
  Params rest = params.after_post();
  splitk::launch_reduce(rest, partials, is_last && !rest.layer_input, with.on);
  if (!rest.layer_input) return;
  if (rest.collapse == Collapse::kOwn) {
    rest.collapse = Collapse::kCarried;
    rest.pre_mix = rest.new_pre_mix;
  }
  post_collapse::launch(rest, with.on);
}

}  // namespace

int64_t workspace_floats(const Params& params) {
  return ends_in_collapse_kernel(params) ? 0 : splitk::workspace_floats(params);
}

void launch(const Params& params, const Resources& with) {
  const int64_t most = with.workspace ? splitk::tokens_per_pass(params) : splitk::kMaxPassTokens;
  for (int64_t first = 0; first < params.num_tokens; first += most) {
    launch_pass(params.tokens_from(first, most), first + most >= params.num_tokens, with);
  }
}

bool can_fork(const Params& params) {
  return params.fn.data && splitk::tokens_per_pass(params) == params.num_tokens;
}

void launch_with_projection_forked(const Params& params, const Resources& with) {
  if (!params.x) fork(with.on, *with.side);
  post_collapse::launch(params, with.on);
  if (params.x) fork(with.on, *with.side);
  // Each SM that the side stream takes holds up a CTA of the sublayer's first matmul.
  const int sms = params.num_tokens <= 64 ? 32 : 64;
  const Params rest = params.after_post();
  const auto partials = splitk::launch_gemm(rest, with.workspace, sms, *with.side);
  splitk::launch_reduce(rest, partials, /*is_last=*/true, *with.side);
}

void launch_with_finish_forked(const Params& params, const Resources& with) {
  const auto partials = post_and_project(params, with);
  fork(with.on, *with.side);
  splitk::can_fuse(params)
      ? splitk::launch_reduce_collapse(params, partials, Mixes::kElsewhere, with.on)
      : post_collapse::launch(params, with.on);
  splitk::launch_reduce(params, partials, /*is_last=*/true, *with.side);
}

}  // namespace slotmap::mhc::portable
