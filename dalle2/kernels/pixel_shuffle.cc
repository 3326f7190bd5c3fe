#include "dalle2/kernels/pixel_shuffle.h"

namespace dalle2 {

at::Tensor PixelShuffle(const at::Tensor& x) {
  if (x.is_cpu()) return at::pixel_shuffle(x, 2);
  // [batch, height, width, channels, row, column] to [batch, height, row, width, column, channels].
  const at::Tensor squares = x.permute({0, 2, 3, 1}).unflatten(3, {-1, 2, 2});
  const at::Tensor pixels = squares.permute({0, 1, 4, 2, 5, 3}).contiguous();
  return pixels.view({x.size(0), 2 * x.size(2), 2 * x.size(3), -1}).permute({0, 3, 1, 2});
}

at::Tensor PixelUnshuffle(const at::Tensor& x) {
  if (x.is_cpu()) return at::pixel_unshuffle(x, 2);
  const at::Tensor pixels = x.permute({0, 2, 3, 1}).unflatten(2, {-1, 2}).unflatten(1, {-1, 2});
  const at::Tensor squares = pixels.permute({0, 1, 3, 5, 2, 4}).contiguous();
  return squares.flatten(3).permute({0, 3, 1, 2});
}

}  // namespace dalle2
