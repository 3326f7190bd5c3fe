#include "dalle2/recipes/dry_run.h"

#include <cmath>
#include <iostream>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "dalle2/base/status.h"
#include "dalle2/base/strings.h"
#include "dalle2/checkpoint/history.h"
#include "dalle2/checkpoint/mirror.h"
#include "dalle2/data/collection.h"
#include "dalle2/encoders/blank_encoders.h"
#include "dalle2/families/make_task.h"
#include "dalle2/kernels/gpu/selection.h"
#include "dalle2/meta/meta_gpu.h"
#include "dalle2/training/branch.h"
#include "dalle2/training/fine_tuning.h"
#include "dalle2/training/init_from.h"
#include "dalle2/training/memory_estimate.h"
#include "dalle2/training/plan.h"
#include "dalle2/training/run_folder.h"

namespace dalle2 {
namespace {

const char* PrecisionName(at::ScalarType precision) {
  if (precision == at::kFloat) return "fp32";
  return precision == at::kHalf ? "fp16" : "bf16";
}

std::string Bytes(double bytes) { return FormatBytes(std::llround(bytes)); }

// The libraries' pages that this process has touched. Measuring the blocks runs much the same code as training.
double ProgramBytes() {
  const std::string status = ReadFile("/proc/self/status").value_or("");
  const size_t line = status.find("RssFile:");
  constexpr double kHeap = 128 << 20;
  return kHeap + (line == std::string::npos ? 0 : 1024 * std::stod(status.substr(line + 8)));
}

void PrintEstimate(const MemoryEstimate& estimate, at::ScalarType precision) {
  // One decimal would round a small figure down by more than its margin.
  const double gib = estimate.device() / (1 << 30);
  const std::string total = gib < 1 ? Bytes(estimate.device()) : absl::StrFormat("%.2f GiB", gib);
  std::cout << "  device: " << total << " (state " << Bytes(estimate.state) << ", buffers " << Bytes(estimate.buffers)
            << ", activations in " << PrecisionName(precision) << " and the rest " << Bytes(estimate.activations)
            << ")\n"
            << "  host: " << Bytes(estimate.host) << " offloaded, and " << Bytes(estimate.saving)
            << " more while saving\n";
  if (estimate.disk > 0) std::cout << "  disk: " << Bytes(estimate.disk) << "\n";
  std::cout << "  sent in a step: " << Bytes(estimate.sent) << "\n";
}

// The CPU's kernels keep less than a GPU's, and only running them shows how much. A model for which that would take
// long gets the GPU's figures in fp32.
double PeakOnCpu(const Task& task, const MeshShape& shape, double forward_flops) {
  constexpr double kMostFlops = 100e9;
  const at::Device device = forward_flops < kMostFlops ? at::Device(at::kCPU) : MetaGpu();
  const MemoryEstimate estimate = Predict(task.network, MeasureBlocks(task, {device}), task.config, shape);
  return estimate.device() + estimate.host + ProgramBytes();
}

void SuggestLayout(const GpuMemoryEstimator& estimator, const ParallelConfig& given, double device_gib) {
  // The rest is for CUDA's context, NCCL's buffers and cuDNN's workspaces.
  const auto fit = estimator.LightestFit(0.85 * device_gib * (1 << 30));
  std::cout << "for " << device_gib << " GiB: ";
  if (!fit) {
    std::cout << "no layout fits. More ranks shrink each rank's share of the state, but not one sample's activations "
                 "or the frozen encoders.\n";
    return;
  }
  const auto& [config, estimate] = *fit;
  const ParallelConfig& parallel = config.parallel();
  std::cout << "train.micro_batch_size=" << config.train().micro_batch_size()
            << " parallel.zero_stage=" << parallel.zero_stage()
            << " parallel.recompute=" << (parallel.recompute() ? "true" : "false")
            << " parallel.offload=" << ParallelConfig::Offload_Name(parallel.offload());
  // The search leaves these out, and an empty value clears a key.
  if (given.has_pipeline_stages()) std::cout << " parallel.pipeline_stages=";
  if (given.has_shard_ranks()) std::cout << " parallel.shard_ranks=";
  if (given.has_offload_dir()) std::cout << " parallel.offload_dir=";
  std::cout << "\n";
  PrintEstimate(estimate, estimator.precision());
}

// A dry run is often made on another machine, or before there is data. So what depends on files is only a warning.
absl::Status CheckWithoutData(Config unresolved, const Config& config, const RunOptions& options, int ranks) {
  const auto warn_if = [](const absl::Status& status) {
    LOG_IF(WARNING, !status.ok()) << "as it is, the run would not start here: " << status.message();
  };
  for (const DataConfig::Source& source : SourcesOf(config.data())) {
    if (source.url().empty()) warn_if(BadInput("data.url is not set."));
    for (const std::string& url : {source.url(), source.image_embeddings_url(), source.text_embeddings_url(),
                                   source.metadata_url(), source.latents_url()}) {
      if (!absl::StrContains(url, "***")) RETURN_IF_ERROR(At(WithoutCredentials(url), Url::Parse(url).status()));
    }
  }
  if (config.checkpoint().has_mirror_url()) RETURN_IF_ERROR(Mirror::Open(config, options.folder).status());
  if (const std::string& run = config.train().init_from(); !run.empty() && !run.starts_with("stage:"))
    warn_if(At("train.init_from", FindCheckpoint(run).status()));
  if (config.encoder().has_tokenizer())
    warn_if(At("encoder.tokenizer", File::OpenToRead(config.encoder().tokenizer()).status()));
  warn_if(CheckConfigOfRun(unresolved, ranks, options));
  if (!NeedsSampleCount(config.train())) WarnIfItCannotLearn(config, Plan(config, 0).last_step());
  return absl::OkStatus();
}

void WarnIfInitialWeightsDoNotFit(const Task& task) {
  const absl::StatusOr<Path> checkpoint = FindCheckpoint(task.config.train().init_from());
  if (task.config.train().init_from().empty() || !checkpoint.ok()) return;
  const absl::Status fits = CheckInitialWeights(task.config, task.network, *checkpoint);
  LOG_IF(WARNING, !fits.ok()) << "as it is, the run would not start here: " << fits.message();
}

}  // namespace

absl::Status DryRun(const Recipe& recipe, const Recipe::Stage& stage, RunOptions options, int ranks,
                    double device_gib) {
  options.folder /= stage.name();
  ASSIGN_OR_RETURN(Task task, MakeTask(stage.config(), at::kCPU));
  const Config given = task.config;
  RETURN_IF_ERROR(ResolveAndCheckConfig(task.config, std::nullopt, ranks, ""));
  const Config& config = task.config;
  RETURN_IF_ERROR(CheckWithoutData(given, config, options, ranks));
  LogChangesFromBase(config, options.folder);
  WarnIfInitialWeightsDoNotFit(task);
  ASSIGN_OR_RETURN(const MeshShape shape, MeshShape::Of(config, ranks));
  // The simulated GPU runs the kernels that a real one would.
  gpu::EnableOnly(config.train().kernels() == TrainConfig::plain ? gpu::KernelSet() : ~gpu::KernelSet());
  const int64_t parameters = task.network.ParameterCount();
  const int64_t frozen = FreezingOf(config, task.network).count();
  const int64_t trained = parameters - frozen;
  if (stage.has_name()) std::cout << "stage " << stage.name() << "\n";
  std::cout << "parameters: " << WithCommas(parameters) << " in " << task.network.Parameters().size() << " tensors and "
            << task.network.blocks().size() << " blocks\n";
  if (frozen > 0)
    std::cout << "frozen: " << WithCommas(frozen) << ", which leaves " << WithCommas(trained) << " to train\n";
  std::cout << "batch: " << config.train().global_batch_size() << " samples on " << ranks
            << (ranks == 1 ? " rank" : " ranks") << ", " << MicroBatchSize(config, shape) << " at a time\n"
            << "each checkpoint: " << FormatBytes(4 * (frozen + trained * (config.ema().enabled() ? 4 : 3))) << "\n"
            << std::flush;

  const BlankEncoders encoders = BlankEncoders::Of(config, recipe);
  for (const absl::Status& fault : encoders.faults) LOG(WARNING) << "an encoder is not ready here: " << fault.message();
  const GpuMemoryEstimator estimator(task, ranks, encoders.make);
  double forward_flops = 0;
  double step_flops = 0;
  for (const BlockCost& cost : estimator.costs()) {
    forward_flops += cost.flops.each;
    step_flops += cost.step_factor * cost.flops.each;
  }
  std::cout << absl::StrFormat("computation: %.3g GFLOP a sample, forward and backward\n", step_flops / 1e9)
            << "each rank";
  for (const std::string& key : encoders.counted) std::cout << ", with " << key;
  for (const std::string& key : encoders.unknown) std::cout << ", without " << key << ", whose config is not here";
  std::cout << ":\n";
  PrintEstimate(estimator.Of(config), estimator.precision());
  std::cout << "  peak on a CPU between saves, with the program:  " << Bytes(PeakOnCpu(task, shape, forward_flops))
            << "\n";
  if (device_gib > 0) SuggestLayout(estimator, config.parallel(), device_gib);
  return absl::OkStatus();
}

absl::Status PrintParameters(const Recipe::Stage& stage) {
  ASSIGN_OR_RETURN(const Task task, MakeTask(stage.config(), at::kCPU));
  if (stage.has_name()) std::cout << "stage " << stage.name() << "\n";
  std::cout << ListParameters(task.config, task.network);
  return absl::OkStatus();
}

}  // namespace dalle2
