// Where a run's allocation went, from the run's events, metrics and faults. Each start event begins a job:
//
//   began      started                  kept_until          last_step_at      ended
//     | starting | steps that were kept   | steps done again  | detection       |
//
// Only the logged steps have a time. That of any other step is estimated from the job's speed.
#pragma once

#include <map>
#include <optional>
#include <vector>

#include "dalle2/faults/fault_record.h"
#include "dalle2/tracking/metrics_reader.h"
#include "dalle2/tracking/run_events.h"

namespace dalle2 {

struct StepAt {
  // With its evaluation. It is nothing if the line has no time.
  static std::optional<StepAt> Of(const LoggedStep& logged);

  double step = 0;
  double time = 0;  // In seconds since 1970, as are all times here.
};

// Keeps the few lines of the metrics that the account needs: the last, and the last before each start.
class StepTimes {
 public:
  explicit StepTimes(const RunEvents& events);

  void Add(const LoggedStep& logged);
  std::optional<StepAt> LastUpTo(double step) const;

 private:
  std::map<double, std::optional<StepAt>> last_by_bound_;
};

// A fault, or a job that was killed and left no record.
struct Interruption {
  std::optional<Fault> fault;
  double time = 0;
  double step = 0;
  bool ended_a_job = true;  // If not, it came while the run was starting, and its time is in that of the start.
  double steps_again = 0;
  double again_s = 0;
  double detection_s = 0;
  std::optional<double> restart_s;  // If the run has started again.
};

struct TimeAccount {
  double total() const { return useful + again + detection + starting + unused; }

  // In rank-seconds.
  double useful = 0;  // The steps that were kept, with their saves and evaluations.
  double again = 0;
  double detection = 0;
  double starting = 0;  // With any idle time between two jobs of one allocation.
  double unused = 0;    // Spares, and what was left out.

  std::vector<Interruption> interruptions;  // Oldest first.
};

// `saved_step` is that of the run's newest checkpoint. A branch's account leaves out the jobs of its parent.
TimeAccount AccountForTime(const RunEvents& events, const StepTimes& times, const std::vector<Fault>& faults,
                           int64_t saved_step);

}  // namespace dalle2
