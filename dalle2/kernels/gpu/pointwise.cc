#include "dalle2/kernels/gpu/pointwise.h"

#include "dalle2/kernels/gpu/call.h"

namespace dalle2::gpu {
namespace {

at::Tensor RotateInto(const at::Tensor& y, const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin,
                      bool transposed) {
  at::DimVector angles(x.sizes());
  angles.back() = cos.size(-1);
  const int64_t width = x.size(-1);
  const int64_t rows = x.numel() / width;
  Call call(x.device());
  const Rotary kernel = {call.Strided(x),
                         call.Strided(cos.expand(angles)),
                         call.Strided(sin.expand(angles)),
                         call.Strided(y),
                         rows,
                         width,
                         cos.size(-1),
                         transposed};
  call.LaunchOverPacks(kernel, rows, width);
  return y;
}

struct ShiftSettings {
  int64_t text;
  int64_t side;
};

at::Tensor Shift(const at::Tensor& x, const ShiftSettings& settings, bool transposed) {
  at::Tensor y = at::empty(x.sizes(), x.options());
  Call call(x.device());
  const TokenShift kernel = {call.Contiguous(x), call.Dense(y), x.size(0),     x.size(1),
                             x.size(2) / 4,      settings.text, settings.side, transposed};
  call.LaunchOverPacks(kernel, 4 * kernel.samples * kernel.tokens, kernel.quarter);
  return y;
}

// NOLINTBEGIN(readability-identifier-naming): LibTorch's names.
struct GatedFunction : torch::autograd::Function<GatedFunction> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x, bool gelu) {
    context->save_for_backward({x});
    context->saved_data["gelu"] = gelu;
    at::DimVector shape(x.sizes());
    shape.back() /= 2;
    at::Tensor y = at::empty(shape, x.options());
    Call call(x.device());
    const GatedForward kernel = {call.Contiguous(x), call.Dense(y), y.numel() / y.size(-1), y.size(-1), gelu};
    call.LaunchOverPacks(kernel, kernel.rows, kernel.width);
    return y;
  }

  static Tensors backward(AutogradContext* context, const Tensors& gradients) {
    const at::Tensor x = context->get_saved_variables()[0];
    const at::Tensor& dy = gradients[0];
    const at::Tensor dx = at::empty(x.sizes(), x.options());
    Call call(x.device());
    const GatedBackward kernel = {call.Contiguous(x),       call.Contiguous(dy), call.Dense(dx),
                                  dy.numel() / dy.size(-1), dy.size(-1),         context->saved_data["gelu"].toBool()};
    call.LaunchOverPacks(kernel, kernel.rows, kernel.width);
    return {dx, {}};
  }
};

struct RotateFunction : torch::autograd::Function<RotateFunction> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x, const at::Tensor& cos,
                            const at::Tensor& sin) {
    context->save_for_backward({cos, sin});
    // The gradient then passes through the views that made `x` without a copy.
    const bool keeps_layout = x.is_non_overlapping_and_dense() && HasRowMap(x);
    at::Tensor y = at::empty(x.sizes(), x.options());
    context->saved_data["strides"] = (keeps_layout ? x : y).strides();
    return RotateInto(y, x, cos, sin, /*transposed=*/false);
  }

  static Tensors backward(AutogradContext* context, const Tensors& gradients) {
    const Tensors angles = context->get_saved_variables();
    const at::Tensor& dy = gradients[0];
    const at::Tensor dx = at::empty_strided(dy.sizes(), context->saved_data["strides"].toIntVector(), dy.options());
    return {RotateInto(dx, dy, angles[0], angles[1], /*transposed=*/true), {}, {}};
  }
};

struct ShiftFunction : torch::autograd::Function<ShiftFunction> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x, const ShiftSettings& settings) {
    SaveSettings(context, settings);
    return Shift(x, settings, /*transposed=*/false);
  }

  static Tensors backward(AutogradContext* context, const Tensors& gradients) {
    return {Shift(gradients[0], SavedSettings<ShiftSettings>(context), /*transposed=*/true), {}};
  }
};
// NOLINTEND(readability-identifier-naming)

}  // namespace

at::Tensor Gated(const at::Tensor& x, bool gelu) {
  TORCH_CHECK(x.size(-1) % 2 == 0);
  return GatedFunction::apply(x, gelu);
}

at::Tensor Rotate(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin) {
  TORCH_CHECK(2 * cos.size(-1) <= x.size(-1) && !cos.requires_grad() && !sin.requires_grad());
  return RotateFunction::apply(x, cos, sin);
}

at::Tensor ShiftTokens(const at::Tensor& x, int64_t text, int64_t side) {
  TORCH_CHECK(x.dim() == 3 && x.size(2) % 4 == 0);
  return ShiftFunction::apply(x, ShiftSettings{text, side});
}

}  // namespace dalle2::gpu
