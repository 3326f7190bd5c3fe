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

  // Works out what the model reads for grid.prompts, once. WriteGrid would do it too, but a mistake should show sooner.
  absl::Status PreparePrompts();
  // Whether a grid would have any image.
  bool has_grid() const;
  absl::Status WriteGrid(const Path& path);
  // Of its held-out images and then of its prompts, once one has been written.
  std::vector<std::string> grid_captions() const;

 private:
  // It lowers `samples` to what the split has.
  absl::StatusOr<Reading> PlanReading(Split split, int64_t& samples);
  // On the host, for this rank's share of a batch. `first` samples came before that batch.
  absl::StatusOr<at::Tensor> Generate(const TensorMap& batch, const BatchShare& share, std::string_view purpose,
                                      int64_t first);
  absl::Status Run(bool averaged, const std::function<void(const InferFn&)>& work);
  // A value for each sample of the whole batch, on the host. It may add the batch's predictions to a list.
  absl::StatusOr<TensorMap> Measure(const std::vector<Stepper::EncodedBatch>& parts, int64_t number,
                                    std::vector<TensorMap>* predictions);
  // The rows of all ranks, on the host.
  TensorMap Gather(const TensorMap& own) const;
  absl::Status ReadGridSamples();
  // An image for each row of a batch that all ranks have whole. All get them, on the host.
  absl::StatusOr<at::Tensor> GenerateTogether(const TensorMap& batch, std::string_view purpose);

  const Task& task_;
  const Job& job_;
  const TrainingData& training_data_;
  const Dataset& data_;
  Stepper& stepper_;
  std::function<bool()> should_stop_;
  std::map<std::pair<Split, int64_t>, Dataset::Count> counts_;  // Up to a limit.
  std::optional<ScoreSheet> sheet_;
  TensorMap grid_samples_;
  std::vector<std::string> sample_captions_;  // Of those, on rank 0.
  std::optional<TensorMap> prompt_inputs_;
};

}  // namespace dalle2
