// The state that training changes, and one step of it. A step only queues work: the host never waits for the device.
#pragma once

#include <optional>

#include "dalle2/distributed/executor.h"
#include "dalle2/distributed/job.h"
#include "dalle2/distributed/parameter_store.h"
#include "dalle2/optim/adamw.h"
#include "dalle2/optim/ema.h"
#include "dalle2/optim/loss_scaler.h"
#include "dalle2/training/task.h"

namespace dalle2 {

// A batch from a Source as a model takes it: on the device, with pictures as float [samples, channels, size, size].
TensorMap ToModelInput(const TensorMap& batch, at::Device device);

// The trainer/ tensors of a run's state before its first step, but for the count of updates.
TensorMap InitialTrainerState();

class Stepper {
 public:
  // The tensors are scalars on the device, and the same on all ranks.
  struct Outcome {
    double lr;
    at::Tensor loss;  // The mean over the global batch.
    at::Tensor grad_norm;
    at::Tensor skipped_in_a_row;
  };

  // The task's config must have its global batch size. Call Initialize, or load State.
  Stepper(const Task& task, const Job& job, Encoder encode);

  // From the seed, or with what `fill` puts into the weights, which it gets by name.
  void Initialize();
  absl::Status Initialize(const std::function<absl::Status(const TensorMap&)>& fill);

  // Takes step number `step`, from 1, on this rank's share of its batch.
  Outcome Step(int64_t step, const TensorMap& batch);

  // Runs `work` with a function that infers with the live weights, or with their average if there is one.
  void WithWeights(bool averaged, const std::function<void(const InferFn&)>& work);
  bool has_average() const { return ema_.has_value(); }

  struct Part {
    TensorMap input;  // On the device, and encoded.
    Rng rng;
  };
  // Cuts a batch from a Source into micro-batches. Its first sample has the ordinal `first` of `rng`.
  std::vector<Part> Parts(const TensorMap& batch, const Rng& rng, int64_t first) const;

  // Of each sample of this rank's share of a batch, without gradients.
  at::Tensor Losses(const std::vector<Part>& parts, int64_t step, const InferFn& infer) const;

  // Views of all that a checkpoint must hold.
  TensorMap State() const;

 private:
  // Samples of one forward pass.
  int64_t micro_batch() const;
  // Both return the sum of the samples' losses.
  at::Tensor Accumulate(const std::vector<Part>& parts, int64_t step);
  at::Tensor AccumulateCoupled(const std::vector<Part>& parts, int64_t step);
  InferFn InferWith(const Rng& rng) const;

  const Task& task_;
  const Job& job_;
  Encoder encode_;
  Rng rng_;
  ParameterStore store_;
  Executor executor_;
  AdamW optimizer_;
  LossScaler scaler_;
  std::optional<Ema> ema_;
};

}  // namespace dalle2
