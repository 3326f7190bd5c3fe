// What this rank's communication is doing, for the watchdog's thread to read.
//
// Gloo blocks the host, and throws when it fails. NCCL does neither: waiting for it only makes a stream wait, and the
// host finds out nothing. So each such wait gets an event before and after it. If the first has happened and the second
// has not, the GPU is waiting for other ranks. If the first has not happened, the GPU is still computing.
#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "c10/core/Event.h"
#include "dalle2/base/torch.h"

namespace dalle2 {

class Activity {
 public:
  enum class State {
    kElsewhere,     // The rank waits for no other: it computes, loads data or writes files.
    kWaiting,       // For other ranks, on the host or on the GPU.
    kGpuComputing,  // The GPU has not yet reached the communication that is queued for it.
    kNcclFailed,
  };
  struct Snapshot {
    State state;
    int64_t waits_finished;  // On the GPU if any are pending there, and else on the host too.
  };

  // The rank's main thread calls these. If `wait` throws, the rank counts as waiting from then on.
  void WaitOnHost(const std::function<void()>& wait);
  // `wait` makes the device's current stream wait.
  void WaitOnDevice(at::Device device, const std::function<void()>& wait);
  void AddNccl(const c10::intrusive_ptr<c10d::Backend>& nccl);
  void RemoveNccl(const c10::intrusive_ptr<c10d::Backend>& nccl);

  // Any thread may call it. It never waits for the device.
  Snapshot Poll();

 private:
  struct DeviceWait {
    c10::Event before;
    c10::Event after;
  };

  std::atomic<bool> host_waits_ = false;
  std::atomic<int64_t> finished_on_host_ = 0;

  absl::Mutex mutex_;
  std::deque<DeviceWait> device_waits_ ABSL_GUARDED_BY(mutex_);  // Those that are not known to be over, oldest first.
  int64_t finished_on_device_ ABSL_GUARDED_BY(mutex_) = 0;
  std::vector<c10::intrusive_ptr<c10d::Backend>> nccl_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace dalle2
