#include "dalle2/training/profile.h"

#include <sys/resource.h>

#include <cmath>

#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "dalle2/base/strings.h"
#include "dalle2/distributed/parallel/mesh.h"
#include "dalle2/meta/meta_gpu.h"
#include "dalle2/tracking/progress.h"
#include "dalle2/training/block_costs.h"
#include "nlohmann/json.hpp"

namespace dalle2 {
namespace {

// Seconds a step, by kind and by "KIND NAME".
std::map<std::string, double> MeanSeconds(const Timeline& timeline, int64_t& steps) {
  const auto is_step = [](const Timeline::Entry& entry) { return std::string_view(entry.kind) == "step"; };
  const int64_t all = std::ranges::count_if(timeline.entries(), is_step);
  const int64_t warm_up = std::min<int64_t>(all / 3, 5);
  steps = all - warm_up;
  std::map<std::string, double> means;
  for (int64_t begun = 0; const Timeline::Entry& entry : timeline.entries()) {
    if (begun += is_step(entry) ? 1 : 0; begun <= warm_up) continue;
    for (const std::string& key : {std::string(entry.kind), absl::StrCat(entry.kind, " ", entry.name)})
      means[key] += entry.seconds / static_cast<double>(steps);
  }
  return means;
}

std::string Operators(const Timeline& timeline) {
  std::vector<std::pair<double, std::string>> sorted;
  double total = 0;
  for (const auto& [name, spent] : timeline.operators()) {
    sorted.emplace_back(spent.seconds, absl::StrReplaceAll(name, {{"torch::autograd::CppNode<", "backward of "},
                                                                  {"(anonymous namespace)::", ""}}));
    total += spent.seconds;
  }
  std::ranges::sort(sorted, std::greater<>());
  std::string text = sorted.empty() ? "" : "\nThe costliest operators, by their share of all:\n";
  for (size_t i = 0; i < std::min<size_t>(sorted.size(), 16); ++i) {
    const std::string& name = sorted[i].second;
    absl::StrAppendFormat(&text, "  %4.1f%%  %s\n", 100 * sorted[i].first / total,
                          name.starts_with("backward of ") ? absl::StripSuffix(name, ">") : name);
  }
  return text;
}

Traffic TrafficOf(const Timeline& timeline, const std::string& key) {
  const auto found = timeline.traffic_by_span().find(key);
  return found == timeline.traffic_by_span().end() ? Traffic() : found->second;
}

std::string DescribeTraffic(const Timeline& timeline) {
  constexpr size_t kMostListed = 24;
  const Traffic step = TrafficOf(timeline, "step");
  std::string text = absl::StrFormat(
      "\nA step queues %s operations, and moves %s bytes outside products. That includes the encoders, the loss and "
      "the optimizer.\n  %10s %11s  %s\n",
      WithCommas(step.operations), WithCommas(step.bytes), "Operations", "Moves", "Operator");
  std::vector<std::pair<std::string, Traffic>> sorted(timeline.traffic_by_operator().begin(),
                                                      timeline.traffic_by_operator().end());
  // By the sum of an operator's two shares.
  std::ranges::sort(sorted, std::greater<>(), [&](const auto& entry) {
    return static_cast<double>(entry.second.operations) * step.bytes +
           static_cast<double>(entry.second.bytes) * step.operations;
  });
  sorted.resize(std::min(sorted.size(), kMostListed));
  for (const auto& [name, traffic] : sorted) {
    const std::string moved = traffic.bytes == 0 ? "-" : FormatBytes(traffic.bytes);
    absl::StrAppendFormat(&text, "  %10s %11s  %s\n", WithCommas(traffic.operations), moved, name);
  }
  return text;
}

}  // namespace

double PeakOfProducts(at::Device device, at::ScalarType precision) {
  const int64_t on_host = precision == at::kFloat ? 1536 : 256;  // A CPU may only emulate 16 bits.
  const int64_t side = device.is_cuda() ? 8192 : on_host;
  const at::Tensor square = Rng(0, device).DeviceUniform({side, side})[0].to(precision);
  double least = INFINITY;
  for (int i = 0; i < 8; ++i) {
    const Stopwatch time;
    at::mm(square, square)[0][0].item<float>();
    least = std::min(least, time.Seconds());
  }
  return 2 * std::pow(side, 3) / least;
}

std::string DescribeProfile(const Task& task, const Job& job, const Timeline& timeline) {
  int64_t steps = 0;
  std::map<std::string, double> seconds = MeanSeconds(timeline, steps);
  if (steps == 0) return "No step was taken, so there is no profile.\n";
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  const int64_t device_peak = job.device.is_cuda() ? PeakReservedBytes(job.device) : 0;
  const MeshShape shape = MeshShape::Of(task.config, job.group->size()).value();
  const BatchShare own = ShareOfBatch(task.config, shape, 0);
  const int64_t micro_batch = MicroBatchSize(task.config, shape);
  const int64_t passes = std::ssize(own.micro_batches);
  int64_t share = 0;  // The samples that this rank computes, with its fillers.
  for (const SampleRange& range : own.micro_batches) share += range.samples;
  const std::vector<BlockCost> costs =
      MeasureBlocks(task, {job.device.is_cpu() ? job.device : MetaGpu(), job.precision});

  std::string text = absl::StrFormat(
      "Rank 0, over %d steps of %d samples. A step's FLOPs are three times those of its forward pass%s.\n\n%-44s %14s "
      "%10s %11s %11s %11s %11s %11s\n",
      steps, share, task.config.train().freeze().empty() ? "" : ", less what train.freeze saves", "Block", "Parameters",
      "GFLOP", "Forward ms", "Backward ms", "Keeps", "Operations", "Moves");
  const auto add_row = [&](const std::string& name, const std::string& key, int64_t parameters, double flops,
                           double bytes) {
    const Traffic forward = TrafficOf(timeline, "forward" + key);
    const Traffic backward = TrafficOf(timeline, "backward" + key);
    absl::StrAppendFormat(&text, "%-44s %14s %10.4g %11.2f %11.2f %11s %11s %11s\n", name, WithCommas(parameters),
                          flops / 1e9, 1e3 * seconds["forward" + key], 1e3 * seconds["backward" + key],
                          FormatBytes(std::llround(bytes)), WithCommas(forward.operations + backward.operations),
                          FormatBytes(forward.bytes + backward.bytes));
  };
  double all_flops = 0;
  double all_bytes = 0;
  for (auto cost = costs.begin(); const Block& block : task.network.blocks()) {
    int64_t parameters = 0;
    for (const NamedParameter& named : block.parameters) parameters += named.parameter->size();
    const double flops =
        cost->step_factor * (cost->flops.At(share) + cost->flops.fixed * static_cast<double>(passes - 1));
    const double bytes = (cost++)->kept_bytes.At(micro_batch);
    add_row(block.name, " " + block.name, parameters, flops, bytes);
    all_flops += flops;
    all_bytes += bytes;
  }
  add_row("total", "", task.network.ParameterCount(), all_flops, all_bytes);

  const double step = seconds["step"];
  seconds["compute"] = step - seconds["data"] - seconds["encoders"] - seconds["communication"] - seconds["optimizer"];
  absl::StrAppendFormat(&text, "\nA step takes %.2f ms:\n", 1e3 * step);
  for (const char* kind : {"data", "encoders", "compute", "communication", "optimizer"})
    absl::StrAppendFormat(&text, "  %-14s %10.2f ms %4.0f%%\n", kind, 1e3 * seconds[kind], 100 * seconds[kind] / step);
  text += DescribeTraffic(timeline);
  const double rate = all_flops / shape.stages / step;
  const double peak = PeakOfProducts(job.device, job.precision);
  absl::StrAppendFormat(&text,
                        "%s\nPeak memory of the host: %s.\nModel FLOPs utilisation: %.0f%%, as %.1f GFLOP/s of the "
                        "%.1f that a large matrix product reaches here.\n",
                        Operators(timeline), FormatBytes(usage.ru_maxrss * 1024), 100 * rate / peak, rate / 1e9,
                        peak / 1e9);
  if (job.device.is_cuda()) absl::StrAppend(&text, "Peak memory of the GPU: ", FormatBytes(device_peak), ".\n");
  return text;
}

absl::Status WriteTrace(const Path& file, const Timeline& timeline) {
  nlohmann::json events = nlohmann::json::array();
  for (const auto& [kind, name, start_s, seconds] : timeline.entries())
    events.push_back({{"name", name.empty() ? kind : name},
                      {"cat", kind},
                      {"ph", "X"},
                      {"ts", 1e6 * start_s},
                      {"dur", 1e6 * seconds},
                      {"pid", 0},
                      {"tid", 0}});
  return WriteFileAtomically(file, nlohmann::json{{"traceEvents", events}}.dump());
}

}  // namespace dalle2
