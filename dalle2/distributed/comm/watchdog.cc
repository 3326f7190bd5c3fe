#include "dalle2/distributed/comm/watchdog.h"

#include <unistd.h>

#include <atomic>
#include <mutex>
#include <thread>

#include "absl/strings/str_format.h"
#include "absl/synchronization/mutex.h"
#include "dalle2/base/exit_status.h"
#include "dalle2/base/torch.h"
#include "dalle2/distributed/comm/pulse.h"
#include "torch/csrc/distributed/c10d/TCPStore.hpp"

namespace dalle2 {
namespace {

constexpr std::string_view kCure = " The same command resumes from the last checkpoint.";

Blame WithLimit(Blame blame, const StepLimit& limit) {
  absl::StrAppendFormat(&blame.text, " The limit was %.0f s. If it is only slow, raise %s.",
                        absl::ToDoubleSeconds(limit.time), limit.key);
  return blame;
}

}  // namespace

// Each thread counts time in its own periods, so a job that is suspended as a whole blames nobody.
class Watchdog::State {
 public:
  State(World world, std::vector<std::string> hosts, std::chrono::seconds timeout, std::shared_ptr<Activity> activity)
      : world_(std::move(world)),
        hosts_(std::move(hosts)),
        activity_(std::move(activity)),
        timeout_{absl::FromChrono(timeout), "parallel.timeout_s"} {}

  void Watch() {
    Blame blame;
    try {
      c10d::TCPStore connection(world_.master_host, {.port = static_cast<uint16_t>(world_.master_port),
                                                     .waitWorkers = false,
                                                     .timeout = absl::ToChronoMilliseconds(timeout_.time)});
      c10d::Store& store = connection;
      blame = FindFault(store);
      if (!blame.text.empty() && !store.check({Key("fault")})) store.set(Key("fault"), blame.Print());
    } catch (const std::exception&) {
      if (blame.text.empty()) blame = NoStore(FaultKind::kCrash);
    }
    if (blame.text.empty()) return;
    if (blame.kind == FaultKind::kHang) Record(blame);
    // The store stays up until the others have read this. A job that is ending anyway says more in its own words.
    if (!Sleep(3 * Period())) End(blame);
  }

  // A call to a store that is frozen or cut off never returns, so another thread watches our own pulse. It is a little
  // more patient: if this rank is the one that is cut off, the others record that before it can blame rank 0.
  void WatchStore() {
    int64_t last = -1;
    for (absl::Duration silent; silent < Patience() + 3 * Period();) {
      const absl::Duration period = Period();
      if (Sleep(period)) return;
      const int64_t beats = beats_;
      silent = beats == last ? silent + period : absl::ZeroDuration();
      last = beats;
    }
    End(WithLimit(NoStore(FaultKind::kHang), ShorterLimit()));
  }

  void WatchAlone() {
    while (!Sleep(Period())) {
      if (const Pulse own = Observe(); own.overdue)
        return End(WithLimit(BlameAmongLiving(hosts_, {own}), activity_->limit()));
    }
  }

  // A query of a CUDA event can block behind a stuck collective, and that must not stop the pulse.
  void WatchActivity() {
    do {
      const Activity::Snapshot now = activity_->Poll();
      const absl::MutexLock lock(mutex_);
      snapshot_ = now;
    } while (!Sleep(Period() / 2));
  }

  std::string Explain() {
    Blame blame;
    {
      const absl::Duration longest = 20 * Period();
      const absl::MutexLock lock(mutex_);
      asked_ = true;
      const auto known = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return !blame_.text.empty(); };
      blame = mutex_.AwaitWithTimeout(absl::Condition(&known), longest) ? blame_ : NoStore(FaultKind::kCrash);
    }
    Record(blame);
    return absl::StrCat(blame.text, kCure);
  }

  void Stop() {
    const absl::MutexLock lock(mutex_);
    stopped_ = true;
  }

