#include "dalle2/kernels/modulation.h"

#include "ATen/record_function.h"
#include "dalle2/kernels/dispatch.h"
#include "dalle2/kernels/gpu/norms.h"
#include "dalle2/kernels/gpu/selection.h"
#include "dalle2/kernels/simd/threads.h"
#include "torch/csrc/autograd/custom_function.h"

namespace dalle2 {
namespace {

using torch::autograd::AutogradContext;

// One thread has all of a sample, so the sums over its tokens do not depend on the number of threads.
void ForSamples(const at::Tensor& like, const std::function<void(simd::Rows rows, int64_t sample)>& visit) {
  InShares(like.size(0), 1, [&](int64_t first, int64_t end) {
    for (int64_t sample = first; sample < end; ++sample) visit({like.size(1), like.size(2)}, sample);
  });
}

float* Of(const at::Tensor& x, int64_t sample) { return x.data_ptr<float>() + sample * x.stride(0); }

// NOLINTBEGIN(readability-identifier-naming): LibTorch's names.
struct Modulate : torch::autograd::Function<Modulate> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x, const at::Tensor& scale_shift,
                            double epsilon) {
    RECORD_FUNCTION("dalle2::ModulatedLayerNorm", PassesOver(x, 2));
    const at::Tensor gain = scale_shift.narrow(1, 0, x.size(2)) + 1;
    const at::Tensor means = at::empty({x.size(0), x.size(1)});
    const at::Tensor inverses = at::empty_like(means);
    at::Tensor y = at::empty(x.sizes());
    ForSamples(x, [&, standardize = CurrentRoutines().pointwise.standardize](simd::Rows rows, int64_t i) {
      standardize(rows, Of(x, i), Of(y, i), Of(gain, i), Of(scale_shift, i) + rows.width, epsilon, Of(means, i),
                  Of(inverses, i));
    });
    context->save_for_backward({x, gain, means, inverses});
    return y;
  }

  static Tensors backward(AutogradContext* context, const Tensors& gradients) {
    const Tensors saved = context->get_saved_variables();
    const at::Tensor& x = saved[0];
    const at::Tensor dy = gradients[0].contiguous();
    RECORD_FUNCTION("dalle2::ModulatedLayerNormBackward", PassesOver(dy, 3));
    const at::Tensor dx = at::empty(x.sizes());
    const at::Tensor d_scale_shift = at::empty({x.size(0), 2 * x.size(2)});
    ForSamples(x, [&, back = CurrentRoutines().pointwise.standardize_back](simd::Rows rows, int64_t i) {
      back(rows, Of(x, i), Of(dy, i), Of(dx, i), Of(saved[1], i), Of(saved[2], i), Of(saved[3], i),
           Of(d_scale_shift, i));
    });
    return {dx, d_scale_shift, {}};
  }
};

struct GatedSum : torch::autograd::Function<GatedSum> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& residual, const at::Tensor& y,
                            const at::Tensor& gate) {
    // Autocast would first copy y to fp32. The operator itself widens each element as it reads it.
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    context->save_for_backward({y, gate});
    return at::addcmul(residual, y, gate.unsqueeze(1));
  }

  static Tensors backward(AutogradContext* context, const Tensors& gradients) {
    const Tensors saved = context->get_saved_variables();
    const at::Tensor& y = saved[0];
    const at::Tensor& gate = saved[1];
    const at::Tensor d_sum = gradients[0].contiguous();
    at::Tensor dy = at::empty(y.sizes(), y.options());
    if (RoutinesFor(y) == nullptr || RoutinesFor(gate) == nullptr || RoutinesFor(d_sum) == nullptr)
      return {d_sum, at::mul_out(dy, d_sum, gate.unsqueeze(1)), (d_sum * y).sum(1)};
    RECORD_FUNCTION("dalle2::AddGatedBackward", PassesOver(y, 3));
    const at::Tensor dense_gate = gate.contiguous();
    const at::Tensor d_gate = at::zeros(gate.sizes());
    ForSamples(y, [&, back = CurrentRoutines().pointwise.scale_back](simd::Rows rows, int64_t i) {
      back(rows, Of(y, i), Of(d_sum, i), Of(dy, i), Of(dense_gate, i), Of(d_gate, i));
    });
    return {d_sum, dy, d_gate};
  }
};
// NOLINTEND(readability-identifier-naming)

}  // namespace

at::Tensor ModulatedLayerNorm(const at::Tensor& x, const at::Tensor& scale_shift, double epsilon) {
  if (gpu::Uses(gpu::kLayerNorm, x) && gpu::FitsRowNorm(x.size(2)))
    return gpu::LayerNorm(x, epsilon, {.scale_shift = scale_shift});
  if (RoutinesFor(x) != nullptr && RoutinesFor(scale_shift) != nullptr)
    return Modulate::apply(x.contiguous(), scale_shift.contiguous(), epsilon);
  const Tensors parts = scale_shift.unsqueeze(1).chunk(2, 2);
  return at::addcmul(parts[1], at::layer_norm(x, x.size(2), {}, {}, epsilon), parts[0] + 1);
}

at::Tensor AddGated(const at::Tensor& residual, const at::Tensor& y, const at::Tensor& gate) {
  if (WantsPlainForms()) return residual + gate.unsqueeze(1) * y;
  return GatedSum::apply(residual, y.contiguous(), gate);
}

}  // namespace dalle2
