#include "dalle2/kernels/rowwise.h"

#include <cmath>

#include "ATen/record_function.h"
#include "dalle2/kernels/dispatch.h"
#include "dalle2/kernels/gpu/norms.h"
#include "dalle2/kernels/gpu/pointwise.h"
#include "dalle2/kernels/gpu/random.h"
#include "dalle2/kernels/gpu/selection.h"
#include "dalle2/kernels/simd/threads.h"
#include "torch/csrc/autograd/custom_function.h"

namespace dalle2 {
namespace {

using torch::autograd::AutogradContext;

// Visits runs of the rows of `like`, with the first row of each.
void ForRows(const at::Tensor& like, const std::function<void(simd::Rows rows, int64_t first)>& visit) {
  const int64_t width = like.size(-1);
  InShares(like.numel() / width, 8192 / width, [&](int64_t first, int64_t end) { visit({end - first, width}, first); });
}

float* Row(const at::Tensor& x, int64_t row) { return x.data_ptr<float>() + row * x.size(-1); }

// NOLINTBEGIN(readability-identifier-naming): LibTorch's names.
template <bool Gelu>
struct Gate : torch::autograd::Function<Gate<Gelu>> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x) {
    RECORD_FUNCTION("dalle2::Gated", PassesOver(x.chunk(2, -1)[0], 3));
    context->save_for_backward({x});
    at::DimVector shape(x.sizes());
    shape.back() /= 2;
    at::Tensor y = at::empty(shape);
    ForRows(y, [&, gate = CurrentRoutines().pointwise.gate](simd::Rows rows, int64_t first) {
      gate(rows, Gelu, Row(x, first), Row(y, first));
    });
    return y;
  }

  static Tensors backward(AutogradContext* context, const Tensors& gradients) {
    const at::Tensor x = context->get_saved_variables()[0];
    const at::Tensor dy = gradients[0].contiguous();
    const at::Tensor dx = at::empty(x.sizes());
    RECORD_FUNCTION("dalle2::GatedBackward", PassesOver(dy, 5));
    ForRows(dy, [&, back = CurrentRoutines().pointwise.gate_back](simd::Rows rows, int64_t first) {
      back(rows, Gelu, Row(x, first), Row(dy, first), Row(dx, first));
    });
    return {dx};
  }
};

// ATen's backward is fast already.
struct Standardize : torch::autograd::Function<Standardize> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x, const at::Tensor& gain,
                            const std::optional<at::Tensor>& bias, double epsilon) {
    RECORD_FUNCTION("dalle2::LayerNormalize", PassesOver(x, 2));
    at::Tensor y = at::empty(x.sizes());
    const at::Tensor means = at::empty({x.numel() / x.size(-1), 1});
    const at::Tensor inverses = at::empty_like(means);
    ForRows(y, [&, standardize = CurrentRoutines().pointwise.standardize](simd::Rows rows, int64_t first) {
      standardize(rows, Row(x, first), Row(y, first), Row(gain, 0), bias ? Row(*bias, 0) : nullptr, epsilon,
                  Row(means, first), Row(inverses, first));
    });
    context->save_for_backward({x, means, inverses, gain, bias.value_or(at::Tensor())});
    return y;
  }

  static Tensors backward(AutogradContext* context, const Tensors& gradients) {
    const Tensors saved = context->get_saved_variables();
    const auto [dx, of_gain, of_bias] =
        at::native_layer_norm_backward(gradients[0].contiguous(), saved[0], saved[0].size(-1), saved[1], saved[2],
                                       saved[3], saved[4], {true, true, saved[4].defined()});
    return {dx, of_gain, of_bias, {}};
  }
};

struct UnitLength : torch::autograd::Function<UnitLength> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x) {
    RECORD_FUNCTION("dalle2::L2Normalize", PassesOver(x, 2));
    context->save_for_backward({x});
    at::Tensor y = at::empty(x.sizes());
    ForRows(y, [&, normalize = CurrentRoutines().pointwise.normalize](simd::Rows rows, int64_t first) {
      normalize(rows, Row(x, first), Row(y, first));
    });
    return y;
  }

  static Tensors backward(AutogradContext* context, const Tensors& gradients) {
    const at::Tensor x = context->get_saved_variables()[0];
    const at::Tensor dy = gradients[0].contiguous();
    const at::Tensor dx = at::empty(x.sizes());
    RECORD_FUNCTION("dalle2::L2NormalizeBackward", PassesOver(dy, 3));
    ForRows(dy, [&, back = CurrentRoutines().pointwise.normalize_back](simd::Rows rows, int64_t first) {
      back(rows, Row(x, first), Row(dy, first), Row(dx, first));
    });
    return {dx};
  }
};
// NOLINTEND(readability-identifier-naming)

