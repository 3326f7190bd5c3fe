// Functions of the last dimension. With our kernels each is one pass, and keeps only its input for its gradient.
#pragma once

#include "dalle2/base/rng.h"
#include "dalle2/base/torch.h"

namespace dalle2 {

enum class Activation { kSilu, kGelu };

// The first half times the activation of the second (Shazeer, 2020).
at::Tensor Gated(const at::Tensor& x, Activation activation);

// As at::layer_norm, plus `residual`. That and `bias` may be undefined. A GPU's kernel gives its result in autocast's
// type, or in the residual's if that is wider.
at::Tensor LayerNormalize(const at::Tensor& x, const at::Tensor& gain, const at::Tensor& bias, double epsilon,
                          const at::Tensor& residual = {});

// SwiGLU, layer norm and dropout of [batch, tokens, 2 * dim], as in NormFormer's feed-forward layer.
at::Tensor GatedLayerNormalize(const at::Tensor& x, const at::Tensor& gain, double epsilon, const Rng& rng,
                               double dropout);

// Scales it to unit length.
at::Tensor L2Normalize(const at::Tensor& x);

// Imagen's norm of [batch, tokens, dim]: unit length times sqrt(dim) and `gain`, then (1 + scale) h + shift if
// `scale_shift` is given as [batch, 2 * dim], and then SiLU.
at::Tensor UnitNormSilu(const at::Tensor& x, const at::Tensor& gain, const at::Tensor& scale_shift);

}  // namespace dalle2
