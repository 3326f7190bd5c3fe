// Where a step's time goes. A span costs nothing unless its thread has a timeline.
#pragma once

#include <chrono>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "dalle2/base/torch.h"

namespace dalle2 {

class Timeline {
 public:
  struct Entry {
    const char* kind;
    std::string name;
    double start_s;
    double seconds;
  };
  struct Total {
    int64_t count = 0;
    double seconds = 0;
  };

  // It is this thread's while it lives. Each span waits for the device at both ends.
  explicit Timeline(at::Device device);
  Timeline(const Timeline&) = delete;
  Timeline& operator=(const Timeline&) = delete;
  ~Timeline();

  // Only while it is on does it record.
  void SetRecording(bool on) { on_ = on; }

  const std::vector<Entry>& entries() const { return entries_; }
  // On a CPU: LibTorch's operators and our kernels, each without those that it calls.
  const std::map<std::string, Total, std::less<>>& operators() const { return operators_; }

 private:
  friend class TimeSpan;
  struct Call;

  double Now() const { return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count(); }
  double AfterDevice() const;

  at::Device device_;
  bool on_ = false;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  std::vector<Entry> entries_;
  std::map<std::string, Total, std::less<>> operators_;
  double in_operators_s_ = 0;
  uint64_t callback_ = 0;
};

class TimeSpan {
 public:
  explicit TimeSpan(const char* kind, std::string_view name = "");
  TimeSpan(const TimeSpan&) = delete;
  TimeSpan& operator=(const TimeSpan&) = delete;
  ~TimeSpan();

 private:
  std::optional<size_t> index_;
};

// The result of `work`, which is timed.
template <typename Work>
auto Timed(const char* kind, const Work& work) {
  const TimeSpan span(kind);
  return work();
}

}  // namespace dalle2
