// Where a step's time goes. A span costs nothing unless its thread has a timeline.
#pragma once

#include <chrono>
#include <deque>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "c10/core/Event.h"
#include "dalle2/base/torch.h"
#include "dalle2/kernels/traffic.h"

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

  // It is this thread's while it lives. On a GPU its times come from events, so the host never waits.
  explicit Timeline(at::Device device);
  Timeline(const Timeline&) = delete;
  Timeline& operator=(const Timeline&) = delete;
  ~Timeline();

  // Only while it is on does it record.
  void SetRecording(bool on) { on_ = on; }

  // It waits for the device to reach the end of the last span.
  const std::vector<Entry>& entries() const;

  // What is queued is counted in the first steps only, since counting takes time. A step is a span of that kind.
  static constexpr int kCountedSteps = 2;
  // Of the last step that was counted: by a span's kind, by "KIND NAME", and by operator.
  const std::map<std::string, Traffic>& traffic_by_span() const { return traffic_by_span_; }
  const std::map<std::string, Traffic>& traffic_by_operator() const { return traffic_by_operator_; }
  // On a CPU: LibTorch's operators and our kernels, each without those that it calls.
  const std::map<std::string, Total, std::less<>>& operators() const { return operators_; }

 private:
  friend class TimeSpan;
  struct Call;

  double Now() const { return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count(); }
  // When the device reaches it, it gives the start or the end of an entry.
  struct Mark {
    c10::Event event;
    size_t entry;
    bool ends;
  };

  size_t Begin(const char* kind, std::string_view name);
  void End(size_t entry);
  void MarkTime(size_t entry, bool ends);
  void SetTime(size_t entry, bool ends, double time_s) const;
  void ReadMarks(bool waits) const;

  at::Device device_;
  bool on_ = false;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  mutable std::vector<Entry> entries_;
  // An event's time is known only as a float, relative to another's. So each is read against the one before it.
  mutable std::deque<Mark> marks_;
  mutable std::optional<c10::Event> last_read_;
  mutable double last_read_s_ = 0;
  int steps_ = 0;
  std::optional<TrafficCounter> counter_;
  std::map<size_t, Traffic> traffic_before_;  // By open entry.
  std::map<std::string, Traffic> traffic_by_span_;
  std::map<std::string, Traffic> traffic_by_operator_;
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
