#include "dalle2/kernels/gpu/device/host_runner.h"

#include <ucontext.h>

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "dalle2/kernels/gpu/device/kernels.h"

namespace dalle2::gpu {
namespace {

using Body = std::function<void(const Thread&)>;

// Shared memory and shuffles. A subclass has the barriers.
class Team : public HostBlock {
 public:
  explicit Team(const Grid& grid) : threads_(grid.threads), shared_(grid.shared_floats), offers_(grid.threads) {}

  float* shared() override { return shared_.data(); }
  void Sync(int thread) override { Meet(thread, warps(), threads_); }

  float ShuffleXor(int thread, float value, int mask) override {
    offers_[thread] = value;
    Meet(thread, thread / kWarp, kWarp);
    const float other = offers_[thread ^ mask];
    Meet(thread, thread / kWarp, kWarp);
    return other;
  }

 protected:
  int warps() const { return threads_ / kWarp; }

  // A block must not count on what shared memory holds at its start.
  void SpoilSharedMemory() { std::ranges::fill(shared_, NAN); }

  // Waits until `count` threads have come. Each warp has a barrier, and the last one is the block's.
  virtual void Meet(int thread, int barrier, int count) = 0;

  int threads_;

 private:
  std::vector<float> shared_;
  std::vector<float> offers_;
};

class ThreadTeam : public Team {
 public:
  explicit ThreadTeam(const Grid& grid) : Team(grid), barriers_(warps() + 1) {}

  void Run(int64_t first_block, int64_t end_block, const Body& body) {
    std::vector<std::jthread> threads;
    threads.reserve(threads_);
    for (int index = 0; index < threads_; ++index) {
      threads.emplace_back([&, index] {
        for (int64_t block = first_block; block < end_block; ++block) {
          if (index == 0) SpoilSharedMemory();
          Sync(index);
          body(Thread(*this, block, index, threads_));
          Sync(index);
        }
      });
    }
  }

 private:
  // The thread sanitizer understands these two, and takes std::barrier's shared table for more synchronization.
  struct Barrier {
    std::mutex mutex;
    std::condition_variable opened;
    int64_t arrivals = 0;
  };

  void Meet(int /*thread*/, int index, int count) override {
    Barrier& barrier = barriers_[index];
    std::unique_lock lock(barrier.mutex);
    const int64_t full = (barrier.arrivals / count + 1) * count;
    if (++barrier.arrivals == full) barrier.opened.notify_all();
    barrier.opened.wait(lock, [&] { return barrier.arrivals >= full; });
  }

  std::deque<Barrier> barriers_;
};

// Each thread is a coroutine, which runs until it must wait at a barrier.
class CoroutineTeam : public Team {
 public:
  explicit CoroutineTeam(const Grid& grid) : Team(grid), arrivals_(warps() + 1), coroutines_(grid.threads) {}

  void Run(int64_t first_block, int64_t end_block, const Body& body) {
    constexpr size_t kStackBytes = 64 << 10;
    static thread_local std::vector<char> stacks;
    stacks.resize(std::max(stacks.size(), threads_ * kStackBytes));
    body_ = &body;
    current = this;
    for (block_ = first_block; block_ < end_block; ++block_) {
      SpoilSharedMemory();
      for (int index = 0; index < threads_; ++index) {
        Coroutine& coroutine = coroutines_[index] = {};
        getcontext(&coroutine.context);
        coroutine.context.uc_stack = {.ss_sp = &stacks[index * kStackBytes], .ss_size = kStackBytes};
        coroutine.context.uc_link = &scheduler_;
        makecontext(&coroutine.context, Start, 0);
      }
      Schedule();
    }
    current = nullptr;
  }

 private:
  struct Coroutine {
    ucontext_t context;
    int barrier = 0;
    int64_t waits_for = 0;  // So many arrivals at that barrier.
    bool done = false;
  };

  static void Start() {
    const int index = current->running_;
    (*current->body_)(Thread(*current, current->block_, index, current->threads_));
    current->coroutines_[index].done = true;
  }

  void Schedule() {
    for (bool progressed = true; progressed;) {
      progressed = false;
      for (running_ = 0; running_ < threads_; ++running_) {
        Coroutine& coroutine = coroutines_[running_];
        if (coroutine.done || arrivals_[coroutine.barrier] < coroutine.waits_for) continue;
        swapcontext(&scheduler_, &coroutine.context);
        progressed = true;
      }
    }
    if (!std::ranges::all_of(coroutines_, &Coroutine::done))
      throw std::logic_error("Some threads of a block wait at a barrier that others never reach.");
  }

  void Meet(int thread, int barrier, int count) override {
    Coroutine& coroutine = coroutines_[thread];
    coroutine.barrier = barrier;
    coroutine.waits_for = (arrivals_[barrier]++ / count + 1) * count;
    swapcontext(&coroutine.context, &scheduler_);
  }

  static inline thread_local CoroutineTeam* current = nullptr;

  std::vector<int64_t> arrivals_;
  std::vector<Coroutine> coroutines_;
  ucontext_t scheduler_ = {};
  const Body* body_ = nullptr;
  int64_t block_ = 0;
  int running_ = 0;
};

template <typename Kernel>
void RunKernel(const Kernel& kernel, const Grid& grid, const HostOptions& options) {
  const bool fits = grid.blocks > 0 && grid.blocks <= INT32_MAX && grid.threads > 0 && grid.threads % kWarp == 0 &&
                    grid.threads <= Kernel::kMaxThreads && grid.shared_floats * sizeof(float) <= 48 << 10;
  if (!fits) throw std::invalid_argument(std::string("A GPU would refuse this grid for ") + SymbolOf(kernel));
  static_assert(sizeof(Kernel) <= 4096, "A kernel's arguments may take 4 KB.");
  const int64_t first = options.last_blocks > 0 ? std::max<int64_t>(grid.blocks - options.last_blocks, 0) : 0;
  const Body body = [&](const Thread& thread) { Run(kernel, thread); };
  if (options.real_threads) {
    ThreadTeam(grid).Run(first, grid.blocks, body);
  } else {
    CoroutineTeam(grid).Run(first, grid.blocks, body);
  }
}

}  // namespace

void RunOnHost(std::string_view symbol, const Grid& grid, const void* arguments, const HostOptions& options) {
#define DALLE2_RUN_IF_NAMED(Kernel) \
  if (symbol == "dalle2_" #Kernel) return RunKernel(*static_cast<const Kernel*>(arguments), grid, options);
  DALLE2_FOR_EACH_KERNEL(DALLE2_RUN_IF_NAMED)
#undef DALLE2_RUN_IF_NAMED
  throw std::invalid_argument("There is no kernel " + std::string(symbol));
}

}  // namespace dalle2::gpu
