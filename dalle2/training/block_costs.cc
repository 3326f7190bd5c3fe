#include "dalle2/training/block_costs.h"

#include <sys/mman.h>

#include <array>
#include <atomic>

#include "ATen/record_function.h"
#include "absl/cleanup/cleanup.h"
#include "c10/util/ThreadLocalDebugInfo.h"
#include "dalle2/kernels/dispatch.h"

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
  const std::string_view name = call.name();
  const auto input = [&](size_t index) { return call.inputs()[index].toTensor(); };
  const auto product = [](int64_t a, int64_t b) { return 2 * static_cast<double>(a) * static_cast<double>(b); };
  if (name == "aten::mm" || name == "aten::bmm") counted_flops += product(input(0).numel(), input(1).size(-1));
  if (name == "aten::addmm" || name == "aten::baddbmm" || name == "aten::baddbmm_")
    counted_flops += product(input(1).numel(), input(2).size(-1));
  if (name == "aten::_scaled_dot_product_flash_attention_for_cpu")
    counted_flops += 2 * product(input(0).numel(), input(1).size(-2));
  if (name == "aten::convolution") {
    const int64_t stride = call.inputs()[3].toIntList()[0];
    counted_flops += product(input(0).numel() / input(0).size(1) / stride / stride, input(1).numel());
  }
  return nullptr;
}

// Flops, kept bytes and output bytes.
std::vector<std::array<double, 3>> Probe(const Task& task, int64_t samples) {
  // First, for LibTorch warns of memory that is freed while counting and was allocated before.
  const auto live = std::make_shared<LiveBytes>();
  const c10::DebugInfoGuard counting(c10::DebugInfoKind::PROFILER_STATE, live);
  const Rng rng = Rng(0).ForSamples(0, samples);
  const Network& network = task.network;
  TensorMap values = task.objective
                         ->Prepare(task.blank_batch(samples), rng, 0,
                                   [&](const TensorMap& inputs) { return Infer(network, inputs, rng, {}); })
                         .inputs;

  const at::CallbackHandle handle =
      at::addThreadLocalCallback(at::RecordFunctionCallback(CountFlops).needsInputs(true));
  const absl::Cleanup remove = [handle] { at::removeCallback(handle); };
  std::vector<std::array<double, 3>> results;
  for (size_t i = 0; i < network.blocks().size(); ++i) {
    const Block& block = network.blocks()[i];
    const Tensors inputs = network.TakeInputs(i, values);
    const int64_t before = live->bytes;
    counted_flops = 0;
    const Tensors outputs = block.forward(inputs, rng.WithDropout());
    std::array<double, 3>& result =
        results.emplace_back(std::array{counted_flops, static_cast<double>(live->bytes - before), 0.0});
    for (size_t j = 0; j < outputs.size(); ++j) {
      result[2] += static_cast<double>(outputs[j].nbytes());
      values[block.writes[j]] = outputs[j].detach().requires_grad_(outputs[j].is_floating_point());
    }
  }
  return results;
}

}  // namespace

std::vector<BlockCost> MeasureBlocks(const Task& task) {
  const std::vector<NamedParameter> parameters = task.network.Parameters();
  size_t bytes = 4;
  for (const NamedParameter& named : parameters) bytes = std::max<size_t>(bytes, 4 * named.parameter->size());
  void* zeros = mmap(nullptr, bytes, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (zeros == MAP_FAILED) throw std::bad_alloc();
  const absl::Cleanup unbind = [&] {
    for (const NamedParameter& named : parameters) named.parameter->value = at::Tensor();
    munmap(zeros, bytes);
  };
  for (const NamedParameter& named : parameters)
    named.parameter->value = at::from_blob(zeros, named.parameter->shape).requires_grad_();
  const auto probe = [&](int64_t samples) {
    std::vector<std::array<double, 3>> results = Probe(task, samples);
    const IsaLimit plain(simd::Isa::kNone);
    for (auto result = results.begin(); const std::array<double, 3>& counted : Probe(task, samples))
      (*result++)[0] = counted[0];
    return results;
  };
  const std::vector<std::array<double, 3>> one = probe(1);
  const std::vector<std::array<double, 3>> two = probe(2);
  std::vector<BlockCost> costs;
  for (size_t i = 0; i < one.size(); ++i) {
    const auto growth = [&](size_t kind) {
      return Growth{2 * one[i][kind] - two[i][kind], two[i][kind] - one[i][kind]};
    };
    costs.push_back({growth(0), growth(1), growth(2)});
  }
  return costs;
}

std::vector<BlockRange> CutStages(const std::vector<BlockCost>& costs, int stages, int64_t micro_batch) {
  // Moving a byte takes about as long as this many operations.
  constexpr double kFlopsPerByte = 20;
  std::vector<double> times(costs.size());
  std::ranges::transform(costs, times.begin(), [&](const BlockCost& cost) {
    return cost.flops.At(micro_batch) + kFlopsPerByte * cost.kept_bytes.At(micro_batch);
  });
  return BalanceStages(times, stages);
}

}  // namespace dalle2
