#include "dalle2/kernels/gpu/random.h"

#include "dalle2/kernels/gpu/call.h"

namespace dalle2::gpu {
namespace {

// `kernel` has all but its arrays.
at::Tensor RunDropout(const at::Tensor& x, Dropout kernel) {
  at::Tensor y = at::empty(x.sizes(), x.options());
  Call call(x.device());
  kernel.x = call.Contiguous(x);
  kernel.y = call.Dense(y);
  call.LaunchOverPacks(kernel, kernel.samples, kernel.elements);
  return y;
}

// NOLINTBEGIN(readability-identifier-naming): LibTorch's names.
struct DropoutFunction : torch::autograd::Function<DropoutFunction> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x, const Dropout& kernel) {
    SaveSettings(context, kernel);
    return RunDropout(x, kernel);
  }

  static Tensors backward(AutogradContext* context, const Tensors& gradients) {
    return {RunDropout(gradients[0], SavedSettings<Dropout>(context)), {}};
  }
};
// NOLINTEND(readability-identifier-naming)

}  // namespace

at::Tensor MakeNoise(Distribution distribution, const RandomStream& stream, int64_t samples, int64_t elements,
                     at::Device device) {
  at::Tensor y = at::empty({samples, elements}, at::TensorOptions(device).dtype(at::kFloat));
  if (y.numel() == 0) return y;
  Call call(device);
  call.LaunchOverPacks(Noise{call.Dense(y), samples, elements, stream, distribution}, samples, elements);
  return y;
}

DropoutMask MaskOf(const RandomStream& stream, double drop_probability) {
  return {stream, static_cast<int64_t>((drop_probability - 0.5) * 0x1p32), static_cast<float>(1 - drop_probability)};
}

at::Tensor Drop(const at::Tensor& x, int64_t samples, const DropoutMask& mask) {
  TORCH_CHECK(x.numel() % samples == 0);
  return DropoutFunction::apply(x, Dropout{.samples = samples, .elements = x.numel() / samples, .mask = mask});
}

}  // namespace dalle2::gpu
