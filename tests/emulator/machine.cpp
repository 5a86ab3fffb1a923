#include "machine.h"

#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <numeric>
#include <random>
#include <semaphore>
#include <thread>
#include <utility>

namespace emulator {

Grid* grid;
Thread* thread;

namespace {

// swapcontext() makes a system call at each switch, so it only ever starts a fiber.
using Context = void* [5];

[[gnu::noinline]] void jump(Context to) { __builtin_longjmp(to, 1); }

[[gnu::noinline]] void switch_to(Context to, Context from) {
  if (__builtin_setjmp(from) == 0) jump(to);
}

struct Fiber : Thread {
  Context context;
  bool is_done;
  const Phase* blocked_on;
  Phase blocked_at;

  bool can_run() const { return !is_done && (!blocked_on || *blocked_on != blocked_at); }
};

Context scheduler;
std::minstd_rand random_order;
// A kernel's __shared__ variables are thread_local, and each CTA of a cluster has its own thread.
thread_local char static_shared;

Fiber& fiber() { return *static_cast<Fiber*>(thread); }

void serve() {
  while (true) {
    switch_to(scheduler, fiber().context);
    grid->kernel();
    thread->cta->warps[thread->index.x / 32].leave();
    thread->cta->barriers[0].leave();
    grid->cluster_barrier.leave();
    fiber().is_done = true;
  }
}

[[gnu::noinline]] Fiber* make_fiber() {
  constexpr size_t kStackBytes = 128 << 10;
  ucontext_t start;
  getcontext(&start);
  start.uc_stack = {.ss_sp = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE,
                                  MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0),
                    .ss_size = kStackBytes};
  makecontext(&start, serve, 0);
  thread = new Fiber{};
  if (__builtin_setjmp(scheduler) == 0) setcontext(&start);
  return &fiber();
}

// Each CTA of the cluster is run by one of these.
class Runner {
 public:
  explicit Runner(int rank)
      : cta_(grid->cluster[rank]),
        memory_(static_cast<char*>(operator new(grid->shared_bytes, kAlignment))),
        order_(grid->block.x / 32) {
    static std::vector<Fiber*> pools[16];
    while (pools[rank].size() < grid->block.x) pools[rank].push_back(make_fiber());
    fibers_ = {pools[rank].data(), grid->block.x};
    std::iota(order_.begin(), order_.end(), 0);
    cta_.dynamic_shared = {memory_, grid->shared_bytes};
    if (rank == 0) {
      cta_.static_shared = &static_shared;
      return;
    }
    host_ = std::jthread([this] {
      cta_.static_shared = &static_shared;
      for (done_.release(), go_.acquire(); !is_closing_; done_.release(), go_.acquire()) advance();
    });
    done_.acquire();
  }

  ~Runner() {
    is_closing_ = true;
    go_.release();
    operator delete(memory_, kAlignment);
  }

  void begin(uint3 index) {
    cta_.index = index;
    cta_.has_waited = false;
    cta_.warps.assign(order_.size(), {{.expected = 32}});
    cta_.barriers = {{{.expected = static_cast<int>(fibers_.size())}}};
    std::memset(memory_, 0xff, grid->shared_bytes);  // NaN in every type
    std::ranges::shuffle(order_, random_order);
    for (unsigned x = 0; Fiber* const each : fibers_) {
      each->index = {x++, 0, 0};
      each->cta = &cta_;
      each->has_waited = each->is_done = false;
      each->blocked_on = nullptr;
      each->copy_groups.clear();
    }
  }

  // Returns whether any thread could run.
  bool pdl_wait_and_launch_dependents() {
    if (std::ranges::none_of(fibers_, &Fiber::can_run)) return false;
    host_.joinable() ? (go_.release(), done_.acquire()) : advance();
    return true;
  }

  void end() const {
    require(std::ranges::all_of(fibers_, &Fiber::is_done), "no thread may wait for ever");
    require(cta_.has_waited, "a CTA must wait for the kernel ahead before it ends");
  }

 private:
  static constexpr std::align_val_t kAlignment{1024};

  void advance() {
    for (const int warp : order_) {
      for (bool has_run = true; std::exchange(has_run, false);) {
        for (Fiber* const lane : fibers_.subspan(32 * warp, 32)) {
          if (!lane->can_run()) continue;
          thread = lane;
          switch_to(lane->context, scheduler);
          has_run = true;
        }
      }
    }
  }

  Cta& cta_;
  char* const memory_;
  std::span<Fiber*> fibers_;
  std::vector<int> order_;
  std::binary_semaphore go_{0}, done_{0};
  bool is_closing_ = false;
  std::jthread host_;
};

}  // namespace

void run(Grid& launched) {
  grid = &launched;
  grid->cluster.resize(grid->cluster_size());
  std::deque<Runner> runners;
  for (unsigned rank = 0; rank < grid->cluster_size(); ++rank) runners.emplace_back(rank);

  const dim3 shape = grid->cluster_shape;
  const dim3 clusters(grid->size.x / shape.x, grid->size.y / shape.y, grid->size.z);
  for (unsigned next = 0; next < clusters.x * clusters.y * clusters.z; ++next) {
    grid->cluster_barrier = {.expected = static_cast<int>(runners.size() * grid->block.x)};
    const uint3 at{next % clusters.x, next / clusters.x % clusters.y,
                   next / clusters.x / clusters.y};
    for (unsigned rank = 0; rank < runners.size(); ++rank) {
      runners[rank].begin({at.x * shape.x + rank % shape.x, at.y * shape.y + rank / shape.x, at.z});
    }
    while (std::ranges::count_if(
        runners, [](Runner& runner) { return runner.pdl_wait_and_launch_dependents(); })) {
    }
    for (const Runner& runner : runners) runner.end();
  }
}

void wait_past(const Phase& phase, Phase old) {
  if (phase != old) return;
  fiber().blocked_on = &phase;
  fiber().blocked_at = old;
  switch_to(scheduler, fiber().context);
  fiber().blocked_on = nullptr;
}

void Barrier::sync() {
  const Phase old = phase;
  arrive();
  wait_past(phase, old);
}

const Lanes& exchange(const Words& mine) {
  Warp& warp = thread->cta->warps[thread->index.x / 32];
  require(warp.expected == 32, "a shuffle or an mma needs the whole warp");
  Lanes& lanes = warp.brought[warp.phase % 2];
  lanes[thread->index.x % 32] = mine;
  warp.sync();
  return lanes;
}

void* in_cta(void* shared, int rank) {
  const Cta &from = *thread->cta, &to = grid->cluster.at(rank);
  char* const address = static_cast<char*>(shared);
  const size_t offset = address - from.dynamic_shared.data();
  if (offset < from.dynamic_shared.size()) return &to.dynamic_shared[offset];
  return to.static_shared + (address - from.static_shared);
}

void require(bool condition, const char* rule) {
  if (condition) return;
  std::fprintf(stderr, "emulator: %s\n", rule);
  std::abort();
}

}  // namespace emulator