bool NormRunsOnGpu(gpu::Kernel kernel, const at::Tensor& x) {
  return gpu::Uses(kernel, x) && gpu::FitsRowNorm(x.size(-1));
}

}  // namespace

at::Tensor Gated(const at::Tensor& x, Activation activation) {
  const bool gelu = activation == Activation::kGelu;
  if (gpu::Uses(gpu::kGated, x)) return gpu::Gated(x, gelu);
  if (RoutinesFor(x) != nullptr) return gelu ? Gate<true>::apply(x.contiguous()) : Gate<false>::apply(x.contiguous());
  const Tensors halves = x.chunk(2, -1);
  return halves[0] * (gelu ? at::gelu(halves[1]) : at::silu(halves[1]));
}

at::Tensor LayerNormalize(const at::Tensor& x, const at::Tensor& gain, const at::Tensor& bias, double epsilon,
                          const at::Tensor& residual) {
  if (NormRunsOnGpu(gpu::kLayerNorm, x))
    return gpu::LayerNorm(x, epsilon, {.gain = gain, .bias = bias, .residual = residual});
  if (residual.defined()) return residual + LayerNormalize(x, gain, bias, epsilon);
  // On a CPU, ATen sums the gradients of the gain and the bias in x's type. Over many rows, such a sum stalls.
  if (x.is_cpu() && at::isReducedFloatingType(x.scalar_type())) {
    const at::Tensor wide_bias = bias.defined() ? bias.to(at::kFloat) : bias;
    return LayerNormalize(x.to(at::kFloat), gain.to(at::kFloat), wide_bias, epsilon).to(x.scalar_type());
  }
  if (RoutinesFor(x) == nullptr || RoutinesFor(gain) == nullptr || gain.numel() != x.size(-1))
    return at::layer_norm(x, x.size(-1), gain, bias, epsilon);
  return Standardize::apply(x.contiguous(), gain.contiguous(),
                            bias.defined() ? std::optional(bias.contiguous()) : std::nullopt, epsilon);
}

at::Tensor GatedLayerNormalize(const at::Tensor& x, const at::Tensor& gain, double epsilon, const Rng& rng,
                               double dropout) {
  if (!gpu::Uses(gpu::kLayerNorm, x) || !gpu::FitsRowNorm(x.size(-1) / 2))
    return rng.Dropout(LayerNormalize(Gated(x, Activation::kSilu), gain, {}, epsilon), dropout);
  return gpu::GatedLayerNorm(x, gain, epsilon, gpu::MaskOf({rng.key(), rng.first_sample()}, rng.drops() ? dropout : 0));
}

at::Tensor L2Normalize(const at::Tensor& x) {
  if (NormRunsOnGpu(gpu::kUnitNorm, x)) return gpu::UnitNorm(x, x.scalar_type(), {});
  if (RoutinesFor(x) != nullptr) return UnitLength::apply(x.contiguous());
  // In fp32, where the floor is not zero.
  const at::Tensor wide = x.to(at::kFloat);
  return (wide / at::linalg_vector_norm(wide, 2, -1, /*keepdim=*/true).clamp_min(1e-12)).to(x.scalar_type());
}

at::Tensor UnitNormSilu(const at::Tensor& x, const at::Tensor& gain, const at::Tensor& scale_shift) {
  const double factor = std::sqrt(static_cast<double>(x.size(-1)));
  if (NormRunsOnGpu(gpu::kUnitNorm, x))
    return gpu::UnitNorm(x, gpu::ProductType(x),
                         {.gain = gain, .scale_shift = scale_shift, .factor = factor, .silu = true});
  const at::Tensor unit = L2Normalize(x);
  const at::Tensor slope = gain.flatten() * factor;
  if (!scale_shift.defined()) return at::silu(unit * slope);
  const Tensors parts = scale_shift.unsqueeze(1).chunk(2, 2);
  return at::silu(at::addcmul(parts[1], unit, slope * (parts[0] + 1)));
}

}  // namespace dalle2
