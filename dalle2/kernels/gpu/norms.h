// Norms on a GPU, with their gradients. Each keeps only its input and two numbers for each group or row.
#pragma once

#include "dalle2/base/torch.h"
#include "dalle2/kernels/gpu/device/random.h"

namespace dalle2::gpu {

// y = activation((normalized * factor * gain + bias) * (1 + scale) + shift) + residual. Any tensor may be undefined.
struct AfterNorm {
  at::Tensor gain;         // [channels], in any shape.
  at::Tensor bias;         // Likewise.
  at::Tensor scale_shift;  // [batch, 2 * channels]
  at::Tensor residual;     // Like y. If its type is wider than y's would be, y has that type.
  double factor = 1;
  bool silu = false;
};

// Whether the kernels take a group, or a row, of so many channels.
bool FitsGroupNorm(int64_t channels);
bool FitsRowNorm(int64_t channels);

// Of the feature map `x + input_bias`. The result is channels-last, in autocast's type.
at::Tensor GroupNorm(const at::Tensor& x, const at::Tensor& input_bias, int64_t groups, double epsilon,
                     const AfterNorm& after);

// These two normalize the last dimension.
at::Tensor LayerNorm(const at::Tensor& x, double epsilon, const AfterNorm& after);
at::Tensor UnitNorm(const at::Tensor& x, at::ScalarType type, const AfterNorm& after);

// dropout(layer_norm(a * silu(b)) * gain), where a and b are the halves of the last dimension of [batch, ..., 2 * dim].
at::Tensor GatedLayerNorm(const at::Tensor& x, const at::Tensor& gain, double epsilon, const DropoutMask& dropout);

}  // namespace dalle2::gpu
