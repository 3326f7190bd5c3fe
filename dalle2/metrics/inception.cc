#include "dalle2/metrics/inception.h"

#include <array>
#include <set>

#include "absl/strings/str_cat.h"

namespace dalle2 {
namespace {

using Step = std::function<at::Tensor(const at::Tensor&)>;

Step InTurn(std::vector<Step> steps) {
  return [steps = std::move(steps)](at::Tensor x) {
    for (const Step& step : steps) x = step(x);
    return x;
  };
}

Step SideBySide(std::vector<Step> steps) {
  return [steps = std::move(steps)](const at::Tensor& x) {
    Tensors maps;
    for (const Step& step : steps) maps.push_back(step(x));
    return at::cat(maps, 1);
  };
}

at::Tensor Halve(const at::Tensor& x) { return at::max_pool2d(x, 3, 2); }
at::Tensor Largest(const at::Tensor& x) { return at::max_pool2d(x, 3, 1, 1); }
at::Tensor Average(const at::Tensor& x) {
  return at::avg_pool2d(x, 3, 1, 1, /*ceil_mode=*/false, /*count_include_pad=*/false);
}

// Bilinear, as in TensorFlow 1: the first pixels' corners meet, and not their centres.
at::Tensor Resized(const at::Tensor& x, int64_t dim) {
  constexpr int64_t kSide = 299;
  const at::Tensor place = at::arange(kSide, x.options()) * (static_cast<double>(x.size(dim)) / kSide);
  const at::Tensor low = place.to(at::kLong);
  const at::Tensor share = dim == 3 ? place.frac() : place.frac().unsqueeze(1);
  return at::lerp(x.index_select(dim, low), x.index_select(dim, (low + 1).clamp_max(x.size(dim) - 1)), share);
}

}  // namespace

Step Inception::Unit(const std::string& name, int64_t in, const Filter& filter) {
  const at::Tensor* weight =
      AddParameter(name + ".conv.weight", {filter.out, in, filter.height, filter.width}, Init::Normal());
  const auto statistic = [&](const char* which) {
    return AddParameter(name + ".bn." + which, {filter.out}, Init::Constant(1));
  };
  return [filter, weight, gain = statistic("weight"), bias = statistic("bias"), mean = statistic("running_mean"),
          variance = statistic("running_var")](const at::Tensor& x) {
    const at::Tensor scale = *gain * (*variance + 1e-3).rsqrt();
    const std::array padding = {filter.padded ? filter.height / 2 : 0, filter.padded ? filter.width / 2 : 0};
    return at::conv2d(x, *weight * scale.view({-1, 1, 1, 1}), *bias - *mean * scale, filter.stride, padding).relu_();
  };
}

Step Inception::Branch(const std::string& name, int64_t in, const std::vector<Filter>& filters) {
  std::vector<Step> units;
  units.reserve(filters.size());
  for (const Filter& filter : filters)
    units.push_back(Unit(filters.size() == 1 ? name : absl::StrCat(name, "_", units.size() + 1),
                         std::exchange(in, filter.out), filter));
  return InTurn(units);
}

Step Inception::Fine(const std::string& name, int64_t in, int64_t pooled) {
  return SideBySide({Unit(name + ".branch1x1", in, {64}), Branch(name + ".branch5x5", in, {{48}, {64, 5}}),
                     Branch(name + ".branch3x3dbl", in, {{64}, {96, 3}, {96, 3}}),
                     InTurn({Average, Unit(name + ".branch_pool", in, {pooled})})});
}

Step Inception::Middle(const std::string& name, int64_t inner) {
  return SideBySide(
      {Unit(name + ".branch1x1", 768, {192}), Branch(name + ".branch7x7", 768, {{inner}, {inner, 1, 7}, {192, 7, 1}}),
       Branch(name + ".branch7x7dbl", 768, {{inner}, {inner, 7, 1}, {inner, 1, 7}, {inner, 7, 1}, {192, 1, 7}}),
       InTurn({Average, Unit(name + ".branch_pool", 768, {192})})});
}

Step Inception::Coarse(const std::string& name, int64_t in, const Step& pool) {
  const auto fork = [&](const std::string& stem) {
    return SideBySide({Unit(stem + "a", 384, {384, 1, 3}), Unit(stem + "b", 384, {384, 3, 1})});
  };
  return SideBySide({Unit(name + ".branch1x1", in, {320}),
                     InTurn({Unit(name + ".branch3x3_1", in, {384}), fork(name + ".branch3x3_2")}),
                     InTurn({Branch(name + ".branch3x3dbl", in, {{448}, {384, 3}}), fork(name + ".branch3x3dbl_3")}),
                     InTurn({pool, Unit(name + ".branch_pool", in, {192})})});
}

Inception::Inception() : classes_(AddParameter("fc.weight", {kLogits, 2048}, Init::Normal())) {
  const Step to_middle = SideBySide({Unit("Mixed_6a.branch3x3", 288, {384, 3, 3, 2}),
                                     Branch("Mixed_6a.branch3x3dbl", 288, {{64}, {96, 3}, {96, 3, 3, 2}}), Halve});
  const Step to_coarse =
      SideBySide({Branch("Mixed_7a.branch3x3", 768, {{192}, {320, 3, 3, 2}}),
                  Branch("Mixed_7a.branch7x7x3", 768, {{192}, {192, 1, 7}, {192, 7, 1}, {192, 3, 3, 2}}), Halve});
  stages_ = {
      InTurn({Unit("Conv2d_1a_3x3", 3, {32, 3, 3, 2}), Unit("Conv2d_2a_3x3", 32, {32, 3, 3, 1, false}),
              Unit("Conv2d_2b_3x3", 32, {64, 3}), Halve}),
      InTurn({Unit("Conv2d_3b_1x1", 64, {80}), Unit("Conv2d_4a_3x3", 80, {192, 3, 3, 1, false}), Halve}),
      InTurn({Fine("Mixed_5b", 192, 32), Fine("Mixed_5c", 256, 64), Fine("Mixed_5d", 288, 64), to_middle,
              Middle("Mixed_6b", 128), Middle("Mixed_6c", 160), Middle("Mixed_6d", 160), Middle("Mixed_6e", 192)}),
      // The last block's pooling is a slip of the original graph, which all published figures share.
      InTurn({to_coarse, Coarse("Mixed_7b", 1280, Average), Coarse("Mixed_7c", 2048, Largest)})};
}

std::map<int, at::Tensor> Inception::Features(const at::Tensor& pictures, const std::set<int>& layers) const {
  at::Tensor x = (Resized(Resized(pictures * 255, 3), 2) / 128 - 1).contiguous(at::MemoryFormat::ChannelsLast);
  std::map<int, at::Tensor> features;
  for (size_t i = 0; i < stages_.size() && features.size() < layers.size(); ++i) {
    x = stages_[i](x);
    if (layers.contains(kPooled[i])) features[kPooled[i]] = x.mean({2, 3});
  }
  if (layers.contains(kLogits)) features[kLogits] = at::linear(x.mean({2, 3}), *classes_);
  return features;
}

}  // namespace dalle2
