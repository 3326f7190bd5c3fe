#include "dalle2/base/timeline.h"

#include "ATen/record_function.h"
#include "c10/core/impl/VirtualGuardImpl.h"

namespace dalle2 {
namespace {

thread_local Timeline* current = nullptr;

}  // namespace

struct Timeline::Call : at::ObserverContext {
  static std::unique_ptr<at::ObserverContext> Begin(const at::RecordFunction& /*function*/) {
    if (current == nullptr || !current->on_) return nullptr;
    auto call = std::make_unique<Call>();
    call->start_s = current->Now() - current->in_operators_s_;
    return call;
  }

  static void End(const at::RecordFunction& function, at::ObserverContext* context) {
    if (context == nullptr) return;
    const double own = current->Now() - current->in_operators_s_ - static_cast<Call*>(context)->start_s;
    current->in_operators_s_ += own;
    Total& total = current->operators_[function.name()];
    total = {total.count + 1, total.seconds + own};
  }

  double start_s = 0;  // On a clock that stands still for the calls that have ended.
};

Timeline::Timeline(at::Device device) : device_(device) {
  current = this;
  if (device.is_cpu()) callback_ = at::addThreadLocalCallback(at::RecordFunctionCallback(Call::Begin, Call::End));
}

Timeline::~Timeline() {
  if (device_.is_cpu()) at::removeCallback(callback_);
  current = nullptr;
}

const std::vector<Timeline::Entry>& Timeline::entries() const {
  ReadMarks(/*waits=*/true);
  return entries_;
}

size_t Timeline::Begin(const char* kind, std::string_view name) {
  if (std::string_view(kind) == "step" && ++steps_ <= kCountedSteps) {
    counter_.emplace(device_.type());
    traffic_by_span_.clear();
  }
  const size_t entry = entries_.size();
  entries_.push_back({kind, std::string(name), 0, 0});
  if (counter_) traffic_before_[entry] = counter_->total();
  MarkTime(entry, /*ends=*/false);
  return entry;
}

void Timeline::End(size_t entry) {
  MarkTime(entry, /*ends=*/true);
  const std::string kind = entries_[entry].kind;
  if (const auto before = traffic_before_.extract(entry); before && counter_) {
    for (const std::string& key : {kind, kind + " " + entries_[entry].name}) {
      traffic_by_span_[key].operations += counter_->total().operations - before.mapped().operations;
      traffic_by_span_[key].bytes += counter_->total().bytes - before.mapped().bytes;
    }
  }
  if (kind != "step") return;
  if (counter_) traffic_by_operator_ = counter_->by_operator();
  counter_.reset();
  ReadMarks(/*waits=*/false);
}

void Timeline::MarkTime(size_t entry, bool ends) {
  if (!device_.is_cuda()) return SetTime(entry, ends, Now());
  c10::Event event(device_.type(), c10::EventFlag::BACKEND_DEFAULT);
  event.record(c10::impl::VirtualGuardImpl(device_.type()).getStream(device_));
  marks_.push_back({std::move(event), entry, ends});
}

void Timeline::SetTime(size_t entry, bool ends, double time_s) const {
  if (ends) {
    entries_[entry].seconds = time_s - entries_[entry].start_s;
  } else {
    entries_[entry].start_s = time_s;
  }
}

void Timeline::ReadMarks(bool waits) const {
  if (waits && !marks_.empty()) marks_.back().event.synchronize();
  for (; !marks_.empty() && (waits || marks_.front().event.query()); marks_.pop_front()) {
    Mark& mark = marks_.front();
    if (last_read_) last_read_s_ += last_read_->elapsedTime(mark.event) / 1e3;
    SetTime(mark.entry, mark.ends, last_read_s_);
    last_read_ = std::move(mark.event);
  }
}

TimeSpan::TimeSpan(const char* kind, std::string_view name) {
  if (current != nullptr && current->on_) index_ = current->Begin(kind, name);
}

TimeSpan::~TimeSpan() {
  if (!index_ || std::uncaught_exceptions() > 0) return;
  try {
    current->End(*index_);
  } catch (const std::exception& error) {
    // A fault of the GPU may surface here first. It persists, so the step's next CUDA call ends the run in the usual
    // way.
    LOG(WARNING) << "The profiler could not read a time: " << error.what();
  }
}

}  // namespace dalle2
