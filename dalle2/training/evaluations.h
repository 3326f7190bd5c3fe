// The evaluations of a run: which are due after a step, and what their results mean for its learning rate, its end and
// its saves. The Evaluator does the measuring.
#pragma once

#include <optional>

#include "absl/status/status.h"
#include "dalle2/tracking/progress.h"
#include "dalle2/training/checkpointer.h"
#include "dalle2/training/evaluator.h"
#include "dalle2/training/monitor.h"
#include "dalle2/training/plan.h"
#include "dalle2/training/run_record.h"

namespace dalle2 {

class Evaluations {
 public:
  // Of one step.
  struct Result {
    void AddTo(Manifest& manifest) const;

    absl::Status status;                  // Cancelled if a signal cut the evaluation short.
    bool wants_save = false;              // The model is the best so far, or the run ends early.
    std::optional<double> val_loss;       // The EMA's, if the run keeps one.
    std::optional<double> live_val_loss;  // Only if the run keeps an EMA.
  };

  // All references must outlive it.
  Evaluations(const Config& config, Communicator& group, Path run_folder, const Plan& plan, Evaluator& evaluator,
              PlateauMonitor& monitor, RunRecord& record, Checkpointer& checkpoints)
      : config_(config),
        group_(group),
        folder_(std::move(run_folder)),
        plan_(plan),
        evaluator_(evaluator),
        monitor_(monitor),
        record_(record),
        checkpoints_(checkpoints) {}

  // Scores are the metrics of generated images, such as FID.
  bool has_scores() const;
  const Stopwatch& since_validation() const { return since_validation_; }

  // Runs, logs and records what is due after `step`. All ranks call it. `is_saved` says that the step has a checkpoint.
  Result RunIfDue(int64_t step, bool validates, bool is_saved);

 private:
  bool GridIsDue(int64_t step) const { return evaluator_.has_grid() && plan_.SamplesGrid(step); }
  bool ScoresAreDue(int64_t step) const { return has_scores() && plan_.Scores(step); }
  absl::Status Run(int64_t step, bool validates, bool is_saved, Metrics& metrics, Result& result);
  absl::StatusOr<bool> WatchForPlateau(int64_t step, bool is_saved, const Metrics& metrics);

  const Config& config_;
  Communicator& group_;
  const Path folder_;
  const Plan& plan_;
  Evaluator& evaluator_;
  PlateauMonitor& monitor_;
  RunRecord& record_;
  Checkpointer& checkpoints_;
  Stopwatch since_validation_;
};

}  // namespace dalle2
