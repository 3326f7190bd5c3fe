#include "dalle2/training/stepper.h"

#include "absl/cleanup/cleanup.h"
#include "dalle2/base/status.h"
#include "dalle2/training/whole_batch.h"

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
  for (auto& [name, tensor] : input) {
    if (tensor.scalar_type() == at::kByte) tensor = tensor.permute({0, 3, 1, 2}).to(at::kFloat) / 255;
  }
  return input;
}

TensorMap InitialTrainerState() {
  TensorMap state;
  for (const auto& [name, tensor] : LossScaler(false, at::kCPU).State()) state["trainer/" + name] = tensor;
  return state;
}

Stepper::Stepper(const Task& task, const Job& job, Encoder encode)
    : task_(task),
      job_(job),
      encode_(std::move(encode)),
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

std::vector<Stepper::Part> Stepper::Parts(const TensorMap& batch, const Rng& rng, int64_t first) const {
  const TensorMap input = ToModelInput(batch, job_.device);
  const int64_t samples = input.begin()->second.size(0);
  std::vector<Part> parts;
  for (int64_t begin = 0; begin < samples; begin += micro_batch()) {
    const int64_t end = std::min(begin + micro_batch(), samples);
    parts.push_back({encode_(SliceBatch(input, begin, end), {job_.device, job_.precision}),
                     rng.ForSamples(first + begin, end - begin)});
  }
  return parts;
}

InferFn Stepper::InferWith(const Rng& rng) const {
  return [this, rng](const TensorMap& inputs) { return executor_.Infer(inputs, rng.Fork("infer")); };
}

at::Tensor Stepper::Losses(const std::vector<Part>& parts, int64_t step, const InferFn& infer) const {
  const Objective& objective = *task_.objective;
  std::vector<TensorMap> results;
  for (const Part& part : parts) {
    const Objective::Example example = objective.Prepare(part.input, part.rng, step, infer);
    const TensorMap outputs = infer(example.inputs);
    results.push_back(objective.couples_samples() ? outputs
                                                  : TensorMap{{"loss", objective.Loss(outputs, example.targets)}});
  }
  const TensorMap joined = JoinBatches(results);
  return objective.couples_samples() ? LossOverWholeBatch(*job_.group, objective, joined).losses : joined.at("loss");
}

at::Tensor Stepper::Accumulate(const std::vector<Part>& parts, int64_t step) {
  at::Tensor sum = at::zeros({1}, job_.device);
  for (const Part& part : parts) {
    const Objective::Example example = task_.objective->Prepare(part.input, part.rng, step, InferWith(part.rng));
    const auto scaled_loss = [&](const TensorMap& outputs) {
      const at::Tensor loss = task_.objective->Loss(outputs, example.targets).sum();
      sum.add_(loss.detach());
      // Each sample's part of the global mean, so that gradients only need adding up.
      return loss / task_.config.train().global_batch_size() * scaler_.scale();
    };
    executor_.Accumulate(example.inputs, part.rng.Fork("network").WithDropout(), scaled_loss,
                         {&part == &parts.front(), &part == &parts.back()});
  }
  return sum;
}

// The loss needs the outputs of all micro-batches before any goes backward. If there are several, each runs twice.
at::Tensor Stepper::AccumulateCoupled(const std::vector<Part>& parts, int64_t step) {
  std::vector<TensorMap> inputs;
  std::vector<TensorMap> early_outputs;
  for (const Part& part : parts) {
    inputs.push_back(task_.objective->Prepare(part.input, part.rng, step, InferWith(part.rng)).inputs);
    if (parts.size() > 1)
      early_outputs.push_back(executor_.Infer(inputs.back(), part.rng.Fork("network").WithDropout()));
  }
  std::optional<CoupledLoss> whole;
  int64_t begin = 0;
  const auto scaled_loss = [&](const TensorMap& outputs) {
    if (!whole)
      whole =
          LossOverWholeBatch(*job_.group, *task_.objective, parts.size() > 1 ? JoinBatches(early_outputs) : outputs);
    at::Tensor stand_in = at::zeros({}, job_.device);  // It has the loss's gradients.
    for (const auto& [name, output] : outputs)
      stand_in = stand_in + (output * whole->gradients.at(name).narrow(0, begin, output.size(0))).sum();
    return stand_in / task_.config.train().global_batch_size() * scaler_.scale();
  };
  for (size_t i = 0; i < parts.size(); ++i, begin += micro_batch()) {
    executor_.Accumulate(inputs[i], parts[i].rng.Fork("network").WithDropout(), scaled_loss,
                         {i == 0, i + 1 == parts.size()});
  }
  return whole->losses.sum().view({1});
}

Stepper::Outcome Stepper::Step(int64_t step, const TensorMap& batch) {
  const int64_t global_batch = task_.config.train().global_batch_size();
  const std::vector<Part> parts =
      Parts(batch, rng_, (step - 1) * global_batch + job_.group->rank() * (global_batch / job_.group->size()));
  const at::Tensor loss =
      (task_.objective->couples_samples() ? AccumulateCoupled(parts, step) : Accumulate(parts, step)) / global_batch;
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
  work(InferWith(rng_));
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