  void CountCall() { ++calls_; }

 private:
  std::string Key(const absl::AlphaNum& name) const { return absl::StrCat("dalle2/", world_.attempt, "/pulse/", name); }

  StepLimit ShorterLimit() const {
    const StepLimit limit = activity_->limit();
    return limit.time < timeout_.time ? limit : timeout_;
  }
  // For a rank that gives no pulse. The rest of the limit goes into naming the rank and ending the job.
  absl::Duration Patience() const { return ShorterLimit().time * 0.6; }
  absl::Duration Period() const { return std::min(Patience() / 10, absl::Seconds(0.5)); }

  Blame NoStore(FaultKind kind) const { return BlameSilent(hosts_, {0}, kind); }

  void Record(const Blame& blame) {
    std::call_once(recorded_, [&] { RecordFault(blame.kind, blame.text, blame.culprits); });
  }

  void End(const Blame& blame) {
    const absl::MutexLock lock(mutex_);
    if (blame_.text.empty()) blame_ = blame;
    if (asked_ || stopped_) return;
    Record(blame_);
    LOG(ERROR) << blame_.text << kCure;
    _exit(kExitFailure);
  }

  // Returns whether the watch has been stopped.
  bool Sleep(absl::Duration time) {
    const absl::MutexLock lock(mutex_);
    return mutex_.AwaitWithTimeout(absl::Condition(&stopped_), time);
  }

  bool IsAsked() {
    const absl::MutexLock lock(mutex_);
    return asked_;
  }

  Activity::Snapshot LastSnapshot() {
    const absl::MutexLock lock(mutex_);
    return snapshot_;
  }

  // This rank's next pulse. Call it once in each period.
  Pulse Observe() {
    const Activity::Snapshot now = LastSnapshot();
    const bool moves = now.progress != progress_;
    progress_ = now.progress;
    still_in_step_ = moves || !now.in_step ? absl::ZeroDuration() : still_in_step_ + Period();
    stalled_ = moves || now.state == Activity::State::kElsewhere ? absl::ZeroDuration() : stalled_ + Period();
    return {.beats = ++beats_,
            .calls = calls_,
            .state = now.gpu_busy ? Activity::State::kGpuComputing : now.state,
            .in_step = now.in_step,
            .overdue = still_in_step_ > activity_->limit().time};
  }

  Pulse Beat(c10d::Store& store) {
    const Pulse own = Observe();
    store.set(Key(world_.rank), own.Print());
    return own;
  }

  Pulse PulseOf(c10d::Store& store, int rank) const {
    return store.check({Key(rank)}) ? Pulse::Parse(store.get_to_str(Key(rank))) : Pulse();
  }

  // It starts with the rank that was not overdue the last time, so waiting for a slow loader costs one read a period.
  bool AllAreOverdue(c10d::Store& store) {
    for (int i = 0; i < world_.size; ++i) {
      if (!PulseOf(store, awaited_).overdue) return false;
      awaited_ = (awaited_ + 1) % world_.size;
    }
    return true;
  }

  // The limit that this rank has passed, if any.
  std::optional<StepLimit> PassedLimit(c10d::Store& store, const Pulse& own) {
    // A rank that waits may be waiting for one that loads data or saves. If that one is stuck in a step, it says so.
    if (own.overdue && (own.state != Activity::State::kWaiting || AllAreOverdue(store))) return activity_->limit();
    if (stalled_ > timeout_.time) return timeout_;
    return std::nullopt;
  }

