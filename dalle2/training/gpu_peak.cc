#include "dalle2/training/gpu_peak.h"

#include <algorithm>
#include <future>

#include "dalle2/distributed/comm/simulated_group.h"
#include "dalle2/meta/meta_gpu.h"
#include "dalle2/training/stepper.h"

namespace dalle2 {
namespace {

// With CUBLAS_WORKSPACE_CONFIG=:4096:8. It comes from the caching allocator.
constexpr int64_t kCublasWorkspaceBytes = 32 << 20;

// The margin is for the pool of the stream that uploads batches, cuDNN's workspaces and some operators' temporaries.
// These also shift where tensors land. If one of them splits a large free segment, the allocator reserves another, so
// the margin is the largest temporary tensor. That split is rare, so the margin has a ceiling, which keeps the estimate
// within 15% of the peak when one tensor is a large part of it.
int64_t WithMargin(const CachingAllocator& allocator) {
  constexpr int64_t kLeastPercent = 6;
  constexpr int64_t kMostPercent = 13;
  constexpr int64_t kFixedBytes = 32 << 20;
  const int64_t reserved = allocator.reserved_bytes();
  const int64_t margin =
      std::clamp(allocator.largest_temporary_bytes(), reserved * kLeastPercent / 100, reserved * kMostPercent / 100);
  return reserved + margin + kFixedBytes;
}

// Leaves a sampler's loop from inside its denoiser.
struct SeenEnough : std::exception {};

// A global batch that shows a rank's peak. Micro-batches beyond those in flight add nothing to it, unless the loss
// couples them. The partial sums of train.bitwise are left to memory_estimate.cc.
int64_t BatchToSimulate(const Task& task, const Config& config, const MeshShape& shape) {
  const BatchShare share = ShareOfBatch(config, shape, 0);
  if (task.objective->couples_samples()) return share.global_batch;
  const int64_t micro_batch = MicroBatchSize(config, shape);
  const int64_t last = config.train().bitwise() ? 0 : share.samples() % micro_batch;
  return std::min(share.global_batch, ((shape.stages + 1) * micro_batch + last) * shape.data);
}

// An evaluation holds the inputs of its whole `share` of a batch.
void Evaluate(const Task& task, Stepper& stepper, const TensorMap& batch, int64_t share) {
  const Config& config = task.config;
  const Rng rng(0, MetaGpu());
  const bool validates = config.validation().samples() > 0;
  const bool scores = !ConfiguredScores(config.evaluate()).empty();
  const int64_t ranks = stepper.data_group().size();
  const int64_t grid_images = std::max(config.grid().pictures(), config.grid().prompts_size());
  const int64_t in_grid = task.generate ? (grid_images + ranks - 1) / ranks : 0;
  const int64_t micro_batch = config.train().micro_batch_size();
  const int64_t held = validates || scores ? share : in_grid;
  if (held == 0) return;
  const BatchShare first = stepper.ShareOfOtherBatch(ranks * std::min(micro_batch, held));
  const Stepper::EncodedBatch part = stepper.SplitIntoMicroBatches(batch, first, rng, 0)[0];
  Tensors other_parts;
  for (int64_t samples = micro_batch; samples < held; samples += micro_batch) {
    for (const auto& [name, tensor] : part.input) other_parts.push_back(at::empty_like(tensor));
  }
  stepper.WithWeights(/*averaged=*/true, [&](const InferFn& infer) {
    const size_t parts = task.objective->couples_samples() ? stepper.share().micro_batches.size() : 1;
    if (validates) stepper.Losses(std::vector(parts, part), 0, infer);
    int calls = 0;
    const InferFn twice = [&](const TensorMap& inputs) {
      if (++calls > 2) throw SeenEnough();
      return infer(inputs);
    };
    const int64_t drawn = std::min(micro_batch, scores ? share : in_grid);
    try {
      if (validates && task.predict) task.predict(part.input, part.rng, twice);
      if (drawn > 0) task.generate(SliceBatch(part.input, 0, drawn), part.rng.ForSamples(0, drawn), twice);
    } catch (const SeenEnough&) {  // NOLINT(bugprone-empty-catch)
    }
  });
}

int64_t SimulateRank(const Task& original, const Config& config, const MeshShape& shape, const Job& job,
                     const Encoder& encoder) {
  const MetaMemory memory;
  Task task = original.remake(job.device);
  task.config = config;
  task.config.mutable_train()->set_micro_batch_size(static_cast<int>(MicroBatchSize(config, shape)));
  task.config.mutable_train()->set_global_batch_size(static_cast<int>(BatchToSimulate(original, config, shape)));
  task.config.mutable_parallel()->clear_offload();
  task.config.mutable_parallel()->clear_offload_dir();
  const std::unique_ptr<Stepper> stepper = Stepper::Create(task, job, encoder, "").value();
  stepper->Load([](const Pieces&) { return absl::OkStatus(); }).IgnoreError();
  const at::Tensor workspace = at::empty({kCublasWorkspaceBytes}, at::TensorOptions(job.device).dtype(at::kByte));

  // One sample's memory serves all.
  TensorMap batch = task.blank_batch(1);
  for (auto& [name, tensor] : batch) {
    std::vector<int64_t> sizes = tensor.sizes().vec();
    sizes[0] = stepper->share().samples();
    tensor = tensor.expand(sizes);
  }
  for (const int step : {1, 2}) stepper->Step(step, batch, 1);
  Evaluate(task, *stepper, batch, ShareOfBatch(config, shape, 0).samples());
  return WithMargin(memory.allocator());
}

}  // namespace

int64_t SimulateGpuPeak(const Task& task, const Config& config, const MeshShape& shape, at::ScalarType precision,
                        const std::function<Encoder()>& make_encoder) {
  // The ranks of a stage are alike, so the first of each is enough. Each is a thread.
  const auto mail = std::make_shared<SimulatedGroup::Mail>();
  std::vector<std::future<int64_t>> peaks;
  peaks.reserve(shape.stages);
  for (int stage = 0; stage < shape.stages; ++stage) {
    peaks.push_back(std::async(std::launch::async, [&, stage] {
      const Job job = {.group = std::make_unique<SimulatedGroup>(stage * shape.data, shape.stages * shape.data, mail),
                       .device = MetaGpu(),
                       .precision = precision};
      try {
        return SimulateRank(task, config, shape, job, make_encoder());
      } catch (...) {
        mail->Fail(std::current_exception());
        throw;
      }
    }));
  }
  int64_t peak = 0;
  for (std::future<int64_t>& stage : peaks) peak = std::max(peak, stage.get());
  return peak;
}

}  // namespace dalle2
