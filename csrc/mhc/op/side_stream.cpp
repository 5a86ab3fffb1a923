#include "mhc/op/side_stream.h"

#include <algorithm>
#include <list>

#include "runtime/streams.h"

namespace slotmap::mhc {
namespace {

struct Fork {
  int gpu;
  cudaStream_t from, onto;
  CaptureId capture;
  Event done;
  std::vector<Tensor> held;

  bool holds(const Tensor& tensor) const {
    return std::ranges::any_of(held, [&](const Tensor& each) { return each.may_overlap(tensor); });
  }
};

// About one for each pair of streams. Never destroyed, since the interpreter would be gone by then.
std::list<Fork>& open_forks = *new std::list<Fork>;

}  // namespace

void hold_until_joined(std::vector<Tensor> tensors, const StreamGuard& on,
                       const StreamGuard& side) {
  open_forks.push_back({on.gpu().index, on.handle(), side.handle(), on.capture_id(), Event(side),
                        std::move(tensors)});
}

void join_earlier_forks(const ByOperand<Tensor>& inputs, const Tensor& out, const StreamGuard& on,
                        const StreamGuard* side) {
  const auto must_follow = [&](const Fork& fork) {
    return fork.gpu == on.gpu().index && fork.from == on.handle() &&
           ((side && fork.onto == side->handle()) || fork.holds(inputs["post_mix"]) ||
            fork.holds(inputs["comb_mix"]) || fork.holds(inputs["pre_mix"]) || fork.holds(out));
  };
  std::list<Fork> joined;  // freed last: freeing a tensor may let another thread in here
  for (auto next = open_forks.begin(); next != open_forks.end();) {
    const auto fork = next++;
    if (!must_follow(*fork)) continue;
    if (fork->capture == on.capture_id()) {
      fork->done.block(on);
    } else if (!fork->capture) {
      continue;  // a graph cannot wait for work outside it
    }  // else its capture has ended, which takes a join
    joined.splice(joined.end(), open_forks, fork);
  }
}

}  // namespace slotmap::mhc