  // Returns no fault if the watch has been stopped.
  Blame FindFault(c10d::Store& store) {
    const int next = (world_.rank + 1) % world_.size;
    int64_t last = -1;
    absl::Duration silent;
    while (true) {
      const Pulse own = Beat(store);
      const std::optional<StepLimit> passed = PassedLimit(store, own);
      const bool failed = own.state == Activity::State::kNcclFailed || IsAsked();
      if (passed || failed || silent >= Patience() - 3 * Period()) {
        const std::optional<Survey> survey = TakeSurvey(store);
        if (!survey) return PublishedFault(store).value_or(Blame());
        // A collective that fails without having timed out has lost its connection.
        const bool crashed = failed && stalled_ < timeout_.time * 0.6;
        if (!survey->silent.empty() && crashed) return BlameSilent(hosts_, survey->silent, FaultKind::kCrash);
        if (!survey->silent.empty())
          return WithLimit(BlameSilent(hosts_, survey->silent, FaultKind::kHang), ShorterLimit());
        if (passed || failed) {
          const Blame blame = BlameAmongLiving(hosts_, survey->pulses);
          return crashed || blame.kind == FaultKind::kCrash ? blame : WithLimit(blame, passed.value_or(timeout_));
        }
        // The next rank has come back.
      }
      const absl::Duration period = Period();
      if (Sleep(period)) return {};
      if (const std::optional<Blame> published = PublishedFault(store)) return *published;
      const int64_t beats = PulseOf(store, next).beats;
      silent = beats == last ? silent + period : absl::ZeroDuration();
      last = beats;
    }
  }

  std::optional<Blame> PublishedFault(c10d::Store& store) const {
    if (!store.check({Key("fault")})) return std::nullopt;
    return Blame::Parse(store.get_to_str(Key("fault")));
  }

  struct Survey {
    std::vector<Pulse> pulses;
    std::vector<int> silent;
  };

  // Returns nothing if the watch is stopped meanwhile, or another rank finds the fault.
  std::optional<Survey> TakeSurvey(c10d::Store& store) {
    std::vector<Pulse> before(world_.size);
    for (int rank = 0; rank < world_.size; ++rank) before[rank] = PulseOf(store, rank);
    for (int i = 0; i < 3; ++i) {
      Beat(store);
      if (Sleep(Period()) || store.check({Key("fault")})) return std::nullopt;
    }
    Survey survey;
    for (int rank = 0; rank < world_.size; ++rank) {
      survey.pulses.push_back(PulseOf(store, rank));
      if (survey.pulses[rank].beats == before[rank].beats) survey.silent.push_back(rank);
    }
    return survey;
  }

  const World world_;
  const std::vector<std::string> hosts_;
  const std::shared_ptr<Activity> activity_;
  const StepLimit timeout_;
  std::atomic<int64_t> calls_ = 0;
  std::atomic<int64_t> beats_ = 0;
  std::once_flag recorded_;

  // Only the thread that gives the pulse uses these.
  int64_t progress_ = -1;
  absl::Duration still_in_step_;
  absl::Duration stalled_;  // In communication, or on the GPU ahead of it.
  int awaited_ = 0;

  absl::Mutex mutex_;
  bool stopped_ ABSL_GUARDED_BY(mutex_) = false;
  bool asked_ ABSL_GUARDED_BY(mutex_) = false;
  Blame blame_ ABSL_GUARDED_BY(mutex_);
  Activity::Snapshot snapshot_ ABSL_GUARDED_BY(mutex_);
};

Watchdog::Watchdog(const World& world, std::vector<std::string> hosts, std::chrono::seconds timeout,
                   std::shared_ptr<Activity> activity)
    : state_(std::make_shared<State>(world, std::move(hosts), timeout, std::move(activity))) {
  std::thread([state = state_] { state->WatchActivity(); }).detach();
  if (world.size == 1) {
    std::thread([state = state_] { state->WatchAlone(); }).detach();
    return;
  }
  std::thread([state = state_] { state->Watch(); }).detach();
  std::thread([state = state_] { state->WatchStore(); }).detach();
}

Watchdog::~Watchdog() { state_->Stop(); }

void Watchdog::CountCall() { state_->CountCall(); }

std::string Watchdog::Explain() { return state_->Explain(); }

}  // namespace dalle2
