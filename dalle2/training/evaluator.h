// Held-out losses, scores and sample grids, as things that all ranks do together. They use the same samples and the
// same noise every time, and leave no trace in training.
#pragma once

#include <functional>
#include <map>
#include <optional>

#include "absl/status/statusor.h"
#include "dalle2/tracking/metrics_log.h"
#include "dalle2/training/score_sheet.h"
#include "dalle2/training/stepper.h"
#include "dalle2/training/task.h"

namespace dalle2 {

// On all ranks, from rank 0.
absl::StatusOr<Dataset::Count> CountTogether(Communicator& group, const Dataset& data, Split split, int64_t limit);

class Evaluator {
 public:
  // `should_stop` is asked between passes of the network. If it says so on any rank, the method that is running returns
  // absl::CancelledError on all.
  Evaluator(const Task& task, const Job& job, const TrainingData& training_data, Stepper& stepper,
            std::function<bool()> should_stop)
      : task_(task),
        job_(job),
        training_data_(training_data),
        data_(*training_data.data),
        stepper_(stepper),
        should_stop_(std::move(should_stop)) {}

  // Adds val_loss, val_loss_ema, both by noise level and the task's scores, or the same as test_. It adds nothing for
  // an empty split.
  absl::Status AddLosses(Split split, Metrics& metrics);

  // Adds those of the evaluate section, of images that the averaged weights draw.
  absl::Status AddScores(Metrics& metrics);

  absl::Status WriteGrid(const Path& path);
  // Of its images, once one has been written. None if the model reads no captions.
  std::vector<std::string> grid_captions() const;

 private:
  // It lowers `samples` to what the split has.
  absl::StatusOr<Reading> PlanReading(Split split, int64_t& samples);
  // On the host, for this rank's share of a batch.
  absl::StatusOr<at::Tensor> Generate(const TensorMap& batch, std::string_view purpose, int64_t first);
  absl::Status Run(bool averaged, const std::function<void(const InferFn&)>& work);
  // A value for each sample of this rank's share. It may add the whole batch's predictions to a list.
  absl::StatusOr<TensorMap> Measure(const std::vector<Stepper::EncodedBatch>& parts, int64_t number,
                                    std::vector<TensorMap>* predictions);
  absl::StatusOr<TensorMap> GridSamples();

  const Task& task_;
  const Job& job_;
  const TrainingData& training_data_;
  const Dataset& data_;
  Stepper& stepper_;
  std::function<bool()> should_stop_;
  std::map<std::pair<Split, int64_t>, Dataset::Count> counts_;  // Up to a limit.
  std::optional<ScoreSheet> sheet_;
  std::optional<TensorMap> grid_samples_;
};

}  // namespace dalle2
