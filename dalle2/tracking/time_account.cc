#include "dalle2/tracking/time_account.h"

#include <algorithm>
#include <cmath>

#include "dalle2/tracking/run_changes.h"

namespace dalle2 {
namespace {

using Json = nlohmann::json;

// A fault that comes later than this after a job's last step is not that job's. A later start failed before it trained.
constexpr double kLongestDetection = 6 * 3600;

struct JobTimes {
  Json start;
  Json allocation;
  StepAt started;
  std::optional<StepAt> end;
  bool failed = false;  // It ended with an error.
  const Fault* fault = nullptr;

  double began = 0;
  bool shares_allocation = false;  // With the job before.
  StepAt kept;
  StepAt last;
  double ended = 0;
};

Json ObjectOf(const Json& event, const char* key) {
  return event.contains(key) && event[key].is_object() ? event[key] : Json::object();
}

StepAt StepOf(const Json& event) { return {NumberOf(event, "step"), NumberOf(event, "time")}; }

double TimeOf(const Fault& fault) { return absl::ToDoubleSeconds(fault.time - absl::UnixEpoch()); }

std::vector<JobTimes> JobsOf(const RunEvents& events) {
  std::vector<JobTimes> jobs;
  for (const Json& event : events.all()) {
    const std::string kind = TextOf(event, "event");
    if (kind == "branch") jobs.clear();
    if (kind == "end" && !jobs.empty()) {
      jobs.back().end = StepOf(event);
      jobs.back().failed = TextOf(event, "text").starts_with("Failed");
    }
    if (kind != "start") continue;
    JobTimes job = {.start = event, .allocation = ObjectOf(event, "allocation"), .started = StepOf(event)};
    const std::string id = TextOf(job.allocation, "id");
    job.shares_allocation = !jobs.empty() && (TextOf(job.allocation, "continues") == "true" ||
                                              (!id.empty() && id == TextOf(jobs.back().allocation, "id")));
    // Older builds did not record when the process began.
    job.began = job.started.time;
    if (const double began = NumberOf(event, "began"); began > 0) job.began = std::min(job.began, began);
    if (const double began = NumberOf(job.allocation, "began"); began > 0 && !job.shares_allocation)
      job.began = std::min(job.began, began);
    jobs.push_back(std::move(job));
  }
  return jobs;
}

// On the line through the two points around `step`, or past the last point at the job's mean speed.
double TimeOfStep(const std::vector<StepAt>& points, double step) {
  const auto after = std::ranges::lower_bound(points, step, {}, &StepAt::step);
  if (after == points.begin() || points.size() == 1) return points.front().time;
  const StepAt& from = after == points.end() ? points.front() : *(after - 1);
  const StepAt& to = after == points.end() ? points.back() : *after;
  return std::lerp(from.time, to.time, (step - from.step) / (to.step - from.step));
}

// The steps of a job whose times are known, in order.
std::vector<StepAt> KnownSteps(const JobTimes& job, const JobTimes* next, const StepTimes& times, double kept_step) {
  std::vector<StepAt> points = {job.started};
  const auto add = [&](const std::optional<StepAt>& point) {
    if (!point || point->step < points.back().step || point->time < points.back().time) return;
    if (point->step > points.back().step) points.push_back(*point);
    if (points.size() > 1) points.back() = *point;
  };
  add(times.LastUpTo(kept_step));
  // A start takes the lines after its checkpoint out of the metrics, and keeps the last of them in its event.
  add(next == nullptr ? times.LastUpTo(INFINITY) : StepOf(ObjectOf(next->start, "last_logged")));
  add(job.end);
  return points;
}

// Fills in the job's fault and its times. The run kept no step of it after `kept_step`.
void Measure(JobTimes& job, const JobTimes* next, const StepTimes& times, const std::vector<Fault>& faults,
             double kept_step, double saved_step) {
  const std::vector<StepAt> points = KnownSteps(job, next, times, kept_step);
  const double latest = next == nullptr ? INFINITY : std::max(next->began, job.started.time);
  const auto fault = std::ranges::lower_bound(faults, job.started.time, {}, TimeOf);
  if (fault != faults.end() && (!job.end || job.failed) &&
      TimeOf(*fault) <= std::min(latest, points.back().time + kLongestDetection))
    job.fault = &*fault;

  job.last.step = std::max(points.back().step, next == nullptr ? 0 : kept_step);
  if (job.fault != nullptr) job.last.step = std::max(job.last.step, static_cast<double>(job.fault->step));
  job.ended = job.end ? job.end->time : std::min(TimeOfStep(points, job.last.step), latest);
  if (job.fault != nullptr) job.ended = std::max(TimeOf(*job.fault), points.back().time);
  job.ended = std::max(job.ended, job.started.time);
  job.last.time = std::min(TimeOfStep(points, job.last.step), job.ended);

  if (next == nullptr && (job.fault != nullptr || job.failed)) kept_step = saved_step;
  job.kept.step = std::clamp(kept_step, job.started.step, job.last.step);
  job.kept.time = std::min(TimeOfStep(points, job.kept.step), job.last.time);
}

}  // namespace

std::optional<StepAt> StepAt::Of(const LoggedStep& logged) {
  if (!logged.values.contains("time")) return std::nullopt;
  const double evaluation_s = logged.values.contains(kEvaluationTime) ? logged.values.at(kEvaluationTime) : 0;
  return StepAt{static_cast<double>(logged.step), std::clamp(logged.values.at("time") + evaluation_s, 0.0, 1e15)};
}

StepTimes::StepTimes(const RunEvents& events) : last_by_bound_{{INFINITY, std::nullopt}} {
  for (const Json& event : events.all()) {
    if (TextOf(event, "event") == "start") last_by_bound_[NumberOf(event, "step")];
  }
}

void StepTimes::Add(const LoggedStep& logged) {
  if (const std::optional<StepAt> point = StepAt::Of(logged)) last_by_bound_.lower_bound(point->step)->second = point;
}

std::optional<StepAt> StepTimes::LastUpTo(double step) const {
  std::optional<StepAt> last;
  for (const auto& [bound, point] : last_by_bound_) {
    if (point && point->step <= step) last = point;
  }
  return last;
}

TimeAccount AccountForTime(const RunEvents& events, const StepTimes& times, const std::vector<Fault>& faults,
                           int64_t saved_step) {
  std::vector<JobTimes> jobs = JobsOf(events);
  // A later start may go back past the checkpoint that the next one took.
  double kept_step = INFINITY;
  for (size_t i = jobs.size(); i-- > 0;) {
    const JobTimes* next = i + 1 < jobs.size() ? &jobs[i + 1] : nullptr;
    Measure(jobs[i], next, times, faults, kept_step, static_cast<double>(saved_step));
    kept_step = std::min(kept_step, jobs[i].started.step);
  }

  TimeAccount account;
  double allocated = 0;
  for (size_t i = 0; i < jobs.size(); ++i) {
    const JobTimes& job = jobs[i];
    const JobTimes* before = i > 0 ? &jobs[i - 1] : nullptr;
    double began = job.began;
    if (before != nullptr) began = job.shares_allocation ? before->ended : std::max(began, before->ended);
    const double starting_s = std::max(job.started.time - began, 0.0);
    const double ranks = NumberOf(job.start, "ranks");
    allocated = std::max({job.shares_allocation ? allocated : 0, NumberOf(job.allocation, "ranks"), ranks});
    // If a job ends by itself, this is 0 unless it took no step.
    const double after_s = job.ended - job.last.time;
    const bool interrupted = job.fault != nullptr || (!job.end && i + 1 < jobs.size());
    account.starting += ranks * starting_s;
    account.useful += ranks * (job.kept.time - job.started.time);
    account.again += ranks * (job.last.time - job.kept.time);
    (interrupted ? account.detection : account.starting) += ranks * after_s;
    account.unused += (allocated - ranks) * (starting_s + job.ended - job.started.time);

    if (before != nullptr && (before->fault != nullptr || !before->end))
      account.interruptions.back().restart_s = starting_s;
    if (!interrupted) continue;
    account.interruptions.push_back({.fault = job.fault == nullptr ? std::nullopt : std::optional(*job.fault),
                                     .time = job.ended,
                                     .step = job.last.step,
                                     .steps_again = job.last.step - job.kept.step,
                                     .again_s = job.last.time - job.kept.time,
                                     .detection_s = after_s});
  }
  for (const Fault& fault : faults) {
    if (std::ranges::count(jobs, &fault, &JobTimes::fault) > 0) continue;
    account.interruptions.push_back(
        {.fault = fault, .time = TimeOf(fault), .step = static_cast<double>(fault.step), .ended_a_job = false});
  }
  std::ranges::stable_sort(account.interruptions, {}, &Interruption::time);
  return account;
}

}  // namespace dalle2
