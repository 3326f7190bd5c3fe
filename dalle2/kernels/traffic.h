// Counts the operations that a thread queues, and the bytes that they move. docs/gpu_kernels.md has the rules.
//
// It needs only LibTorch, so that the benchmark can load the same code into the Python trainers.
#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "c10/core/DeviceType.h"

namespace dalle2 {

struct Traffic {
  int64_t operations = 0;
  int64_t bytes = 0;  // Read and written outside matrix products, convolutions and fused attention.
};

// It counts while it lives: this thread's work on one kind of device, and the backward passes that this thread starts.
// There may be one at a time. A kernel of ours reports itself with RECORD_FUNCTION, under a name that begins with
// "dalle2", and with its bytes as the only input.
class TrafficCounter {
 public:
  explicit TrafficCounter(c10::DeviceType device);
  TrafficCounter(const TrafficCounter&) = delete;
  TrafficCounter& operator=(const TrafficCounter&) = delete;
  ~TrafficCounter();

  const Traffic& total() const { return total_; }
  const std::map<std::string, Traffic>& by_operator() const { return by_operator_; }

 private:
  struct Call;

  c10::DeviceType device_;
  Traffic total_;
  std::map<std::string, Traffic> by_operator_;
  uint64_t callback_;
};

}  // namespace dalle2
