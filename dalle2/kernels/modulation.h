// The layers of a diffusion transformer that a sample's noise level steers (Peebles and Xie, 2023), on [batch, tokens,
// dim].
#pragma once

#include "dalle2/base/torch.h"

namespace dalle2 {

// layer_norm(x) * (1 + scale) + shift, where `scale_shift` is [batch, 2 * dim]. A GPU's kernel gives its result in
// autocast's type.
at::Tensor ModulatedLayerNorm(const at::Tensor& x, const at::Tensor& scale_shift, double epsilon);

// residual + gate * y, where `gate` is [batch, dim]. `y` may be in 16 bits, and no fp32 copy of it is made.
at::Tensor AddGated(const at::Tensor& residual, const at::Tensor& y, const at::Tensor& gate);

}  // namespace dalle2
