// How long a run is, and at which steps it does what. It is the same on all ranks.
#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "dalle2/config/config.pb.h"

namespace dalle2 {

// The rules of the trainer's sections that the schema cannot state.
absl::Status CheckTrainConfig(const Config& config);

// Warns of a learning rate that is 0 for all of a run of this length, or from some step on.
void WarnIfItCannotLearn(const Config& config, int64_t last_step);

// Whether the run's length depends on the size of the training split.
bool NeedsSampleCount(const TrainConfig& train);

class Plan {
 public:
  // `train_samples` matters only if NeedsSampleCount. `sample_offset` is as in Phase.
  Plan(const Config& config, int64_t train_samples, int64_t sample_offset = 0);

  int64_t last_step() const { return last_step_; }
  // Of the steps up to this one.
  int64_t Samples(int64_t step) const { return sample_offset_ + step * config_.train().global_batch_size(); }

  bool Logs(int64_t step) const { return step % config_.log().every_steps() == 0 || Digests(step); }
  // Whether the step's line has a digest, even if it is neither saved nor evaluated.
  bool Digests(int64_t step) const;
  bool Saves(int64_t step) const;
  bool Validates(int64_t step) const;
  bool SamplesGrid(int64_t step) const;
  bool Scores(int64_t step) const;

 private:
  // Whether a multiple of `samples` is reached in this step.
  bool Passes(int64_t step, int64_t samples) const;
  bool Evaluates(int64_t step, bool has_cadence, int64_t every_steps) const;

  Config config_;
  int64_t sample_offset_;
  int64_t epoch_samples_;  // 0 if the run is counted in steps.
  int64_t last_step_;
};

}  // namespace dalle2
