// Lets bf16_worker.py count a Python trainer's bytes with the code that counts ours.

#include <iostream>
#include <optional>

#include "dalle2/kernels/traffic.h"

namespace {

std::optional<dalle2::TrafficCounter> counter;

}  // namespace

extern "C" {

[[gnu::visibility("default")]] void StartCounting() { counter.emplace(c10::DeviceType::CUDA); }

// It also lists each operator's operations and bytes, for the benchmark's log.
[[gnu::visibility("default")]] int64_t StopCounting() {
  for (const auto& [name, traffic] : counter->by_operator())
    std::cerr << traffic.operations << "\t" << traffic.bytes << "\t" << name << "\n";
  const int64_t bytes = counter->total().bytes;
  counter.reset();
  return bytes;
}
}
