#include "dalle2/metrics/lpips.h"

#include "absl/strings/str_cat.h"

namespace dalle2 {

Lpips::Step Lpips::Convolution(const std::string& name, int64_t in, int64_t out, int64_t kernel, int64_t stride,
                               int64_t padding) {
  const at::Tensor* weight = AddParameter("features." + name + ".weight", {out, in, kernel, kernel}, Init::Normal());
  const at::Tensor* bias = AddParameter("features." + name + ".bias", {out}, Init::Normal());
  return [=](const at::Tensor& x) { return at::conv2d(x, *weight, *bias, stride, padding).relu_(); };
}

void Lpips::AddConvolution(int index, int64_t out, int64_t kernel, int64_t stride, int64_t padding) {
  steps_.push_back(Convolution(absl::StrCat(index), std::exchange(channels_, out), out, kernel, stride, padding));
}

void Lpips::AddFire(int index, int64_t squeezed) {
  steps_.push_back(
      Convolution(absl::StrCat(index, ".squeeze"), std::exchange(channels_, 8 * squeezed), squeezed, 1, 1, 0));
  const Step narrow = Convolution(absl::StrCat(index, ".expand1x1"), squeezed, 4 * squeezed, 1, 1, 0);
  const Step wide = Convolution(absl::StrCat(index, ".expand3x3"), squeezed, 4 * squeezed, 3, 1, 1);
  steps_.emplace_back([=](const at::Tensor& x) { return at::cat({narrow(x), wide(x)}, 1); });
}

void Lpips::AddPool(int64_t kernel, bool ceil_mode) {
  steps_.emplace_back([=](const at::Tensor& x) { return at::max_pool2d(x, kernel, 2, 0, 1, ceil_mode); });
}

void Lpips::Compare() {
  const std::string name = absl::StrCat("lin", compared_.size(), ".model.1.weight");
  compared_[steps_.size() - 1] = AddParameter(name, {1, channels_, 1, 1}, Init::Constant(1));
}

Lpips::Lpips(EvaluateConfig::Lpips::Net net) {
  if (net == EvaluateConfig::Lpips::alex) {
    for (const auto& [index, out, kernel] :
         {std::tuple{0, 64, 11}, {3, 192, 5}, {6, 384, 3}, {8, 256, 3}, {10, 256, 3}}) {
      if (index == 3 || index == 6) AddPool(3);
      AddConvolution(index, out, kernel, index == 0 ? 4 : 1, kernel > 3 ? 2 : 1);
      Compare();
    }
  } else if (net == EvaluateConfig::Lpips::vgg) {
    for (const auto& [first, count, out] :
         {std::tuple{0, 2, 64}, {5, 2, 128}, {10, 3, 256}, {17, 3, 512}, {24, 3, 512}}) {
      if (first > 0) AddPool(2);
      for (int i = 0; i < count; ++i) AddConvolution(first + 2 * i, out);
      Compare();
    }
  } else {
    AddConvolution(0, 64, 3, 2, 0);
    Compare();
    for (const auto& [index, squeezed] :
         {std::pair{3, 16}, {4, 16}, {6, 32}, {7, 32}, {9, 48}, {10, 48}, {11, 64}, {12, 64}}) {
      if (index == 3 || index == 6 || index == 9) AddPool(3, /*ceil_mode=*/true);
      AddFire(index, squeezed);
      if (index != 3 && index != 6) Compare();
    }
  }
}

int64_t Lpips::LeastSide(EvaluateConfig::Lpips::Net net) {
  if (net == EvaluateConfig::Lpips::alex) return 31;
  return net == EvaluateConfig::Lpips::vgg ? 16 : 17;
}

at::Tensor Lpips::Distance(const at::Tensor& a, const at::Tensor& b) const {
  const auto channels = [&](at::ArrayRef<float> values) {
    return ToDevice(at::tensor(values).view({3, 1, 1}), a.device());
  };
  at::Tensor x = (at::cat({a, b}) * 2 - 1 - channels({-0.030, -0.088, -0.188})) / channels({0.458, 0.448, 0.450});
  x = x.contiguous(at::MemoryFormat::ChannelsLast);
  at::Tensor total = at::zeros({a.size(0)}, a.options());
  for (size_t i = 0; i < steps_.size(); ++i) {
    x = steps_[i](x);
    if (!compared_.contains(i)) continue;
    const Tensors unit = (x * (x.square().sum(1, /*keepdim=*/true) + 1e-8).rsqrt()).chunk(2);
    total += ((unit[0] - unit[1]).square() * *compared_.at(i)).sum(1).mean({1, 2});
  }
  return total;
}

}  // namespace dalle2
