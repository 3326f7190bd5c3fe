#include "dalle2/training/step_watch.h"

#include <sched.h>

#include <cmath>
#include <cstring>

#include "absl/strings/str_format.h"
#include "dalle2/distributed/comm/pulse.h"
#include "dalle2/distributed/comm/sockets.h"
#include "dalle2/faults/fault_record.h"
#include "dalle2/tracking/run_events.h"

namespace dalle2 {
namespace {

constexpr int64_t kFewestStepsInRound = 5;
constexpr double kSecondsBetweenCosts = 600;

// The ranks run one build, so a struct can travel as its bytes.
template <typename Value>
std::vector<Value> AllGatherValues(Communicator& group, const Value& own) {
  static_assert(std::is_trivially_copyable_v<Value>);
  std::vector<Value> values;
  for (const std::string& bytes : group.AllGather(std::string(reinterpret_cast<const char*>(&own), sizeof own))) {
    CHECK_EQ(bytes.size(), sizeof own);
    std::memcpy(&values.emplace_back(), bytes.data(), sizeof own);
  }
  return values;
}

// Whether another rank may run on one of this rank's cores. The kernel then favours some ranks for seconds at a time.
bool SharesCores(Communicator& group, const std::vector<std::string>& hosts) {
  cpu_set_t own;
  CPU_ZERO(&own);
  sched_getaffinity(0, sizeof own, &own);
  std::vector<cpu_set_t> all = AllGatherValues(group, own);
  for (int rank = 0; rank < group.size(); ++rank) {
    CPU_AND(&all[rank], &all[rank], &own);
    if (rank != group.rank() && hosts[rank] == hosts[group.rank()] && CPU_COUNT(&all[rank]) > 0) return true;
  }
  return false;
}

// An exchange takes time in proportion to the ranks, so a larger job has longer rounds.
int64_t StepsOfNextRound(int64_t steps, double step_s, int ranks) {
  const double wanted = std::ceil(std::max(2.0, ranks / 10.0) / std::max(step_s, 1e-3));
  return std::clamp(static_cast<int64_t>(wanted), kFewestStepsInRound, 10 * steps);
}

std::string Describe(const SlowRank& slow, const std::string& name, const Job& job) {
  const std::string cost =
      absl::StrFormat("That costs the job %.0f%% of its time, or %.3g %s-hours a day.", 100 * slow.share,
                      24 * slow.share * job.group->size(), job.device.is_cpu() ? "rank" : "GPU");
  if (slow.cause == SlowRank::Cause::kData) {
    return absl::StrFormat(
        "%s is slow to get its data: it waits %.3g s in each step, and the other ranks %.3g s. %s Check that node's "
        "disks, network and free cores.",
        name, slow.own_s, slow.others_s, cost);
  }
  return absl::StrFormat("%s is slow: it computes a step in %.3g s, and the other ranks in %.3g s. %s", name,
                         slow.own_s, slow.others_s, cost);
}

}  // namespace

struct StepWatch::Report {
  int64_t timed_steps = 0;  // A GPU may not have finished the round's last steps. They count in the next round.
  double compute_s = 0;     // The means of a step.
  double data_s = 0;
  double step_s = 0;
  double limit_s = 0;
  bool limit_is_by_steps = false;
  int64_t samples = 0;
};

StepWatch::StepWatch(const Config& config, const Job& job, Path run_folder, int ranks_in_stage, const BatchShare& share)
    : job_(job),
      folder_(std::move(run_folder)),
      ranks_in_stage_(ranks_in_stage),
      activity_(job.group->activity()),
      limiter_(config),
      slow_ranks_(config.watchdog().slow_ratio()) {
  for (const SampleRange& range : share.micro_batches) samples_ += range.samples;
  if (job.group->size() == 1 && TimeoutFollowsStep(config)) {
    activity_ = std::make_shared<Activity>();
    lone_watchdog_.emplace(World(), std::vector{HostName()}, std::chrono::seconds(config.parallel().timeout_s()),
                           activity_);
  }
  if (activity_ == nullptr) return;
  hosts_ = job.group->AllGather(HostName());
  shares_cores_ = SharesCores(*job.group, hosts_);
}

StepWatch::~StepWatch() {
  if (activity_ != nullptr) activity_->set_limit({});
}

void StepWatch::Step(int64_t step, const std::function<void()>& take_step) {
  if (activity_ == nullptr) {
    take_step();
  } else {
    // The ranks have just voted, so none waits long for another here.
    if (steps_in_round_ == round_steps_) EndRound();
    activity_->Step(job_.device, shares_cores_, take_step);
    ++steps_in_round_;
  }
  step_ = step;
  SetFaultStep(step);
}

StepWatch::Report StepWatch::OwnReport() {
  std::vector<Activity::StepTime> times = activity_->TakeStepTimes();
  if (!has_timed_first_step_ && !times.empty()) {
    limiter_.AddFirstStep(times.front().seconds);
    times.erase(times.begin());
    has_timed_first_step_ = true;
  }
  if (!times.empty()) limiter_.AddRound(std::ranges::max(times, {}, &Activity::StepTime::seconds).seconds);
  const StepLimit limit = limiter_.limit();
  const auto steps = static_cast<double>(steps_in_round_);
  Report report = {.timed_steps = std::ssize(times),
                   .data_s = data_s_ / steps,
                   .step_s = (round_time_.Seconds() - pause_s_) / steps,
                   .limit_s = absl::ToDoubleSeconds(limit.time),
                   .limit_is_by_steps = limit.key == kTimeoutStepsKey,
                   .samples = samples_};
  for (const Activity::StepTime& time : times) report.compute_s += time.compute_s / static_cast<double>(times.size());
  round_time_ = Stopwatch();
  steps_in_round_ = 0;
  data_s_ = pause_s_ = 0;
  return report;
}

void StepWatch::EndRound() {
  const std::vector<Report> reports = AllGatherValues(*job_.group, OwnReport());
  const Report patient = std::ranges::max(reports, {}, &Report::limit_s);
  activity_->set_limit({absl::Seconds(patient.limit_s), patient.limit_is_by_steps ? kTimeoutStepsKey : kMinTimeoutKey});

  TimedRound round = {.steps = round_steps_, .step_s = reports[0].step_s};
  round_steps_ = StepsOfNextRound(round.steps, round.step_s, job_.group->size());
  // The first round holds the warm-up. The null GPU's events have no real times.
  const bool is_measured = ++rounds_ > 1 && !job_.on_null_gpu && std::ranges::all_of(reports, &Report::timed_steps);
  if (!is_measured || job_.group->rank() != 0) return;
  for (int rank = 0; rank < std::ssize(reports); ++rank)
    round.ranks.push_back(
        {reports[rank].compute_s, reports[rank].data_s, rank / ranks_in_stage_, reports[rank].samples});
  NameSlowRanks(std::move(round));
}

void StepWatch::NameSlowRanks(TimedRound round) {
  const SlowRanks::Changes changes = slow_ranks_.Add(std::move(round));
  const auto name = [&](int rank) {
    const RankPlace place = PlaceOfRank(rank);
    return place.node.empty() ? NameRank(hosts_, rank) : place.Describe();
  };
  for (const SlowRank& slow : changes.named) {
    const std::string text = Describe(slow, name(slow.rank), job_);
    LOG(WARNING) << text;
    named_at_[{slow.rank, slow.cause}] = SecondsSince1970();
    Record(slow, text, /*recovered=*/false);
  }
  for (const SlowRank& slow : changes.recovered) {
    const std::string text = name(slow.rank) + " keeps up with the other ranks again.";
    LOG(INFO) << text;
    Record(slow, text, /*recovered=*/true);
  }
  // The job may be killed before its end.
  if (since_costs_.Seconds() >= kSecondsBetweenCosts) RecordCosts();
}

void StepWatch::RecordCosts() {
  for (const SlowRank& slow : slow_ranks_.slow()) Record(slow, "", /*recovered=*/false);
  since_costs_ = Stopwatch();
}

void StepWatch::Record(const SlowRank& slow, const std::string& text, bool recovered) {
  const RankPlace place = PlaceOfRank(slow.rank);
  AddEvent(folder_, "slow", step_,
           {{"rank", slow.rank},
            {"host", place.node.empty() ? hosts_[slow.rank] : place.node},
            {"gpu", place.gpu},
            {"cause", slow.cause == SlowRank::Cause::kData ? "data" : "compute"},
            {"named_at", named_at_.at({slow.rank, slow.cause})},
            {"own_s", slow.own_s},
            {"others_s", slow.others_s},
            {"share", slow.share},
            {"lost_rank_s", slow.lost_s * job_.group->size()},
            {"recovered", recovered},
            {"text", text}});
}

}  // namespace dalle2
