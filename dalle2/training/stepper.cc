#include "dalle2/training/stepper.h"

#include "absl/cleanup/cleanup.h"
#include "dalle2/base/status.h"

namespace dalle2 {
namespace {

std::vector<AdamW::Slice> SlicesOf(const ParameterStore& store) {
  std::vector<AdamW::Slice> slices;
  for (const ParameterStore::Slice& slice : store.slices())
    slices.push_back({slice.weights, slice.gradients, slice.decays});
  return slices;
}

}  // namespace

TensorMap ToModelInput(const TensorMap& batch, at::Device device) {
  TensorMap input = ToDevice(batch, device);
  if (input.contains("image")) input["image"] = input["image"].permute({0, 3, 1, 2}).to(at::kFloat) / 255;
  return input;
}

TensorMap InitialTrainerState() {
  TensorMap state;
  for (const auto& [name, tensor] : LossScaler(false, at::kCPU).State()) state["trainer/" + name] = tensor;
  return state;
}

Stepper::Stepper(const Task& task, const Job& job)
    : task_(task),
      job_(job),
      rng_(Rng(task.config.seed(), job.device).Fork("train")),
      store_(task.network, *job.group, job.device,
             static_cast<int64_t>(task.config.parallel().bucket_mib() * (1 << 20))),
      executor_(task.network, store_, {job.device, job.precision, task.config.parallel().recompute()}),
      optimizer_(task.config.optimizer(), SlicesOf(store_)),
      scaler_(job.precision == at::kHalf, job.device) {
  if (task.config.ema().enabled()) ema_.emplace(task.config.ema(), store_.weights());
}

void Stepper::Initialize() {
  store_.Initialize(task_.config.seed());
  if (ema_) at::_foreach_copy_(ema_->averages(), store_.weights());
}

absl::Status Stepper::Initialize(const std::function<absl::Status(const TensorMap&)>& fill) {
  RETURN_IF_ERROR(fill(store_.Views(store_.weights())));
  if (ema_) at::_foreach_copy_(ema_->averages(), store_.weights());
  return absl::OkStatus();
}

int64_t Stepper::micro_batch() const {
  const TrainConfig& train = task_.config.train();
  if (train.has_micro_batch_size()) return train.micro_batch_size();
  // That is what fits a rank's memory, also when fewer ranks go on with the run.
  if (train.has_batch_size_per_rank()) return train.batch_size_per_rank();
  return train.global_batch_size() / job_.group->size();
}

Stepper::Outcome Stepper::Step(int64_t step, const TensorMap& batch) {
  const int64_t global_batch = task_.config.train().global_batch_size();
  const int64_t share = global_batch / job_.group->size();
  const int64_t first_ordinal = (step - 1) * global_batch + job_.group->rank() * share;
  const TensorMap input = ToModelInput(batch, job_.device);
  const at::Tensor loss = at::zeros({1}, job_.device);

  for (int64_t begin = 0; begin < share; begin += micro_batch()) {
    const int64_t end = std::min(begin + micro_batch(), share);
    const Rng rng = rng_.ForSamples(first_ordinal + begin, end - begin);
    const auto infer = [&](const TensorMap& inputs) { return executor_.Infer(inputs, rng.Fork("infer")); };
    const Objective::Example example = task_.objective->Prepare(SliceBatch(input, begin, end), rng, step, infer);
    const auto scaled_loss = [&](const TensorMap& outputs) {
      // Each sample's part of the global mean, so that gradients only need adding up.
      const at::Tensor part = task_.objective->Loss(outputs, example.targets).sum() / global_batch;
      loss.add_(part.detach());
      return part * scaler_.scale();
    };
    executor_.Accumulate(example.inputs, rng.Fork("network"), scaled_loss, {.first = begin == 0, .last = end == share});
  }
  job_.group->AllReduce(loss)();
  store_.WaitForGradients();

  const double lr = LearningRate(task_.config.optimizer(), step);
  const AdamW::Outcome update = optimizer_.Step(lr, loss[0], scaler_.scale());
  scaler_.Update(update.skipped);
  if (ema_) ema_->Update(step, update.skipped);
  return {lr, loss[0], update.grad_norm, scaler_.skipped_in_a_row()};
}

void Stepper::WithWeights(bool averaged, const std::function<void(const InferFn&)>& work) {
  if (averaged && ema_) store_.Bind(ema_->averages());
  const absl::Cleanup back_to_live = [this] { store_.Bind(store_.weights()); };
  const at::NoGradGuard no_grad;
  work([this](const TensorMap& inputs) { return executor_.Infer(inputs, rng_.Fork("infer")); });
}

TensorMap Stepper::State() const {
  TensorMap state = {{"trainer/updates", optimizer_.updates()}};
  const auto add = [&](const std::string& prefix, const TensorMap& tensors) {
    for (const auto& [name, tensor] : tensors) state[prefix + name] = tensor;
  };
  add("trainer/", scaler_.State());
  add("weights/", store_.Views(store_.weights()));
  add("adam_m/", store_.Views(optimizer_.first_moments()));
  add("adam_v/", store_.Views(optimizer_.second_moments()));
  if (ema_) add("ema/", store_.Views(ema_->averages()));
  return state;
}

}  // namespace dalle2
