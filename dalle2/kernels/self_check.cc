#include "dalle2/kernels/self_check.h"

#include "ATen/CPUGeneratorImpl.h"
#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_format.h"
#include "dalle2/base/rng.h"
#include "dalle2/kernels/attention.h"
#include "dalle2/kernels/gpu/updates.h"
#include "dalle2/kernels/group_norm.h"
#include "dalle2/kernels/modulation.h"
#include "dalle2/kernels/positions.h"
#include "dalle2/kernels/rowwise.h"
#include "dalle2/kernels/softmax.h"
#include "dalle2/kernels/sparse_attention.h"

namespace dalle2 {
namespace {

// One run of a check. The kernel's and the plain form's get the same numbers: the kernel's in `type`, and the plain
// form's in fp32.
class Trial {
 public:
  Trial(at::Device device, at::ScalarType type, bool plain) : device_(device), type_(type), plain_(plain) {}

  Rng rng() const { return Rng(1, device_).ForSamples(5, 3).WithDropout(); }

  at::Tensor Floats(at::IntArrayRef shape) { return ToDevice(at::randn(shape, generator_), device_); }
  at::Tensor Values(at::IntArrayRef shape) { return Floats(shape).to(type_).to(plain_ ? at::kFloat : type_); }

  // The gradients of these two are results too.
  at::Tensor Parameter(at::IntArrayRef shape) { return inputs_.emplace_back(Floats(shape).requires_grad_()); }
  at::Tensor Input(at::IntArrayRef shape) { return inputs_.emplace_back(Values(shape).requires_grad_()); }

  void AddResult(const at::Tensor& output) {
    results_.push_back(output.detach());
    if (inputs_.empty()) return;
    const at::Tensor gradient = Values(output.sizes()).to(output.scalar_type());
    for (const at::Tensor& found : torch::autograd::grad({output}, inputs_, {gradient})) results_.push_back(found);
    inputs_.clear();
  }

  const Tensors& results() const { return results_; }

