// Calls of mhc.post in a row. Those that each take the whole result of the last share a launch.
#include <deque>

#include "mhc/op/op.h"
#include "mhc/replay/launch.h"
#include "runtime/gil.h"

namespace slotmap::mhc {

void Op::replay(const std::vector<std::pair<py::handle, py::handle>>& calls, py::handle config) {
  std::deque<Call> held;  // with any copies that they made
  std::vector<Params> steps;
  const auto launch = [&] {
    if (steps.empty()) return;
    const StreamGuard on = current_stream(held.front().tensors["residual"].device());
    const WithoutGil unlocked;
    mhc::replay::launch(std::exchange(steps, {}), on);
  };
  for (const auto& [arguments, out] : calls) {
    Call& call = held.emplace_back(*this, arguments, config);
    const Tensor& residual = call.tensors["residual"];
    const Tensor& result = call.tensors["new_residual"] = call.read("new_residual", out);
    if (!result.device().is_cuda() || !result.is_contiguous() || !result.is_aligned(kAlignment)) {
      result.fail("must be packed and on a GPU for a replay");
    }
    const Params& next = call.params;
    const bool follows = !steps.empty() && residual.data() == steps.back().new_residual &&
                         residual.is_contiguous() && next.num_tokens == steps.back().num_tokens &&
                         next.num_streams == steps.back().num_streams &&
                         next.hidden == steps.back().hidden;
    if (!follows) launch();  // first, since a copy of the residual would read their result
    call.bind(/*may_broadcast=*/true);
    if (next.num_tokens > 0) steps.push_back(next);
  }
  launch();
}

}  // namespace slotmap::mhc
