// What this rank is doing, for the watchdog's thread to read, and how long its steps take.
//
// Gloo blocks the host, and throws when it fails. NCCL does neither: waiting for it only makes a stream wait, and the
// host finds out nothing. So the stream gets an event before and after each such wait, and before and after each step.
// The last event that has happened says what the GPU is doing, however far the host has run ahead. The time between two
// events is read once both have happened, so the host never waits for one.
#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "c10/core/Event.h"
#include "dalle2/base/torch.h"

namespace dalle2 {

// How long a step may stand still.
struct StepLimit {
  absl::Duration time = absl::InfiniteDuration();
  std::string key;  // The config key that raises it.
};

class Activity {
 public:
  enum class State {
    kElsewhere,     // The rank waits for no other: it computes, loads data or writes files.
    kWaiting,       // For other ranks, on the host or on the GPU.
    kGpuComputing,  // The GPU has not yet reached the next event that is queued for it.
    kNcclFailed,
  };
  struct Snapshot {
    State state = State::kElsewhere;
    int64_t progress = 0;   // It changes when a wait or a step ends: on the GPU if any is pending, else on the host.
    bool in_step = false;   // Or in a vote, which is as short. The step's limit holds only then.
    bool gpu_busy = false;  // In a step, the GPU has work although no event is queued.
  };
  struct StepTime {
    double seconds = 0;
    double compute_s = 0;  // Without the waits for other ranks.
  };

  // The rank's main thread calls these. If `call` throws, the rank counts as waiting from then on.
  // `call` starts a collective. It may block, but is not expected to.
  void Enqueue(const std::function<void()>& call);
  void WaitOnHost(const std::function<void()>& call);
  void WaitForVote(const std::function<void()>& call);
  // `call` makes the device's current stream wait.
  void WaitOnDevice(at::Device device, const std::function<void()>& call);
  void AddNccl(const c10::intrusive_ptr<c10d::Backend>& nccl);
  void RemoveNccl(const c10::intrusive_ptr<c10d::Backend>& nccl);

  // Runs and times a training step. If the rank `shares_cores` with other ranks, the time for which it waits for a core
  // does not count as computing.
  void Step(at::Device device, bool shares_cores, const std::function<void()>& step);
  // Of the steps that the device has finished since the last call. It never waits for the device.
  std::vector<StepTime> TakeStepTimes();

  // Any thread may call these. None waits for the device.
  Snapshot Poll();
  void set_limit(StepLimit limit);
  StepLimit limit() const;

 private:
  enum class Edge { kStepBegins, kStepEnds, kWaitBegins, kWaitEnds };
  struct Mark {
    Edge edge;
    c10::Event event;
  };

  void MarkEdge(Edge edge, at::Device device);
  // The device has reached `edge`, this long after the edge before.
  void Pass(Edge edge, double seconds, double queued_s) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void ReadMarks() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // Only the main thread uses these.
  std::optional<at::Device> step_device_;  // While the host is in a step.
  bool shares_cores_ = false;
  double last_edge_s_ = 0;
  double last_queued_s_ = 0;

  std::atomic<bool> host_waits_ = false;
  std::atomic<bool> host_votes_ = false;
  std::atomic<int64_t> finished_on_host_ = 0;

  absl::Mutex mutex_;
  std::deque<Mark> marks_ ABSL_GUARDED_BY(mutex_);  // Those that the GPU is not known to have reached, oldest first.
  std::optional<c10::Event> last_event_ ABSL_GUARDED_BY(mutex_);
  std::optional<c10::Stream> stream_ ABSL_GUARDED_BY(mutex_);  // That of the last event.
  int64_t edges_passed_ ABSL_GUARDED_BY(mutex_) = 0;
  bool in_wait_ ABSL_GUARDED_BY(mutex_) = false;
  std::optional<StepTime> step_ ABSL_GUARDED_BY(mutex_);  // So far, while the device is in a step.
  std::vector<StepTime> step_times_ ABSL_GUARDED_BY(mutex_);
  std::vector<c10::intrusive_ptr<c10d::Backend>> nccl_ ABSL_GUARDED_BY(mutex_);

  // A query of an event may block while it holds the other mutex.
  mutable absl::Mutex limit_mutex_;
  StepLimit limit_ ABSL_GUARDED_BY(limit_mutex_);
};

}  // namespace dalle2
