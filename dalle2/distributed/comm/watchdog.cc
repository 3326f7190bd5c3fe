#include "dalle2/distributed/comm/watchdog.h"

#include <unistd.h>

#include <atomic>
#include <thread>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/synchronization/mutex.h"
#include "dalle2/base/exit_status.h"
#include "dalle2/base/torch.h"
#include "torch/csrc/distributed/c10d/TCPStore.hpp"

namespace dalle2 {

class Watchdog::State {
 public:
  State(World world, std::vector<std::string> hosts, std::chrono::seconds timeout, std::shared_ptr<Activity> activity)
      : world_(std::move(world)),
        hosts_(std::move(hosts)),
        activity_(std::move(activity)),
        timeout_(absl::FromChrono(timeout)),
        patience_(timeout_ * 0.6),
        period_(std::min(patience_ / 10, absl::Seconds(0.5))) {}

  void Watch() {
    std::string fault;
    try {
      c10d::TCPStore connection(world_.master_host, {.port = static_cast<uint16_t>(world_.master_port),
                                                     .waitWorkers = false,
                                                     .timeout = absl::ToChronoMilliseconds(patience_ - 3 * period_)});
      c10d::Store& store = connection;
      fault = FindFault(store);
      if (!fault.empty() && !store.check({Key("fault")})) store.set(Key("fault"), fault);
    } catch (const std::exception&) {
      if (fault.empty()) fault = NoStore();
    }
    // The store stays up until the others have read this. A job that is ending anyway says more in its own words.
    if (!fault.empty() && !Sleep(3 * period_)) End(fault);
  }

  // A call to a store that is frozen or cut off never returns, so another thread watches our own pulse.
  void WatchStore() {
    int64_t last = -1;
    for (int silent = 0; silent * period_ < patience_; ++silent) {
      if (Sleep(period_)) return;
      if (const int64_t beats = beats_; std::exchange(last, beats) != beats) silent = 0;
    }
    End(NoStore());
  }

  // A query of a CUDA event can block behind a stuck collective, and that must not stop the pulse.
  void WatchActivity() {
    do {
      const Activity::Snapshot now = activity_->Poll();
      const absl::MutexLock lock(mutex_);
      snapshot_ = now;
    } while (!Sleep(period_ / 2));
  }

  std::string Explain() {
    const absl::MutexLock lock(mutex_);
    asked_ = true;
    const auto known = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return !fault_.empty(); };
    mutex_.AwaitWithTimeout(absl::Condition(&known), 20 * period_);
    return absl::StrCat(fault_.empty() ? NoStore() : fault_, kCure);
  }

  void Stop() {
    const absl::MutexLock lock(mutex_);
    stopped_ = true;
  }

  void CountCall() { ++calls_; }

 private:
  static constexpr std::string_view kCure = " The same command resumes from the last checkpoint.";

  struct Pulse {
    int64_t beats;
    int64_t calls;
    Activity::State state;
  };

  std::string Name(int rank) const { return absl::StrCat("rank ", rank, " on ", hosts_[rank]); }
  std::string Key(const absl::AlphaNum& name) const { return absl::StrCat("dalle2/", world_.attempt, "/pulse/", name); }

  std::string NoStore() const { return Name(0) + " has ended, frozen or been cut off."; }

  void End(const std::string& fault) {
    const absl::MutexLock lock(mutex_);
    if (fault_.empty()) fault_ = fault;
    if (asked_ || stopped_) return;
    LOG(ERROR) << fault_ << kCure;
    _exit(kExitFailure);
  }

  // Returns whether the watch has been stopped.
  bool Sleep(absl::Duration time) {
    const absl::MutexLock lock(mutex_);
    return mutex_.AwaitWithTimeout(absl::Condition(&stopped_), time);
  }

  Activity::Snapshot LastSnapshot() {
    const absl::MutexLock lock(mutex_);
    return snapshot_;
  }

  Activity::Snapshot Beat(c10d::Store& store) {
    const Activity::Snapshot now = LastSnapshot();
    store.set(Key(world_.rank), absl::StrCat(++beats_, " ", calls_.load(), " ", static_cast<int>(now.state)));
    return now;
  }

  Pulse PulseOf(c10d::Store& store, int rank) const {
    const std::vector<std::string> words =
        absl::StrSplit(store.check({Key(rank)}) ? store.get_to_str(Key(rank)) : "0 0 0", ' ');
    return {std::stoll(words[0]), std::stoll(words[1]), static_cast<Activity::State>(std::stoi(words[2]))};
  }

