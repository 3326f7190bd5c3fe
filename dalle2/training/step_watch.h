// Times each rank's steps. Every few seconds the ranks exchange their times on the host, which ends a round. They then
// agree on the watchdog's limit, and rank 0 names any rank that is slow. Nothing here waits for the device.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "dalle2/distributed/comm/watchdog.h"
#include "dalle2/distributed/job.h"
#include "dalle2/distributed/parallel/batch_split.h"
#include "dalle2/io/file.h"
#include "dalle2/tracking/progress.h"
#include "dalle2/training/slow_ranks.h"
#include "dalle2/training/step_limit.h"

namespace dalle2 {

// All ranks make one, and call Step together. When it ends, the limit is parallel.timeout_s again.
class StepWatch {
 public:
  // Each pipeline stage is a run of `ranks_in_stage` ranks.
  StepWatch(const Config& config, const Job& job, Path run_folder, int ranks_in_stage, const BatchShare& share);
  StepWatch(const StepWatch&) = delete;
  StepWatch& operator=(const StepWatch&) = delete;
  ~StepWatch();

  // For this rank's own loader.
  void AddDataWait(double seconds) { data_s_ += seconds; }
  // A save or an evaluation.
  void AddPause(double seconds) { pause_s_ += seconds; }

  // Runs `take_step` under the step's limit, which holds for nothing else that the trainer does.
  void Step(int64_t step, const std::function<void()>& take_step);

  // Records what the ranks that are still slow have cost. It needs no other rank.
  void RecordCosts();

 private:
  struct Report;

  Report OwnReport();
  void EndRound();
  void NameSlowRanks(TimedRound round);
  void Record(const SlowRank& slow, const std::string& text, bool recovered);

  const Job& job_;
  const Path folder_;
  const int ranks_in_stage_;
  int64_t samples_ = 0;                 // That this rank computes in a step, with any fillers.
  std::shared_ptr<Activity> activity_;  // It is null if there is nothing to watch.
  std::optional<Watchdog> lone_watchdog_;
  std::vector<std::string> hosts_;
  bool shares_cores_ = false;
  StepLimiter limiter_;
  SlowRanks slow_ranks_;
  std::map<std::pair<int, SlowRank::Cause>, double> named_at_;  // In seconds since 1970.
  Stopwatch since_costs_;

  int64_t step_ = 0;  // The last that was taken.
  bool has_timed_first_step_ = false;
  int64_t rounds_ = 0;
  int64_t round_steps_ = 3;  // All ranks agree on it.
  int64_t steps_in_round_ = 0;
  Stopwatch round_time_;
  double data_s_ = 0;
  double pause_s_ = 0;
};

}  // namespace dalle2
