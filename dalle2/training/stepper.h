// One step of training, under any layout. Unless state is offloaded, a step only queues work: the host never waits for
// the device.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/distributed/job.h"
#include "dalle2/distributed/parallel/executor.h"
#include "dalle2/optim/loss_scaler.h"
#include "dalle2/training/model_state.h"
#include "dalle2/training/rehearsal.h"
#include "dalle2/training/task.h"

namespace dalle2 {

// The initial values of the loss scaler's state, which a checkpoint stores under the names `trainer/*`.
TensorMap InitialTrainerState();

// All ranks call each method, in the same order.
class Stepper {
 public:
  // The tensors are scalars on the device, and the same on all ranks.
  struct Outcome {
    double lr;
    at::Tensor loss;  // The mean over the global batch.
    at::Tensor grad_norm;
    at::Tensor skipped_in_a_row;
    double gradient_wait_s;  // The seconds that the host waited for the other ranks' gradients after backward.
  };

  // The task's config must have its global batch size. Call Initialize or Load next.
  static absl::StatusOr<std::unique_ptr<Stepper>> Create(const Task& task, const Job& job, Encoder encode,
                                                         const Path& run_folder);

  // The ranks that share each batch.
  Communicator& data_group() const { return mesh_.data; }
  // What this rank takes of each batch.
  const BatchShare& share() const { return share_; }
  // The same of a batch of another size, which has a sample for each rank. It is one range, even with train.bitwise.
  BatchShare ShareOfOtherBatch(int64_t samples) const;

  // Initializes the weights from the seed, or with what `fill` writes. A Piece is the slice of a named tensor that this
  // rank holds. With train.init_partial, a piece that `fill` leaves alone has its values from the seed.
  void Initialize();
  absl::Status Initialize(const std::function<absl::Status(const Pieces&)>& fill);
  // `fill` gets this rank's pieces of all that a checkpoint holds.
  absl::Status Load(const std::function<absl::Status(const Pieces&)>& fill);
  // The ranks' shares together hold each element once. They are views, which the next step changes.
  Pieces ShareToSave() const;
  bool on_disk() const { return state_.on_disk(); }
  // Of the weights that the ranks' shares hold. It waits for the device.
  uint64_t Digest() const;

  // For HealthChecks.
  const Mesh& mesh() const { return mesh_; }
  ModelState& state() { return state_; }
  // Of all that this rank holds. It waits for the device.
  uint64_t ChecksumOfState() const;
  // Of this rank's own gradients of one micro-batch, with random numbers that are always the same. It waits for the
  // device, and changes no state.
  uint64_t ChecksumOfGradients(const TensorMap& micro_batch);
  // Only the ranks that are to be wrong or slow call it.
  void Rehearse(Rehearsal rehearsal);

  // Starts the EMA anew, as a copy of the weights.
  void RestartEma() { state_.InitEma(); }
  // For a run whose batch size has changed: the samples of its first n steps are `offset` + n * global_batch_size.
  void set_sample_offset(int64_t offset) { sample_offset_ = offset; }

  // Takes step number `step`, from 1, on this rank's share of its batch.
  Outcome Step(int64_t step, const TensorMap& batch, double lr_scale);

  // Runs `work` with a function that infers with the live weights, or with the EMA's if there is one.
  void WithWeights(bool averaged, const std::function<void(const InferFn&)>& work);
  bool has_ema() const { return state_.has_ema(); }

  struct EncodedBatch {
    TensorMap input;  // On the device, and encoded.
    Rng rng;
  };
  // Splits this rank's share of a batch into its micro-batches. `first` is the position of the global batch's first
  // sample in the run, which keys the random numbers.
  std::vector<EncodedBatch> SplitIntoMicroBatches(const TensorMap& batch, const BatchShare& share, const Rng& rng,
                                                  int64_t first) const;

  // Takes the micro-batches of share(). Returns each row's `loss`, and its `noise_level` if it has one. It computes no
  // gradients.
  TensorMap Losses(const std::vector<EncodedBatch>& parts, int64_t step, const InferFn& infer) const;

 private:
  Stepper(const Task& task, const Job& job, Encoder encode, const MeshShape& shape, const Mesh& mesh,
          std::vector<BucketPlan> plans, StateMemory memory);

  // A micro-batch that is ready for its forward pass.
  struct Prepared {
    Objective::Example example;
    Rng rng;           // For the network.
    bool ran_network;  // Whether preparing it ran the network.
  };
  // The sum of a micro-batch's losses.
  using LossFn =
      std::function<at::Tensor(const TensorMap& outputs, const TensorMap& targets, const SampleRange& range)>;

  EncodedBatch EncodeMicroBatch(const TensorMap& batch, const SampleRange& range, const Rng& rng, int64_t first) const;
  Prepared Prepare(const TensorMap& batch, int64_t step, const SampleRange& range) const;
  // Both write the samples' losses into their slots of `losses`, on the last stage.
  void Accumulate(const TensorMap& batch, int64_t step, const at::Tensor& losses);
  void AccumulateCoupled(const TensorMap& batch, int64_t step, const at::Tensor& losses);
  // Takes each micro-batch forward and backward. Each is uploaded, encoded and noised when its turn comes.
  void Run(const TensorMap& batch, int64_t step, const LossFn& loss);
  InferFn InferWith(const Rng& rng) const;
  TensorMap Scalars() const;

  const Task& task_;
  const Job& job_;
  Encoder encode_;
  Rng rng_;
  int64_t micro_batch_;
  BatchShare share_;
  int64_t sample_offset_ = 0;
  Mesh mesh_;
  BlockRange blocks_;
  ModelState state_;
  Executor executor_;
  LossScaler scaler_;
  std::optional<Rehearsal> rehearsal_;
};

}  // namespace dalle2