 private:
  at::Device device_;
  at::ScalarType type_;
  bool plain_;
  at::Generator generator_ = at::detail::createCPUGenerator(1);
  Tensors inputs_;
  Tensors results_;
};

// The first shape is one launch on whole packs, and the second is two launches on odd ones.
void TryGroupNorm(Trial& trial) {
  for (const auto& [batch, channels, side] : {std::tuple{3, 32, 7}, {1, 26, 53}}) {
    const at::Tensor x = trial.Input({batch, channels, side, side});
    const at::Tensor gain = trial.Parameter({channels});
    const at::Tensor bias = trial.Parameter({channels});
    const GroupNormExtras extras = {trial.Parameter({channels}), trial.Input({batch, 2 * channels}),
                                    trial.Input(x.sizes())};
    trial.AddResult(GroupNormSilu(x, 2, 1e-5, gain, bias, extras));
  }
}

// A row of the first width lies within a warp, and one of the second spans several.
constexpr std::array<int64_t, 2> kWidths = {64, 515};

void TryLayerNorm(Trial& trial) {
  for (const int64_t width : kWidths) {
    const at::Tensor x = trial.Input({2, 19, width});
    const at::Tensor gain = trial.Parameter({width});
    const at::Tensor bias = trial.Parameter({width});
    trial.AddResult(LayerNormalize(x, gain, bias, 1e-5, trial.Input(x.sizes())));
    const at::Tensor halves = trial.Input({3, 7, 2 * width});
    trial.AddResult(GatedLayerNormalize(halves, trial.Parameter({width}), 1e-5, trial.rng(), /*dropout=*/0.25));
    trial.AddResult(ModulatedLayerNorm(trial.Input(x.sizes()), trial.Parameter({2, 2 * width}), 1e-6));
  }
}

void TryUnitNorm(Trial& trial) {
  for (const int64_t width : kWidths) {
    const at::Tensor x = trial.Input({2, 19, width});
    const at::Tensor gain = trial.Parameter({width});
    trial.AddResult(UnitNormSilu(x, gain, trial.Input({2, 2 * width})));
  }
  trial.AddResult(L2Normalize(trial.Input({2, 5, 3, 16}).transpose(1, 2)));
}

void TryGated(Trial& trial) {
  trial.AddResult(Gated(trial.Input({9, 2 * kWidths[0]}), Activation::kSilu));
  trial.AddResult(Gated(trial.Input({9, 2 * kWidths[1]}), Activation::kGelu));
}

void TryRotary(Trial& trial) {
  const at::Tensor angles = trial.Floats({7, 10});
  trial.AddResult(Rotate(trial.Input({2, 7, 3, 32}).transpose(1, 2), angles.cos(), angles.sin()));
}

void TryTokenShift(Trial& trial) { trial.AddResult(ShiftTokens(trial.Input({2, 4 + 15, 48}), 4, 4)); }

// LibTorch has a fused kernel for each range of head sizes. This is the size that models have by default.
constexpr int64_t kHeadSize = 64;

void TryAttention(Trial& trial, double dropout) {
  const at::Tensor q = trial.Input({3, 2, 10, kHeadSize});
  const at::Tensor k = trial.Input({3, 11, kHeadSize});
  const at::Tensor v = trial.Input({3, 11, kHeadSize});
  trial.AddResult(AttendWithBias(q, k, v, trial.Input({2, 10, 11}), 0.125, trial.rng(), dropout));
}

void TrySoftmax(Trial& trial) {
  for (const int64_t width : kWidths) trial.AddResult(Softmax(trial.Input({9, width}), 1));
  TryAttention(trial, /*dropout=*/0.25);
}

void TryBiasedAttention(Trial& trial) {
  TryAttention(trial, /*dropout=*/0);
  // More tokens than a tile of the fused kernel has. Each sees the prefix, and the earlier ones of its own parity.
  constexpr int64_t kPrefix = 5;
  constexpr int64_t kTokens = 141;
  SparseAttention::Groups groups(2);
  for (int64_t token = kPrefix; token < kTokens; ++token) groups[token % 2].push_back(token);
  const SparseAttention pattern(kTokens, kPrefix, groups, [](int64_t q, int64_t k) { return q % 2 == k % 2; });
  const Tensors qkv = trial.Input({3, 1, 2, kTokens, kHeadSize}).unbind();
  trial.AddResult(pattern.Attend(qkv[0], qkv[1], qkv[2]));
}

void TryCrossEntropy(Trial& trial) {
  const at::Tensor logits = trial.Input({3, 2501});
  trial.AddResult(CrossEntropy(logits, trial.rng().Integers(logits.size(1))));
}

void TryNoise(Trial& trial) {
  trial.AddResult(trial.rng().Uniform({1001}));
  trial.AddResult(trial.rng().Normal({1001}));
  trial.AddResult(trial.rng().DeviceUniform({1001}));
}

void TryDropout(Trial& trial) { trial.AddResult(trial.rng().Dropout(trial.Input({3, 1001}), 0.25)); }

void TryCopy(Trial& trial) {
  constexpr at::MemoryFormat kLast = at::MemoryFormat::ChannelsLast;
  const std::vector<int64_t> shape = {33, 10, 3, 3};
  const Tensors from = {trial.Values(shape).contiguous(kLast), trial.Floats(shape), trial.Values({77})};
  const Tensors to = {trial.Floats(shape), trial.Values(shape).contiguous(kLast), trial.Floats({77})};
  gpu::CopyEach(to, from);
  gpu::CopyEach(to, from, gpu::Write::kAdd);
  for (const at::Tensor& tensor : to) trial.AddResult(tensor);
}

void TryAdamW(Trial& trial) {
  const at::Tensor copy = trial.Values({33, 10, 3, 3}).contiguous(at::MemoryFormat::ChannelsLast);
  const auto floats = [&] { return trial.Floats({copy.numel()}); };
  const gpu::FusedAdamW::Span span = {floats(), floats(), floats(), floats().square() + 0.1, floats(), copy, true};
  const auto scalar = [&](double value) { return at::full({}, value, span.weights.options()); };
  const gpu::FusedAdamW::Step step = {0.5, 0.9, 0.99, 0.2, 1e-8, 0.75, scalar(0), scalar(2), scalar(3)};
  if (gpu::Uses(gpu::kAdamW, copy)) {
    gpu::FusedAdamW({span}).Run(step);
  } else {
    at::_fused_adamw_({span.weights}, {span.gradients}, {span.first_moments}, {span.second_moments}, {}, {step.updates},
                      step.lr, step.beta1, step.beta2, step.weight_decay, step.epsilon, /*amsgrad=*/false,
                      /*maximize=*/false, step.divisor, step.skipped);
    span.averages.lerp_(span.weights, 1 - step.ema_decay);
    copy.copy_(span.weights.view(copy.sizes()));
  }
  for (const at::Tensor& tensor : {span.weights, span.first_moments, span.second_moments, span.averages, copy})
    trial.AddResult(tensor);
}

// In the order of gpu::Kernel.
constexpr std::array<void (*)(Trial&), gpu::kKernelCount> kTrials = {
    TryGroupNorm,    TryLayerNorm, TryUnitNorm, TryGated, TryRotary, TryTokenShift,     TrySoftmax,
    TryCrossEntropy, TryNoise,     TryDropout,  TryAdamW, TryCopy,   TryBiasedAttention};

// Of the largest difference, relative to a result's largest value. Attention's products round several times, in TF32
// if that is allowed.
double Tolerance(gpu::Kernel kernel, at::ScalarType type) {
  if (type == at::kBFloat16) return kernel == gpu::kSoftmax || kernel == gpu::kBiasedAttention ? 4e-2 : 1.6e-2;
  if (kernel == gpu::kSoftmax || kernel == gpu::kBiasedAttention) return 1e-2;
  return type == at::kHalf ? 2e-3 : 1e-4;
}

double LargestDifference(const Tensors& found, const Tensors& wanted) {
  Tensors errors;
  errors.reserve(wanted.size());
  for (size_t i = 0; i < wanted.size(); ++i)
    errors.push_back((found.at(i) - wanted[i]).abs().max() / wanted[i].abs().max());
  return at::stack(errors).to(at::kDouble).max().item<double>();
}

// After some faults, such as a bad address, CUDA refuses every call until the process ends.
bool StillWorks(at::Device device) {
  try {
    at::ones({}, device).item<float>();
    return true;
  } catch (const c10::Error&) {
    return false;
  }
}

}  // namespace

std::string FaultOf(gpu::Kernel kernel, at::Device device, at::ScalarType type) {
  const at::AutoGradMode with_gradients(true);
  // Autograd's own thread would get a cuBLAS workspace, which is never freed.
  c10::AutogradState& autograd = c10::AutogradState::get_tls_state();
  const absl::Cleanup restore_autograd = [before = autograd] { c10::AutogradState::set_tls_state(before); };
  autograd.set_multithreading_enabled(false);
  const absl::Cleanup restore_kernels = [before = gpu::EnableOnly({})] { gpu::EnableOnly(before); };
  Trial fused(device, type, /*plain=*/false);
  Trial plain(device, type, /*plain=*/true);
  kTrials[kernel](plain);
  gpu::EnableOnly(gpu::KernelSet().set(kernel));
  double error = 0;
  try {
    kTrials[kernel](fused);
    error = LargestDifference(fused.results(), plain.results());
  } catch (const c10::Error& failure) {
    const std::string_view text = failure.what_without_backtrace();
    const std::string fault = absl::StrFormat("could not run (%s)", text.substr(0, text.find('\n')));
    TORCH_CHECK(StillWorks(device), "The GPU kernel for ", gpu::kKernelNames[kernel], " ", fault,
                ", and has left the GPU unusable to this process. Set train.kernels=plain.");
    return fault;
  }
  if (error <= Tolerance(kernel, type)) return "";
  return absl::StrFormat("differs from its plain form by %.2g of the largest value, in %s", error,
                         c10::getDtypeNames(type).first);
}

std::map<gpu::Kernel, std::string> CheckKernels(at::Device device, at::ScalarType precision) {
  std::map<gpu::Kernel, std::string> faults;
  for (int number = 0; number < gpu::kKernelCount; ++number) {
    const auto kernel = static_cast<gpu::Kernel>(number);
    std::string fault = FaultOf(kernel, device, at::kFloat);
    if (fault.empty() && precision != at::kFloat) fault = FaultOf(kernel, device, precision);
    if (!fault.empty()) faults[kernel] = fault;
  }
  return faults;
}

}  // namespace dalle2
