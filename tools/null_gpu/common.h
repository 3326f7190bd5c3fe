// The null GPU is a library to preload. It stands in for the CUDA runtime and driver, cuBLAS, cuDNN and NCCL, counts
// the kernels that are launched, and runs none of them. LibTorch's real CUDA back end does all of its host work on it.
// docs/gpu.md says what that can show.
//
// Other libraries call in before our constructors have run and after our destructors. So all state is made on first
// use, and is never destroyed.
#pragma once

#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <mutex>
#include <string>

namespace null_gpu {

// An environment variable that holds a number.
inline int64_t Setting(const char* name, int64_t otherwise) {
  const char* text = getenv(name);
  return text == nullptr ? otherwise : std::strtoll(text, nullptr, 10);
}

// The one instance of a type.
template <typename State>
State& Global() {
  static State& state = *new State;
  return state;
}

// Guards all state. Never wait for another rank while holding it.
struct Lock : std::lock_guard<std::recursive_mutex> {
  Lock() : lock_guard(Global<std::recursive_mutex>()) {}
};

// A line of the report.
using Counter = std::atomic<int64_t>;
Counter& CounterOf(const char* kind, const std::string& name);

// A value that no other handle has.
template <typename Handle>
Handle NewHandle() {
  static std::atomic<uintptr_t> next = 0x1000;
  return reinterpret_cast<Handle>(next += 16);  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace null_gpu

// Defines a function that ignores its arguments, runs a statement and succeeds, whatever the headers declare.
#define NULL_GPU_STUB(name, statement) \
  int Null##name() asm(#name);         \
  int Null##name() {                   \
    statement;                         \
    return 0;                          \
  }
#define NULL_GPU_IGNORED(name) NULL_GPU_STUB(name, )
#define NULL_GPU_COUNTED(kind, name) NULL_GPU_STUB(name, ++null_gpu::CounterOf(kind, #name))
