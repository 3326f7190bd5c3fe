#include "dalle2/training/stepper.h"

#include "dalle2/base/status.h"
#include "dalle2/base/timeline.h"
#include "dalle2/checkpoint/digest.h"
#include "dalle2/data/batch.h"
#include "dalle2/meta/meta_gpu.h"
#include "dalle2/tracking/progress.h"
#include "dalle2/training/block_costs.h"
#include "dalle2/training/fine_tuning.h"
#include "dalle2/training/whole_batch.h"

namespace dalle2 {

TensorMap InitialTrainerState() {
  TensorMap state;
  for (const auto& [name, tensor] : LossScaler(false, at::kCPU).State()) state["trainer/" + name] = tensor;
  return state;
}

absl::StatusOr<std::unique_ptr<Stepper>> Stepper::Create(const Task& task, const Job& job, Encoder encode,
                                                         const Path& run_folder) {
  const Config& config = task.config;
  const ParallelConfig& parallel = config.parallel();
  ASSIGN_OR_RETURN(const MeshShape shape, MeshShape::Of(config, job.group->size()));
  const Mesh mesh = Mesh::Create(*job.group, shape, job.device);
  BlockRange blocks = {0, task.network.blocks().size()};
  if (shape.stages > 1) {
    // The costs come from shapes alone, so all ranks make the same cuts.
    const std::vector<BlockRange> stages =
        CutStages(MeasureBlocks(task, {MetaGpu()}), shape.stages, MicroBatchSize(config, shape));
    blocks = stages[mesh.pipeline.rank()];
    for (int stage = 1; stage < shape.stages; ++stage) {
      LOG_IF(INFO, job.device != MetaGpu()) << "Pipeline stage " << stage + 1 << " begins with "
                                            << task.network.blocks()[stages[stage].begin].name << ".";
    }
  }
  std::vector<BucketPlan> plans =
      PlanBuckets(task.network, blocks, static_cast<int64_t>(parallel.bucket_mib() * (1 << 20)), shape.data,
                  FreezingOf(config, task.network));
  absl::StatusOr<StateMemory> memory = StateMemory::Create(
      parallel.offload(), job.device, parallel.has_offload_dir() ? Path(parallel.offload_dir()) : run_folder,
      ModelState::Elements(config, plans, shape.shards));
  RETURN_IF_ERROR(AllReduceStatus(*job.group, memory.status()));
  return std::unique_ptr<Stepper>(
      new Stepper(task, job, std::move(encode), shape, mesh, std::move(plans), *std::move(memory)));
}

Stepper::Stepper(const Task& task, const Job& job, Encoder encode, const MeshShape& shape, const Mesh& mesh,
                 std::vector<BucketPlan> plans, StateMemory memory)
    : task_(task),
      job_(job),
      encode_(std::move(encode)),
      rng_(Rng(task.config.seed(), job.device).Fork("train")),
      micro_batch_(MicroBatchSize(task.config, shape)),
      share_(ShareOfBatch(task.config, shape, mesh.data.rank())),
      mesh_(mesh),
      blocks_{plans.front().blocks.begin, plans.back().blocks.end},
      state_(task.config, std::move(plans), mesh_, job.device, job.precision, std::move(memory)),
      executor_(task.network, blocks_, mesh_.pipeline, state_.store(),
                {job.device, job.precision, task.config.parallel().recompute()}, FreezingOf(task.config, task.network)),
      scaler_(job.precision == at::kHalf, job.device) {}

void Stepper::Initialize() {
  LOG_IF(WARNING, job_.group->rank() == 0 && !task_.config.train().freeze().empty())
      << "train.freeze is set without train.init_from, so the frozen parameters keep their initial values.";
  state_.store().Initialize(task_.config.seed());
  state_.InitEma();
  state_.PublishWeights();
}

absl::Status Stepper::Initialize(const std::function<absl::Status(const Pieces&)>& fill) {
  if (task_.config.train().init_partial()) state_.store().Initialize(task_.config.seed());
  RETURN_IF_ERROR(fill(state_.store().WeightPieces("")));
  state_.InitEma();
  state_.PublishWeights();
  return absl::OkStatus();
}

TensorMap Stepper::Scalars() const {
  TensorMap scalars = {{"trainer/updates", state_.updates()}};
  for (const auto& [name, tensor] : scaler_.State()) scalars["trainer/" + name] = tensor;
  return scalars;
}

absl::Status Stepper::Load(const std::function<absl::Status(const Pieces&)>& fill) {
  Pieces pieces = state_.pieces();
  std::ranges::move(AsPieces(Scalars()), std::back_inserter(pieces));
  RETURN_IF_ERROR(fill(pieces));
  state_.PublishWeights();
  return absl::OkStatus();
}

Pieces Stepper::ShareToSave() const {
  Pieces share = job_.group->rank() == 0 ? AsPieces(Scalars()) : Pieces();
  // Replicas hold identical state, so they split the writing. Each saves a range of pieces of about the same size.
  const Pieces held = state_.pieces();
  int64_t total = 0;
  for (const Piece& piece : held) total += piece.values.numel();
  for (int64_t before = 0; const Piece& piece : held) {
    if (before * mesh_.replicas.size() / total == mesh_.replicas.rank()) share.push_back(piece);
    before += piece.values.numel();
  }
  return share;
}

uint64_t Stepper::Digest() const {
  uint64_t digest = 0;
  for (const std::string& part : job_.group->AllGather(absl::StrCat(DigestOfWeights(ShareToSave()))))
    digest += std::stoull(part);
  return digest;
}

uint64_t Stepper::ChecksumOfState() const {
  Tensors checksums = state_.Checksums();
  for (const auto& [name, scalar] : Scalars()) checksums.push_back(Checksum(scalar));
  return CombineChecksums(checksums);
}

uint64_t Stepper::ChecksumOfGradients(const TensorMap& micro_batch) {
  const Objective& objective = *task_.objective;
  const SampleRange all = {.samples = micro_batch.begin()->second.size(0)};
  const EncodedBatch part = EncodeMicroBatch(micro_batch, all, rng_.Fork("health"), /*first=*/0);
  Objective::Example example = objective.Prepare(part.input, part.rng, /*step=*/1, InferWith(part.rng));
  Tensors checksums;
  const auto loss = [&](const TensorMap& outputs) {
    at::Tensor sum = at::zeros({}, job_.device);
    if (objective.couples_samples()) {
      // Such a loss needs the other ranks' samples. Any function of all outputs runs the same backward pass.
      for (const auto& [name, output] : outputs) sum = sum + output.to(at::kFloat).sin().sum();
    } else {
      sum = objective.Loss(outputs, example.targets).sum();
    }
    checksums.push_back(Checksum(sum));
    return sum;
  };
  executor_.Probe({std::move(example.inputs), part.rng.Fork("network").WithDropout(), loss},
                  [&](const Tensors& gradients) {
                    for (const at::Tensor& gradient : gradients) {
                      if (gradient.defined()) checksums.push_back(Checksum(gradient));
                    }
                  });
  return CombineChecksums(checksums);
}

void Stepper::Rehearse(Rehearsal rehearsal) {
  Rehearsal* own = &rehearsal_.emplace(std::move(rehearsal));
  executor_.set_hooks({.run_pass = std::bind_front(&Rehearsal::Compute, own, job_.device),
                       .edit_gradients = std::bind_front(&Rehearsal::Spoil, own)});
}

BatchShare Stepper::ShareOfOtherBatch(int64_t samples) const {
  return ShareInRanges({samples, micro_batch_, mesh_.data.size()}, mesh_.data.rank());
}

Stepper::EncodedBatch Stepper::EncodeMicroBatch(const TensorMap& batch, const SampleRange& range, const Rng& rng,
                                                int64_t first) const {
  const TimeSpan span("encoders");
  TensorMap input = ToModelInput(SliceBatch(batch, range.first_row, range.first_row + range.samples), job_.device);
  // A slice's alignment depends on its offset in the batch, and libraries pick kernels by alignment, which round
  // differently. A clone is always aligned.
  if (task_.config.train().bitwise()) {
    for (auto& [name, tensor] : input) tensor = tensor.clone();
  }
  return {encode_(std::move(input), {job_.device, job_.precision}),
          rng.ForSamples(first + range.first_slot, range.samples)};
}

std::vector<Stepper::EncodedBatch> Stepper::SplitIntoMicroBatches(const TensorMap& batch, const BatchShare& share,
                                                                  const Rng& rng, int64_t first) const {
  std::vector<EncodedBatch> parts;
  parts.reserve(share.micro_batches.size());
  for (const SampleRange& range : share.micro_batches) parts.push_back(EncodeMicroBatch(batch, range, rng, first));
  return parts;
}

InferFn Stepper::InferWith(const Rng& rng) const {
  return [this, rng](const TensorMap& inputs) { return executor_.Infer(inputs, rng.Fork("infer")); };
}

TensorMap Stepper::Losses(const std::vector<EncodedBatch>& parts, int64_t step, const InferFn& infer) const {
  const Objective& objective = *task_.objective;
  std::vector<TensorMap> results;
  for (const EncodedBatch& part : parts) {
    const Objective::Example example = objective.Prepare(part.input, part.rng, step, infer);
    const TensorMap outputs = infer(example.inputs);
    results.push_back(objective.couples_samples() ? outputs
                                                  : TensorMap{{"loss", objective.Loss(outputs, example.targets)}});
    if (example.noise_level.defined()) results.back()["noise_level"] = example.noise_level.flatten();
  }
  TensorMap joined = JoinMicroBatches(share_, results);
  if (!objective.couples_samples()) return joined;
  return {{"loss", LossOverWholeBatch(mesh_.data, share_, objective, joined).losses}};
}

Stepper::Prepared Stepper::Prepare(const TensorMap& batch, int64_t step, const SampleRange& range) const {
  const EncodedBatch part = EncodeMicroBatch(batch, range, rng_, sample_offset_ + (step - 1) * share_.global_batch);
  bool ran_network = false;
  const InferFn infer = [&](const TensorMap& inputs) {
    ran_network = true;
    return InferWith(part.rng)(inputs);
  };
  Objective::Example example = task_.objective->Prepare(part.input, part.rng, step, infer);
  return {std::move(example), part.rng.Fork("network").WithDropout(), ran_network};
}

void Stepper::Run(const TensorMap& batch, int64_t step, const LossFn& loss) {
  const auto count = static_cast<int>(share_.micro_batches.size());
  // Self-conditioning runs the network to prepare an example, which a pipeline cannot do in the middle of its schedule.
  // So a pipeline prepares its first micro-batch now. If that ran the network, it prepares the others now too.
  std::map<int, Prepared> ahead;
  for (int index = 0; index < count && mesh_.pipeline.size() > 1; ++index) {
    ahead.emplace(index, Prepare(batch, step, share_.micro_batches[index]));
    if (!ahead.at(index).ran_network) break;
  }
  executor_.Accumulate(count, [&](int index) {
    const SampleRange& range = share_.micro_batches[index];
    Prepared prepared = ahead.contains(index) ? std::move(ahead.extract(index).mapped()) : Prepare(batch, step, range);
    const auto scaled_loss = [this, &loss, &range,
                              targets = std::move(prepared.example.targets)](const TensorMap& outputs) {
      // Each sample's part of the global mean, so that gradients only need adding up.
      return loss(outputs, targets, range) / share_.global_batch * scaler_.scale();
    };
    return Executor::Work{std::move(prepared.example.inputs), prepared.rng, scaled_loss, range.is_filler};
  });
}

void Stepper::Accumulate(const TensorMap& batch, int64_t step, const at::Tensor& losses) {
  Run(batch, step, [&](const TensorMap& outputs, const TensorMap& targets, const SampleRange& range) {
    const at::Tensor own = task_.objective->Loss(outputs, targets);
    if (!range.is_filler) losses.narrow(0, range.first_slot, range.samples).copy_(own.detach());
    return own.sum();
  });
}

// For a loss that compares samples across the batch, such as CLIP's. It runs all micro-batches without gradients, takes
// the loss's gradients for their outputs over the global batch, and then runs each again to backpropagate its slice.
// One micro-batch needs no first pass, except in a pipeline or with train.bitwise.
void Stepper::AccumulateCoupled(const TensorMap& batch, int64_t step, const at::Tensor& losses) {
  const bool twice = share_.micro_batches.size() > 1 || mesh_.pipeline.size() > 1 || task_.config.train().bitwise();
  std::vector<TensorMap> early_outputs;
  for (size_t index = 0; twice && index < share_.micro_batches.size(); ++index) {
    const Prepared prepared = Prepare(batch, step, share_.micro_batches[index]);
    early_outputs.push_back(executor_.Infer(prepared.example.inputs, prepared.rng));
  }
  std::optional<CoupledLoss> whole;
  Run(batch, step, [&](const TensorMap& outputs, const TensorMap& /*targets*/, const SampleRange& range) {
    if (!whole) {
      const TensorMap own = twice ? JoinMicroBatches(share_, early_outputs) : outputs;
      whole = LossOverWholeBatch(mesh_.data, share_, *task_.objective, own);
      PutInSlots(share_, whole->losses, losses);
    }
    // Its gradient for each output equals the real loss's.
    at::Tensor surrogate_loss = at::zeros({}, job_.device);
    for (const auto& [name, output] : outputs)
      surrogate_loss =
          surrogate_loss + (output * whole->gradients.at(name).narrow(0, range.first_row, range.samples)).sum();
    return surrogate_loss;
  });
}

Stepper::Outcome Stepper::Step(int64_t step, const TensorMap& batch, double lr_scale) {
  if (rehearsal_) rehearsal_->BeginStep(step, state_.store().WeightPieces(""));
  // One slot for each sample of the global batch. A rank fills its own slots and leaves the rest zero, so the
  // all-reduce below is exact, and the mean has the same bits on any number of ranks.
  const at::Tensor losses = at::zeros({share_.global_batch}, job_.device);
  if (task_.objective->couples_samples()) {
    AccumulateCoupled(batch, step, losses);
  } else {
    Accumulate(batch, step, losses);
  }
  const Stopwatch waiting;
  state_.store().WaitForGradients();
  Timed("communication", [&] { job_.group->AllReduce(losses)(); });
  const double waited = waiting.Seconds();

  const at::Tensor loss = losses.mean();
  const double lr = LearningRate(task_.config.optimizer(), step) * lr_scale;
  const AdamW::Decision decision = Timed("optimizer", [&] { return state_.Update(step, lr, loss, scaler_.scale()); });
  scaler_.Update(decision.skipped);
  return {lr, loss, decision.grad_norm, scaler_.skipped_in_a_row(), waited};
}

void Stepper::WithWeights(bool averaged, const std::function<void(const InferFn&)>& work) {
  const at::NoGradGuard no_grad;
  if (!averaged) return work(InferWith(rng_));
  state_.WithEmaWeights([&] { work(InferWith(rng_)); });
}

}  // namespace dalle2
