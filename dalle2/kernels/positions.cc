#include "dalle2/kernels/positions.h"

#include "dalle2/kernels/gpu/pointwise.h"
#include "dalle2/kernels/gpu/selection.h"

namespace dalle2 {

at::Tensor Rotate(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin) {
  if (gpu::Uses(gpu::kRotary, x)) return gpu::Rotate(x, cos, sin);
  const int64_t turned = 2 * cos.size(-1);
  const Tensors parts = x.split_with_sizes({turned, x.size(-1) - turned}, -1);
  const Tensors pair = parts[0].unflatten(-1, {-1, 2}).unbind(-1);
  const at::Tensor rotated = at::stack({pair[0] * cos - pair[1] * sin, pair[1] * cos + pair[0] * sin}, -1);
  return at::cat({rotated.flatten(-2).to(x.scalar_type()), parts[1]}, -1);
}

at::Tensor ShiftTokens(const at::Tensor& x, int64_t text, int64_t side) {
  if (gpu::Uses(gpu::kTokenShift, x)) return gpu::ShiftTokens(x, text, side);
  // It takes slices, since the gradient of index_select would sort its index on a GPU.
  const auto delayed = [](const at::Tensor& tokens, int64_t steps) {
    return at::constant_pad_nd(tokens, {0, 0, steps, 0}).narrow(1, 0, tokens.size(1));
  };
  const int64_t quarter = x.size(2) / 4;
  const Tensors parts = x.split_with_sizes({quarter, quarter, 2 * quarter}, 2);
  const Tensors text_and_image = parts[0].split_with_sizes({text, x.size(1) - text}, 1);
  const at::Tensor above = at::cat({delayed(text_and_image[0], 1), delayed(text_and_image[1], side)}, 1);
  const at::Tensor has_left = at::ones({x.size(1), 1}, x.options());
  has_left.slice(0, text, x.size(1), side).zero_();
  return at::cat({above, delayed(parts[1], 1) * has_left, parts[2]}, 2);
}

}  // namespace dalle2
