// All that the trainer knows of a model family. families/make_task.h makes one from a config.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/base/rng.h"
#include "dalle2/config/checkpoint.pb.h"
#include "dalle2/config/config.pb.h"
#include "dalle2/data/source.h"
#include "dalle2/distributed/job.h"
#include "dalle2/distributed/parallel/executor.h"
#include "dalle2/io/file.h"
#include "dalle2/metrics/feature_extractor.h"
#include "dalle2/nn/network.h"

namespace dalle2 {

// Adds what frozen models make of a batch. It must be pure.
using Encoder = std::function<TensorMap(TensorMap batch, const Executor::Options& options)>;

// What a model is trained on.
struct TrainingData {
  std::unique_ptr<Dataset> data;
  Encoder encode = [](TensorMap batch, const Executor::Options&) { return batch; };
  // From what a task draws to images in [0, 1].
  std::function<at::Tensor(const at::Tensor&)> decode = std::identity();
  FeatureExtractor extractor;
  // The same samples with their captions, if the extractor needs those and `data` lacks them.
  std::unique_ptr<Dataset> captioned;
  // Opens the same for a grid. It is not set if `data` has captions.
  std::function<absl::StatusOr<std::unique_ptr<Dataset>>()> open_captioned;
  // What the model reads for each of grid.prompts, on the host. Empty if it cannot be prompted. One rank calls it.
  std::function<absl::StatusOr<TensorMap>(const Job& job)> prompt_inputs;
  std::vector<FrozenModel> frozen;  // That `encode` runs, or that made the stored embeddings.
};

struct Task {
  Config config;  // With the model's defaults written out.
  Config given;   // Without them, as the user wrote it.
  Network network;
  std::shared_ptr<const Objective> objective;

  // Rank 0 calls the first, which may write into the run's folder. Then all ranks call the second, with the
  // data section as the run has resolved it.
  std::function<absl::Status(const DataConfig& data, const Path& run_folder)> prepare_data;
  std::function<absl::StatusOr<TrainingData>(const DataConfig& data, const Path& run_folder, Communicator& group)>
      open_data;

  // The same task, made anew for another device. Its parameters are its own.
  std::function<Task(at::Device)> remake;
  // A batch of zeros, with the shapes that an encoded one has.
  std::function<TensorMap(int64_t samples)> blank_batch;

  // The rest is optional.

  // Logs what the user should know about data like this batch, which is on the host.
  std::function<void(const TensorMap& batch)> warn_about_first_batch;
  // What it logs of a step, beside what all do.
  std::function<std::map<std::string, double>(int64_t step)> describe_step;
  // An image for each sample of the batch, or what TrainingData::decode turns into one.
  std::function<at::Tensor(const TensorMap& batch, const Rng& rng, const InferFn& infer)> generate;
  // Validation calls the first on held-out samples, and gives all its results, on the host, to the second. That
  // returns named scores, whose means are logged.
  std::function<TensorMap(const TensorMap& batch, const Rng& rng, const InferFn& infer)> predict;
  std::function<TensorMap(const TensorMap& predictions)> score;
  // Those that a run can be steered by, each with whether higher is better.
  std::map<std::string, bool> score_names;
};

}  // namespace dalle2
