// Catches a device that computes or holds wrong values, and names it. See docs/faults.md.
//
// A check looks at three things, and the first that is amiss names the ranks:
//   1. Each rank's memory guard, which has compared its state between any two updates.
//   2. The state of the replicas of each shard, which must be equal.
//   3. The ranks' gradients of one fixed micro-batch, before any reduction, which must be equal too.
// Only ranks of one DeviceKind are compared. The trainer checks before each save, so every checkpoint has passed. A
// check that passes changes nothing that the run depends on.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/tracking/progress.h"
#include "dalle2/training/stepper.h"

namespace dalle2 {

// All ranks call each method, in the same order.
class HealthChecks {
 public:
  // What a check needs of the trainer's checkpoints. It calls these only when the job is certain to fail.
  struct Saves {
    // Finishes the save that is under way, which has passed an earlier check.
    std::function<void()> commit;
    // Gives the stepper the state of the newest checkpoint, or the initial one, and returns its step.
    std::function<absl::StatusOr<int64_t>()> go_back;
  };

  // The stepper must have its weights. The config must outlive this.
  HealthChecks(const Config& config, const Job& job, Stepper& stepper, Saves saves);

  // Whether health.every_steps asks for a check after `step`. It never does before the job's first check.
  bool IsDue(int64_t step) const;
  // Before the first check. Rank 0's first micro-batch of `batch` becomes the fixed one.
  void FixMicroBatch(const TensorMap& batch);
  // Checks the state after `step`, unless that has been done. It records a fault, and fails on all ranks.
  absl::Status Check(int64_t step);

  // Logs the checks' share of the job's time.
  void LogCost() const;

 private:
  struct Finding {
    std::vector<int> ranks;
    bool is_certain;       // Otherwise the wrong device is among them.
    std::string evidence;  // The end of a sentence.
  };

  void GroupRanks();
  std::vector<uint64_t> Gather(uint64_t own) const;
  std::optional<Finding> CheckMemory(int64_t step);
  std::optional<Finding> CompareReplicas() const;
  std::optional<Finding> CompareGradients(int64_t step);
  void StopComparingGradients(std::string_view reason);
  std::optional<Finding> AskEarlierAnswer(const std::vector<int>& tied);
  absl::Status Report(const Finding& finding, int64_t step) const;
  double ShareOfTime() const;

  const Config& config_;
  const Job& job_;
  Communicator& group_;
  Stepper& stepper_;
  Saves saves_;
  bool is_on_ = false;

  // By rank. Ranks with equal numbers must agree. Each is empty if nothing is compared.
  std::vector<uint64_t> state_groups_;
  std::vector<uint64_t> gradient_groups_;

  TensorMap micro_batch_;
  std::map<int64_t, uint64_t> answers_;  // This rank's checksum of the gradients, by each step at which all agreed.
  std::optional<int64_t> checked_step_;

  Stopwatch since_start_;
  double seconds_ = 0;
  double guard_estimate_s_ = 0;  // Of what the memory guards have cost the steps on a GPU.
  int64_t checks_ = 0;
  bool has_warned_of_cost_ = false;
};

}  // namespace dalle2