  // Time is counted in periods of this thread, so a job that is suspended as a whole blames nobody.
  std::string FindFault(c10d::Store& store) {
    const int next = (world_.rank + 1) % world_.size;
    int64_t last = -1;
    int64_t waits_finished = -1;
    int64_t stalled = 0;  // Periods.
    for (int silent = 0; silent * period_ < patience_ - 3 * period_; ++silent) {
      const Activity::Snapshot now = Beat(store);
      const bool moves = now.state == Activity::State::kElsewhere || now.waits_finished != waits_finished;
      waits_finished = now.waits_finished;
      stalled = moves ? 0 : stalled + 1;
      if (now.state == Activity::State::kNcclFailed || stalled * period_ > timeout_) break;
      if (Sleep(period_)) return "";
      if (store.check({Key("fault")})) return store.get_to_str(Key("fault"));
      if (const absl::MutexLock lock(mutex_); asked_) break;
      if (const int64_t beats = PulseOf(store, next).beats; std::exchange(last, beats) != beats) silent = -1;
    }
    return Survey(store);
  }

  std::string Survey(c10d::Store& store) {
    std::vector<Pulse> before(world_.size);
    for (int rank = 0; rank < world_.size; ++rank) before[rank] = PulseOf(store, rank);
    for (int i = 0; i < 3; ++i) {
      Beat(store);
      if (Sleep(period_)) return "";
      if (store.check({Key("fault")})) return store.get_to_str(Key("fault"));
    }
    std::vector<std::string> silent;
    std::vector<Pulse> pulses(world_.size);
    for (int rank = 0; rank < world_.size; ++rank) {
      pulses[rank] = PulseOf(store, rank);
      if (pulses[rank].beats == before[rank].beats && silent.size() < 8) silent.push_back(Name(rank));
    }
    if (silent.empty()) return BlameAmongLiving(pulses);
    return absl::StrCat(absl::StrJoin(silent, ", "), silent.size() == 1 ? " has" : " have",
                        " ended, frozen or been cut off.");
  }

  std::string BlameAmongLiving(const std::vector<Pulse>& pulses) const {
    constexpr std::string_view kIfSlow = " If it is only slow, raise parallel.timeout_s.";
    // Of the ranks in that state, the one that is furthest behind.
    const auto rank_in = [&](Activity::State state) {
      std::optional<int> found;
      for (int rank = 0; rank < world_.size; ++rank) {
        if (pulses[rank].state == state && (!found || pulses[rank].calls < pulses[*found].calls)) found = rank;
      }
      return found;
    };
    if (const std::optional<int> rank = rank_in(Activity::State::kNcclFailed))
      return absl::StrCat("NCCL has failed for ", Name(*rank), ". NCCL_DEBUG=WARN makes it say why.");
    if (const std::optional<int> rank = rank_in(Activity::State::kGpuComputing))
      return absl::StrCat(Name(*rank), " is alive, but its GPU is stuck.", kIfSlow);
    const auto [fewest, most] = std::ranges::minmax_element(pulses, {}, &Pulse::calls);
    const std::optional<int> elsewhere = rank_in(Activity::State::kElsewhere);
    if (!elsewhere && fewest->calls == most->calls)
      return "all ranks are alive and in step, so the network between them is at fault.";
    const int rank = elsewhere.value_or(static_cast<int>(fewest - pulses.begin()));
    return absl::StrCat(Name(rank), " is alive, but stuck or out of step.", kIfSlow);
  }

  const World world_;
  const std::vector<std::string> hosts_;
  const std::shared_ptr<Activity> activity_;
  const absl::Duration timeout_;
  const absl::Duration patience_;
  const absl::Duration period_;
  std::atomic<int64_t> calls_ = 0;
  std::atomic<int64_t> beats_ = 0;

  absl::Mutex mutex_;
  bool stopped_ ABSL_GUARDED_BY(mutex_) = false;
  bool asked_ ABSL_GUARDED_BY(mutex_) = false;
  std::string fault_ ABSL_GUARDED_BY(mutex_);
  Activity::Snapshot snapshot_ ABSL_GUARDED_BY(mutex_) = {Activity::State::kElsewhere, 0};
};

Watchdog::Watchdog(const World& world, std::vector<std::string> hosts, std::chrono::seconds timeout,
                   std::shared_ptr<Activity> activity)
    : state_(std::make_shared<State>(world, std::move(hosts), timeout, std::move(activity))) {
  std::thread([state = state_] { state->Watch(); }).detach();
  std::thread([state = state_] { state->WatchStore(); }).detach();
  std::thread([state = state_] { state->WatchActivity(); }).detach();
}

Watchdog::~Watchdog() { state_->Stop(); }

void Watchdog::CountCall() { state_->CountCall(); }

std::string Watchdog::Explain() { return state_->Explain(); }

}  // namespace dalle2
