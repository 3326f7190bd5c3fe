#include "dalle2/training/block_costs.h"

#include <sys/mman.h>

#include <atomic>

#include "ATen/record_function.h"
#include "absl/cleanup/cleanup.h"
#include "c10/util/ThreadLocalDebugInfo.h"
#include "dalle2/kernels/dispatch.h"
#include "dalle2/meta/meta_gpu.h"
#include "dalle2/nn/autocast.h"
#include "dalle2/training/fine_tuning.h"

namespace dalle2 {
namespace {

// LibTorch's allocator reports to it.
struct LiveBytes : c10::MemoryReportingInfoBase {
  void reportMemoryUsage(void* /*pointer*/, int64_t change, size_t /*allocated*/, size_t /*reserved*/,
                         c10::Device /*device*/) override {
    bytes += change;
  }
  bool memoryProfilingEnabled() const override { return true; }

  std::atomic<int64_t> bytes = 0;
};

thread_local double counted_flops = 0;

std::unique_ptr<at::ObserverContext> CountFlops(const at::RecordFunction& call) {
  if (*call.overload_name() != '\0') return nullptr;  // Each product calls its own out= form.
  const std::string_view name = call.name();
  const auto input = [&](size_t index) { return call.inputs()[index].toTensor(); };
  const auto product = [](int64_t a, int64_t b) { return 2 * static_cast<double>(a) * static_cast<double>(b); };
  if (name == "aten::mm" || name == "aten::bmm") counted_flops += product(input(0).numel(), input(1).size(-1));
  if (name == "aten::addmm" || name == "aten::baddbmm" || name == "aten::baddbmm_")
    counted_flops += product(input(1).numel(), input(2).size(-1));
  if (name == "aten::scaled_dot_product_attention") counted_flops += 2 * product(input(0).numel(), input(1).size(-2));
  if (name == "aten::convolution") {
    const int64_t stride = call.inputs()[3].toIntList()[0];
    counted_flops += product(input(0).numel() / input(0).size(1) / stride / stride, input(1).numel());
  }
  return nullptr;
}

// One block's, for one number of samples.
struct Counts {
  double flops;
  double kept_bytes;
  double output_bytes = 0;
};

bool IsReadInBackward(const Network& network, const Freezing& freezing, const std::string& value) {
  for (size_t i = 0; i < network.blocks().size(); ++i) {
    if (freezing.RunsBackward(i) && std::ranges::count(network.blocks()[i].reads, value) > 0) return true;
  }
  return false;
}

// It takes a weight's share of the FLOPs to be its share of the block's parameters.
double StepFactor(const Network& network, const Freezing& freezing, size_t block) {
  if (!freezing.RunsBackward(block)) return 1;
  int64_t all = 0;
  int64_t frozen = 0;
  for (const auto& [name, parameter] : network.blocks()[block].parameters) {
    all += parameter->size();
    if (freezing.IsFrozen(name)) frozen += parameter->size();
  }
  return frozen == 0 ? 3 : 3 - static_cast<double>(frozen) / static_cast<double>(all);
}

std::vector<Counts> RunBlocks(const Task& task, const Freezing& freezing, const Executor::Options& options,
                              int64_t samples) {
  // First, for LibTorch warns of memory that is freed while counting and was allocated before.
  const auto on_host = std::make_shared<LiveBytes>();
  std::optional<c10::DebugInfoGuard> counting;
  if (options.device.is_cpu()) counting.emplace(c10::DebugInfoKind::PROFILER_STATE, on_host);
  const MetaMemory on_device;
  const auto live_bytes = [&] { return static_cast<double>(on_host->bytes + on_device.allocator().allocated_bytes()); };

  const Rng rng = Rng(0, options.device).ForSamples(0, samples);
  const Network& network = task.network;
  const InferFn infer = [&](const TensorMap& inputs) { return Infer(network, inputs, rng, options); };
  TensorMap values = task.objective->Prepare(ToDevice(task.blank_batch(samples), options.device), rng, 0, infer).inputs;

  const at::CallbackHandle handle =
      at::addThreadLocalCallback(at::RecordFunctionCallback(CountFlops).needsInputs(true));
  const absl::Cleanup remove = [handle] { at::removeCallback(handle); };
  const AutocastScope autocast(options.device, options.precision);
  std::vector<Counts> results;
  for (size_t i = 0; i < network.blocks().size(); ++i) {
    const Block& block = network.blocks()[i];
    const Tensors inputs = network.TakeInputs(i, values);
    const double before = live_bytes();
    counted_flops = 0;
    const Tensors outputs = block.forward(inputs, rng.WithDropout());
    Counts& counts = results.emplace_back(Counts{counted_flops, live_bytes() - before});
    const bool runs_backward = freezing.RunsBackward(i);
    if (!runs_backward) counts.kept_bytes = 0;
    for (size_t j = 0; j < outputs.size(); ++j) {
      const auto bytes = static_cast<double>(outputs[j].nbytes());
      counts.output_bytes += bytes;
      if (!runs_backward && IsReadInBackward(network, freezing, block.writes[j])) counts.kept_bytes += bytes;
      values[block.writes[j]] = outputs[j].detach().requires_grad_(runs_backward && outputs[j].is_floating_point());
    }
  }
  return results;
}

// Read-only pages that were never written, which the kernel shares.
at::Tensor UnbackedZeros(at::IntArrayRef shape) {
  const size_t bytes = 4 * std::max<int64_t>(c10::multiply_integers(shape), 1);
  void* zeros = mmap(nullptr, bytes, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (zeros == MAP_FAILED) throw std::bad_alloc();
  return at::from_blob(zeros, shape, [bytes](void* start) { munmap(start, bytes); }, at::kFloat);
}

std::vector<BlockCost> Measure(const Task& original, const Executor::Options& options) {
  const MetaMemory not_the_callers;
  const Task task = original.remake(options.device);
  const Freezing freezing = FreezingOf(task.config, task.network);
  for (const auto& [name, parameter] : task.network.Parameters()) {
    parameter->value =
        options.device.is_cpu() ? UnbackedZeros(parameter->shape) : at::empty(parameter->shape, options.device);
    parameter->value.requires_grad_(!freezing.IsFrozen(name));
  }
  const std::vector<Counts> one = RunBlocks(task, freezing, options, 1);
  const std::vector<Counts> two = RunBlocks(task, freezing, options, 2);
  std::vector<BlockCost> costs;
  for (size_t i = 0; i < one.size(); ++i) {
    const auto growth = [&](double Counts::* kind) {
      return Growth{2 * one[i].*kind - two[i].*kind, two[i].*kind - one[i].*kind};
    };
    costs.push_back({growth(&Counts::flops), growth(&Counts::kept_bytes), growth(&Counts::output_bytes),
                     freezing.RunsBackward(i), StepFactor(task.network, freezing, i)});
  }
  return costs;
}

}  // namespace

std::vector<BlockCost> MeasureBlocks(const Task& task, const Executor::Options& options) {
  std::vector<BlockCost> costs = Measure(task, options);
  const IsaLimit plain_forms(simd::Isa::kNone);
  const std::vector<BlockCost> plain = Measure(task, {MetaGpu()});
  for (size_t i = 0; i < costs.size(); ++i) costs[i].flops = plain[i].flops;
  return costs;
}

std::vector<BlockRange> CutStages(const std::vector<BlockCost>& costs, int stages, int64_t micro_batch) {
  // Moving a byte takes about as long as this many operations.
  constexpr double kFlopsPerByte = 20;
  std::vector<double> times(costs.size());
  std::ranges::transform(costs, times.begin(), [&](const BlockCost& cost) {
    return cost.step_factor / 3 * cost.flops.At(micro_batch) + kFlopsPerByte * cost.kept_bytes.At(micro_batch);
  });
  return BalanceStages(times, stages);
}

}  // namespace dalle2
