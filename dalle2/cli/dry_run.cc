#include "dalle2/cli/dry_run.h"

#include <cmath>
#include <iostream>

#include "absl/strings/str_format.h"
#include "dalle2/base/status.h"
#include "dalle2/base/strings.h"
#include "dalle2/tasks/task_factory.h"
#include "dalle2/training/forecast.h"
#include "dalle2/training/run_folder.h"

namespace dalle2 {
namespace {

std::string Bytes(double bytes) { return FormatBytes(std::llround(bytes)); }

// The libraries' pages that this process has touched. Measuring the blocks runs much the same code as training.
double ProgramBytes() {
  const std::string status = ReadFile("/proc/self/status").value_or("");
  const size_t line = status.find("RssFile:");
  constexpr double kHeap = 128 << 20;
  return kHeap + (line == std::string::npos ? 0 : 1024 * std::stod(status.substr(line + 8)));
}

}  // namespace

absl::Status DryRun(const Recipe::Stage& stage, int ranks, double device_gib) {
  ASSIGN_OR_RETURN(Task task, MakeTask(stage.config(), at::kCPU));
  RETURN_IF_ERROR(SettleConfig(task.config, std::nullopt, ranks, ""));
  const Config& config = task.config;
  ASSIGN_OR_RETURN(const MeshShape shape, MeshShape::Of(config, ranks));
  const int64_t parameters = task.network.ParameterCount();
  if (stage.has_name()) std::cout << "stage " << stage.name() << "\n";
  std::cout << "parameters: " << WithCommas(parameters) << " in " << task.network.Parameters().size() << " tensors and "
            << task.network.blocks().size() << " blocks\n"
            << "batch: " << config.train().global_batch_size() << " samples on " << ranks
            << (ranks == 1 ? " rank" : " ranks") << ", " << MicroBatchSize(config, shape) << " at a time\n"
            << "each checkpoint: " << FormatBytes(4 * parameters * (config.ema().enabled() ? 4 : 3)) << "\n"
            << std::flush;

  const std::vector<BlockCost> costs = MeasureBlocks(task);
  const Forecast forecast = Predict(task.network, costs, config, shape);
  double flops = 0;
  for (const BlockCost& cost : costs) flops += 3 * cost.flops.each;
  std::cout << absl::StrFormat("computation: %.3g GFLOP a sample, forward and backward\n", flops / 1e9)
            << "each rank, without a frozen CLIP and the data's windows:\n"
            << "  device: " << Bytes(forecast.device()) << " (state " << Bytes(forecast.state) << ", buffers "
            << Bytes(forecast.buffers) << ", activations in fp32 " << Bytes(forecast.activations) << ")\n"
            << "  host: " << Bytes(forecast.host) << " offloaded, and " << Bytes(forecast.saving) << " while saving\n";
  if (forecast.disk > 0) std::cout << "  disk: " << Bytes(forecast.disk) << "\n";
  std::cout << "  peak on a CPU between saves, with the program:  "
            << Bytes(forecast.device() + forecast.host + ProgramBytes()) << "\n"
            << "  sent in a step: " << Bytes(forecast.sent) << "\n";
  if (device_gib == 0) return absl::OkStatus();
  // The rest is for CUDA's context, workspaces and fragmentation.
  const std::optional<std::string> fit = LightestFit(task.network, costs, config, ranks, 0.85 * device_gib * (1 << 30));
  std::cout << "for " << device_gib << " GiB: " << fit.value_or("no layout fits. Use more ranks.") << "\n";
  return absl::OkStatus();
}

}  // namespace dalle2
