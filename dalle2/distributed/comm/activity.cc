#include "dalle2/distributed/comm/activity.h"

#include <chrono>
#include <fstream>

#include "absl/cleanup/cleanup.h"
#include "c10/core/impl/VirtualGuardImpl.h"

namespace dalle2 {
namespace {

// The time for which this thread has been ready to run and has had no core. It is 0 if the kernel does not say.
double SecondsQueuedForCore() {
  int64_t running_ns = 0;
  int64_t queued_ns = 0;
  std::ifstream("/proc/thread-self/schedstat") >> running_ns >> queued_ns;
  return static_cast<double>(queued_ns) / 1e9;
}

double SteadySeconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace

void Activity::Enqueue(const std::function<void()>& call) {
  host_waits_ = true;
  call();
  host_waits_ = false;
  ++finished_on_host_;
}

void Activity::WaitOnHost(const std::function<void()>& call) {
  // A GPU that runs out of work meanwhile is waiting too.
  if (step_device_) MarkEdge(Edge::kWaitBegins, *step_device_);
  Enqueue(call);
  if (step_device_) MarkEdge(Edge::kWaitEnds, *step_device_);
}

void Activity::WaitForVote(const std::function<void()>& call) {
  host_votes_ = true;
  WaitOnHost(call);
  host_votes_ = false;
}

void Activity::WaitOnDevice(at::Device device, const std::function<void()>& call) {
  MarkEdge(Edge::kWaitBegins, device);
  Enqueue(call);
  MarkEdge(Edge::kWaitEnds, device);
}

void Activity::AddNccl(const c10::intrusive_ptr<c10d::Backend>& nccl) {
  const absl::MutexLock lock(mutex_);
  nccl_.push_back(nccl);
}

void Activity::RemoveNccl(const c10::intrusive_ptr<c10d::Backend>& nccl) {
  const absl::MutexLock lock(mutex_);
  std::erase(nccl_, nccl);
}

void Activity::Step(at::Device device, bool shares_cores, const std::function<void()>& step) {
  shares_cores_ = shares_cores;
  step_device_ = device;
  const absl::Cleanup leave = [this] { step_device_.reset(); };
  MarkEdge(Edge::kStepBegins, device);
  step();
  MarkEdge(Edge::kStepEnds, device);
}

void Activity::MarkEdge(Edge edge, at::Device device) {
  if (!device.is_cuda()) {
    const double queued_s = shares_cores_ ? SecondsQueuedForCore() : 0;
    const double now_s = SteadySeconds();
    const absl::MutexLock lock(mutex_);
    Pass(edge, now_s - last_edge_s_, queued_s - last_queued_s_);
    last_edge_s_ = now_s;
    last_queued_s_ = queued_s;
    return;
  }
  const c10::Stream stream = c10::impl::VirtualGuardImpl(device.type()).getStream(device);
  // Only an event with the back end's default flag has a time.
  c10::Event event(device.type(), step_device_ ? c10::EventFlag::BACKEND_DEFAULT : c10::EventFlag::PYTORCH_DEFAULT);
  event.record(stream);
  const absl::MutexLock lock(mutex_);
  marks_.push_back({edge, std::move(event)});
  stream_ = stream;
}

void Activity::Pass(Edge edge, double seconds, double queued_s) {
  ++edges_passed_;
  if (step_) step_->seconds += seconds;
  if (step_ && !in_wait_) step_->compute_s += std::max(seconds - queued_s, 0.0);
  in_wait_ = edge == Edge::kWaitBegins;
  if (edge == Edge::kStepBegins) step_ = StepTime();
  if (edge == Edge::kStepEnds) {
    step_times_.push_back(step_.value_or(StepTime()));
    step_.reset();
  }
}

void Activity::ReadMarks() {
  // Otherwise the watchdog's thread would make a context on GPU 0.
  if (stream_) c10::impl::VirtualGuardImpl(stream_->device_type()).setDevice(stream_->device());
  for (; !marks_.empty() && marks_.front().event.query(); marks_.pop_front()) {
    Mark& mark = marks_.front();
    const bool timed = step_ && last_event_ && mark.event.flag() == c10::EventFlag::BACKEND_DEFAULT;
    Pass(mark.edge, timed ? last_event_->elapsedTime(mark.event) / 1e3 : 0, /*queued_s=*/0);
    last_event_ = std::move(mark.event);
  }
}

std::vector<Activity::StepTime> Activity::TakeStepTimes() {
  const absl::MutexLock lock(mutex_);
  ReadMarks();
  return std::exchange(step_times_, {});
}

Activity::Snapshot Activity::Poll() {
  const absl::MutexLock lock(mutex_);
  for (const c10::intrusive_ptr<c10d::Backend>& nccl : nccl_) {
    if (nccl->getError() == c10d::ErrorType::COMM_ERROR) return {State::kNcclFailed, edges_passed_};
  }
  try {
    ReadMarks();
    if (!marks_.empty()) return {in_wait_ ? State::kWaiting : State::kGpuComputing, edges_passed_, step_.has_value()};
    const bool waits = host_waits_;
    return {.state = waits ? State::kWaiting : State::kElsewhere,
            .progress = edges_passed_ + finished_on_host_,
            .in_step = step_ || (waits && host_votes_),
            .gpu_busy = step_ && !in_wait_ && stream_ && !stream_->query()};
  } catch (const c10::Error&) {
    // The GPU has failed. The main thread gets the same error from its next call, and reports it.
    return {State::kGpuComputing, edges_passed_, step_.has_value()};
  }
}

void Activity::set_limit(StepLimit limit) {
  const absl::MutexLock lock(limit_mutex_);
  limit_ = std::move(limit);
}

StepLimit Activity::limit() const {
  const absl::MutexLock lock(limit_mutex_);
  return limit_;
}

}  // namespace dalle2
