#pragma once

#include "dalle2/base/torch.h"

namespace dalle2 {

// What a GPU's kernel does in the same pass. Each may be undefined.
struct GroupNormExtras {
  at::Tensor input_bias;   // [channels], added to `x` first: the bias of the convolution that made it.
  at::Tensor scale_shift;  // [batch, 2 * channels]. Before SiLU, h becomes (1 + scale) h + shift.
  at::Tensor residual;     // Added to the result.
};

// silu(group_norm(x) * gain + bias) of a feature map. Our kernels keep only `x` for its gradient. Without `extras`,
// `gain` and `bias` may also be [batch, channels] on a CPU.
at::Tensor GroupNormSilu(const at::Tensor& x, int64_t groups, double epsilon, const at::Tensor& gain,
                         const at::Tensor& bias, const GroupNormExtras& extras = {});

// As at::group_norm.
at::Tensor GroupNormalize(const at::Tensor& x, int64_t groups, double epsilon, const at::Tensor& gain,
                          const at::Tensor& bias);

// Whether the GPU's kernel runs for groups of so many channels. Only then does `input_bias` save a pass.
bool FusesGroupNorm(at::Device device, int64_t group_channels);

}  // namespace dalle2
