// PyTorch's pixel_shuffle and pixel_unshuffle by a factor of 2, with a channels-last result on every device. On a GPU,
// ATen's give NCHW, which the next convolution would have to convert.
#pragma once

#include "dalle2/base/torch.h"

namespace dalle2 {

// [batch, 4 * channels, height, width] to [batch, channels, 2 * height, 2 * width], and back.
at::Tensor PixelShuffle(const at::Tensor& x);
at::Tensor PixelUnshuffle(const at::Tensor& x);

}  // namespace dalle2
