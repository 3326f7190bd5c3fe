#include "dalle2/training/stepper.h"

#include "dalle2/base/status.h"
#include "dalle2/base/timeline.h"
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

int Stepper::CountMicroBatches(const TensorMap& batch) const {
  const int64_t samples = batch.begin()->second.size(0);
  return static_cast<int>((samples + micro_batch_ - 1) / micro_batch_);
}

Stepper::EncodedBatch Stepper::EncodeMicroBatch(const TensorMap& batch, const Rng& rng, int64_t first,
                                                int index) const {
  const TimeSpan span("encoders");
  const int64_t begin = index * micro_batch_;
  const int64_t end = std::min(begin + micro_batch_, batch.begin()->second.size(0));
  TensorMap input = ToModelInput(SliceBatch(batch, begin, end), job_.device);
  // A slice's alignment depends on its offset in the batch, and libraries pick kernels by alignment, which round
  // differently. A clone is always aligned.
  if (task_.config.train().bitwise()) {
    for (auto& [name, tensor] : input) tensor = tensor.clone();
  }
  return {encode_(std::move(input), {job_.device, job_.precision}), rng.ForSamples(first + begin, end - begin)};
}

std::vector<Stepper::EncodedBatch> Stepper::SplitIntoMicroBatches(const TensorMap& batch, const Rng& rng,
                                                                  int64_t first) const {
  std::vector<EncodedBatch> parts;
  parts.reserve(CountMicroBatches(batch));
  for (int index = 0; index < CountMicroBatches(batch); ++index)
    parts.push_back(EncodeMicroBatch(batch, rng, first, index));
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
  const TensorMap joined = JoinBatches(results);
  return objective.couples_samples() ? TensorMap{{"loss", LossOverWholeBatch(mesh_.data, objective, joined).losses}}
                                     : joined;
}

Stepper::Prepared Stepper::Prepare(const TensorMap& batch, int64_t step, int index) const {
  const int64_t global_batch = task_.config.train().global_batch_size();
  const int64_t first =
      sample_offset_ + (step - 1) * global_batch + mesh_.data.rank() * (global_batch / mesh_.data.size());
  const EncodedBatch part = EncodeMicroBatch(batch, rng_, first, index);
  bool ran_network = false;
  const InferFn infer = [&](const TensorMap& inputs) {
    ran_network = true;
    return InferWith(part.rng)(inputs);
  };
  Objective::Example example = task_.objective->Prepare(part.input, part.rng, step, infer);
  return {std::move(example), part.rng.Fork("network").WithDropout(), ran_network};
}

void Stepper::Run(const TensorMap& batch, int64_t step, const LossFn& loss) {
  const int count = CountMicroBatches(batch);
  // Self-conditioning runs the network to prepare an example, which a pipeline cannot do in the middle of its schedule.
  // So a pipeline prepares its first micro-batch now. If that ran the network, it prepares the others now too.
  std::map<int, Prepared> ahead;
  for (int index = 0; index < count && mesh_.pipeline.size() > 1; ++index) {
    ahead.emplace(index, Prepare(batch, step, index));
    if (!ahead.at(index).ran_network) break;
  }
  executor_.Accumulate(count, [&](int turn) {
    // This order makes the gradients sum in the same tree on any number of ranks.
    const int index = task_.config.train().bitwise() ? BitwiseOrder(turn, count) : turn;
    Prepared prepared = ahead.contains(index) ? std::move(ahead.extract(index).mapped()) : Prepare(batch, step, index);
    const auto scaled_loss = [this, &loss, index,
                              targets = std::move(prepared.example.targets)](const TensorMap& outputs) {
      // Each sample's part of the global mean, so that gradients only need adding up.
      return loss(outputs, targets, index * micro_batch_) / task_.config.train().global_batch_size() * scaler_.scale();
    };
    return Executor::Work{std::move(prepared.example.inputs), prepared.rng, scaled_loss};
  });
}

void Stepper::Accumulate(const TensorMap& batch, int64_t step, const at::Tensor& losses) {
  Run(batch, step, [&](const TensorMap& outputs, const TensorMap& targets, int64_t begin) {
    const at::Tensor own = task_.objective->Loss(outputs, targets);
    losses.narrow(0, begin, own.size(0)).copy_(own.detach());
    return own.sum();
  });
}

// For a loss that compares samples across the batch, such as CLIP's. It runs all micro-batches without gradients, takes
// the loss's gradients for their outputs over the global batch, and then runs each again to backpropagate its slice.
// One micro-batch needs no first pass, except in a pipeline or with train.bitwise.
void Stepper::AccumulateCoupled(const TensorMap& batch, int64_t step, const at::Tensor& losses) {
  const bool bitwise = task_.config.train().bitwise();
  const bool twice = CountMicroBatches(batch) > 1 || mesh_.pipeline.size() > 1 || bitwise;
  std::vector<TensorMap> early_outputs;
  for (int index = 0; twice && index < CountMicroBatches(batch); ++index) {
    const Prepared prepared = Prepare(batch, step, index);
    early_outputs.push_back(executor_.Infer(prepared.example.inputs, prepared.rng));
  }
  std::optional<CoupledLoss> whole;
  Run(batch, step, [&](const TensorMap& outputs, const TensorMap& /*targets*/, int64_t begin) {
    if (!whole) {
      whole = LossOverWholeBatch(mesh_.data, *task_.objective, twice ? JoinBatches(early_outputs) : outputs, bitwise);
      losses.copy_(whole->losses);
    }
    // Its gradient for each output equals the real loss's.
    at::Tensor surrogate_loss = at::zeros({}, job_.device);
    for (const auto& [name, output] : outputs)
      surrogate_loss = surrogate_loss + (output * whole->gradients.at(name).narrow(0, begin, output.size(0))).sum();
    return surrogate_loss;
  });
}

Stepper::Outcome Stepper::Step(int64_t step, const TensorMap& batch, double lr_scale) {
  const int64_t global_batch = task_.config.train().global_batch_size();
  const int64_t share = global_batch / mesh_.data.size();
  // One slot for each sample of the global batch. A rank fills its own slots and leaves the rest zero, so the
  // all-reduce below is exact, and the mean has the same bits on any number of ranks.
  const at::Tensor losses = at::zeros({global_batch}, job_.device);
  const at::Tensor own_losses = losses.narrow(0, mesh_.data.rank() * share, share);
  if (task_.objective->couples_samples()) {
    AccumulateCoupled(batch, step, own_losses);
  } else {
    Accumulate(batch, step, own_losses);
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
