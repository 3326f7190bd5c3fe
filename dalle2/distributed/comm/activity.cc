#include "dalle2/distributed/comm/activity.h"

#include "c10/core/impl/VirtualGuardImpl.h"

namespace dalle2 {

void Activity::WaitOnHost(const std::function<void()>& wait) {
  host_waits_ = true;
  wait();
  host_waits_ = false;
  ++finished_on_host_;
}

void Activity::WaitOnDevice(at::Device device, const std::function<void()>& wait) {
  const c10::Stream stream = c10::impl::VirtualGuardImpl(device.type()).getStream(device);
  DeviceWait events = {c10::Event(device.type()), c10::Event(device.type())};
  events.before.record(stream);
  wait();
  events.after.record(stream);
  const absl::MutexLock lock(mutex_);
  device_waits_.push_back(std::move(events));
}

void Activity::AddNccl(const c10::intrusive_ptr<c10d::Backend>& nccl) {
  const absl::MutexLock lock(mutex_);
  nccl_.push_back(nccl);
}

void Activity::RemoveNccl(const c10::intrusive_ptr<c10d::Backend>& nccl) {
  const absl::MutexLock lock(mutex_);
  std::erase(nccl_, nccl);
}

Activity::Snapshot Activity::Poll() {
  const absl::MutexLock lock(mutex_);
  for (const c10::intrusive_ptr<c10d::Backend>& nccl : nccl_) {
    if (nccl->getError() == c10d::ErrorType::COMM_ERROR) return {State::kNcclFailed, finished_on_device_};
  }
  try {
    for (; !device_waits_.empty(); device_waits_.pop_front()) {
      const auto& [before, after] = device_waits_.front();
      // Otherwise this thread would make a context on GPU 0.
      c10::impl::VirtualGuardImpl(after.device_type()).setDevice(after.device());
      if (!after.query()) return {before.query() ? State::kWaiting : State::kGpuComputing, finished_on_device_};
      ++finished_on_device_;
    }
  } catch (const c10::Error&) {
    // The GPU has failed. The main thread gets the same error from its next call, and reports it.
    return {State::kGpuComputing, finished_on_device_};
  }
  return {host_waits_ ? State::kWaiting : State::kElsewhere, finished_on_device_ + finished_on_host_};
}

}  // namespace dalle2
