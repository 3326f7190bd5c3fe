#include "dalle2/model/unet/resize.h"

#include <cmath>

namespace dalle2 {
namespace {

at::Tensor CatmullRom(const at::Tensor& distance) {
  const at::Tensor d = distance.abs();
  const at::Tensor near = (1.5 * d - 2.5) * d * d + 1;
  const at::Tensor far = ((2.5 - 0.5 * d) * d - 4) * d + 2;
  return at::where(d <= 1, near, far * (d < 2));
}

// [to, from]
at::Tensor Weights(int64_t from, int64_t to, const at::TensorOptions& options) {
  const double step = static_cast<double>(from) / static_cast<double>(to);
  const at::Tensor centre = ((at::arange(to, options) + 0.5) * step - 0.5).unsqueeze(1);
  if (step <= 1) return CatmullRom(centre - at::arange(from, options));
  // The filter is widened by the step. Its taps add up to 1, with those that lie beyond the edge.
  const auto margin = static_cast<int64_t>(std::ceil(2 * step));
  const at::Tensor taps = CatmullRom((centre - at::arange(-margin, from + margin, options)) / step);
  return (taps / taps.sum(1, /*keepdim=*/true)).narrow(1, margin, from);
}

}  // namespace

at::Tensor ResizeCubic(const at::Tensor& x, at::IntArrayRef size) {
  if (x.sizes().slice(2) == size) return x;
  const at::TensorOptions options = x.options().dtype(at::kFloat);
  const at::Tensor across = Weights(x.size(3), size[1], options);
  const at::Tensor down = x.size(2) == x.size(3) && size[0] == size[1] ? across : Weights(x.size(2), size[0], options);
  return at::matmul(down, at::matmul(x, across.t())).contiguous(at::MemoryFormat::ChannelsLast);
}

}  // namespace dalle2
