#include "dalle2/kernels/gpu/device/host_runner.h"

#include <ucontext.h>

#include <algorithm>
#include <array>
#include <condition_variable>
#include <csetjmp>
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
    // A thread can be one shuffle ahead of another of its warp, so shuffles take turns with two slots.
    const int64_t slot = offers_[thread].shuffles++ % 2;
    offers_[thread].values[slot] = value;
    Meet(thread, thread / kWarp, kWarp);
    return offers_[thread ^ mask].values[slot];
  }

 protected:
  int warps() const { return threads_ / kWarp; }

  // A block must not count on what shared memory holds at its start.
  void SpoilSharedMemory() { std::ranges::fill(shared_, NAN); }

  // Waits until `count` threads have come. Each warp has a barrier, and the last one is the block's.
  virtual void Meet(int thread, int barrier, int count) = 0;

  int threads_;

 private:
  struct Offers {
    int64_t shuffles = 0;
    std::array<float, 2> values = {};
  };

  std::vector<float> shared_;
  std::vector<Offers> offers_;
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
//
// swapcontext makes a system call, and a step has millions of switches. So a coroutine gets its stack from ucontext
// once, and is kept for later kernels. All switches after that use _setjmp and _longjmp.
// NOLINTBEGIN(modernize-avoid-setjmp-longjmp)
class CoroutineTeam : public Team {
 public:
  explicit CoroutineTeam(const Grid& grid) : Team(grid), arrivals_(warps() + 1), states_(grid.threads) {}

  void Run(int64_t first_block, int64_t end_block, const Body& body) {
    while (std::ssize(coroutines) < threads_) AddCoroutine();
    body_ = &body;
    current = this;
    for (block_ = first_block; block_ < end_block; ++block_) {
      SpoilSharedMemory();
      std::ranges::fill(states_, State());
      running_ = -1;
      Switch(scheduler, Advance());
      if (std::ranges::all_of(states_, &State::done)) continue;
      coroutines.clear();
      throw std::logic_error("Some threads of a block wait at a barrier that others never reach.");
    }
    current = nullptr;
  }

 private:
  struct Coroutine {
    std::jmp_buf place;
    std::array<char, 64 << 10> stack;
  };

  struct State {
    int barrier = 0;
    int64_t waits_for = 0;  // So many arrivals at that barrier.
    bool done = false;
  };

  static void Switch(std::jmp_buf& from, std::jmp_buf& to) {
    if (_setjmp(from) == 0) _longjmp(to, 1);
  }

  static void AddCoroutine() {
    Coroutine& coroutine = *coroutines.emplace_back(std::make_unique_for_overwrite<Coroutine>());
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {.ss_sp = coroutine.stack.data(), .ss_size = coroutine.stack.size()};
    context.uc_link = nullptr;
    makecontext(&context, RunCoroutine, 0);
    if (_setjmp(scheduler) == 0) setcontext(&context);
  }

  static void RunCoroutine() {
    const int index = static_cast<int>(coroutines.size()) - 1;
    std::jmp_buf& place = coroutines[index]->place;
    Switch(place, scheduler);
    while (true) {
      (*current->body_)(Thread(*current, current->block_, index, current->threads_));
      current->states_[index].done = true;
      Switch(place, current->Advance());
    }
  }

  // Returns the place of the next thread in turn that can go on, or the scheduler's if there is none.
  std::jmp_buf& Advance() {
    for (int tried = 0; tried < threads_; ++tried) {
      running_ = (running_ + 1) % threads_;
      const State& state = states_[running_];
      if (!state.done && arrivals_[state.barrier] >= state.waits_for) return coroutines[running_]->place;
    }
    return scheduler;
  }

  void Meet(int thread, int barrier, int count) override {
    states_[thread] = {.barrier = barrier, .waits_for = (arrivals_[barrier]++ / count + 1) * count};
    Switch(coroutines[thread]->place, Advance());
  }

  static inline thread_local std::vector<std::unique_ptr<Coroutine>> coroutines;
  static inline thread_local std::jmp_buf scheduler;
  static inline thread_local CoroutineTeam* current = nullptr;

  std::vector<int64_t> arrivals_;
  std::vector<State> states_;
  const Body* body_ = nullptr;
  int64_t block_ = 0;
  int running_ = 0;
};
// NOLINTEND(modernize-avoid-setjmp-longjmp)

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
