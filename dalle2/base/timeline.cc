#include "dalle2/base/timeline.h"

#include "ATen/record_function.h"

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

double Timeline::AfterDevice() const {
  if (!device_.is_cpu()) at::zeros({}, device_).item<float>();
  return Now();
}

TimeSpan::TimeSpan(const char* kind, std::string_view name) {
  if (current == nullptr || !current->on_) return;
  index_ = current->entries_.size();
  current->entries_.push_back({kind, std::string(name), current->AfterDevice(), 0});
}

TimeSpan::~TimeSpan() {
  if (!index_ || std::uncaught_exceptions() > 0) return;
  Timeline::Entry& entry = current->entries_[*index_];
  entry.seconds = current->AfterDevice() - entry.start_s;
}

}  // namespace dalle2
