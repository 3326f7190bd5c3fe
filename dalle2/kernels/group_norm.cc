#include "dalle2/kernels/group_norm.h"

#include <array>
#include <cmath>

#include "ATen/record_function.h"
#include "dalle2/kernels/dispatch.h"
#include "dalle2/kernels/gpu/norms.h"
#include "dalle2/kernels/gpu/selection.h"
#include "dalle2/kernels/simd/threads.h"
#include "torch/csrc/autograd/custom_function.h"

namespace dalle2 {
namespace {

using torch::autograd::AutogradContext;

// Cuts [samples, pixels, channels] into runs of pixels, which do not depend on the batch or the threads.
class Runs {
 public:
  struct Run {
    simd::Rows rows;
    int64_t place;     // In the map.
    int64_t channels;  // In a table of [samples, channels].
    float* sums;
  };

  Runs(const at::Tensor& x, int64_t groups)
      : samples_(x.size(0)),
        pixels_(x.size(1)),
        channels_(x.size(2)),
        groups_(groups),
        each_((pixels_ + kLength - 1) / kLength),
        sums_(samples_ * each_ * 2 * channels_) {}

  void ForEach(const std::function<void(const Run&)>& visit) {
    InShares(samples_ * each_, 8192 / (std::min(pixels_, kLength) * channels_), [&](int64_t first, int64_t end) {
      for (int64_t i = first; i < end; ++i) {
        const int64_t pixel = i % each_ * kLength;
        visit({{std::min(kLength, pixels_ - pixel), channels_},
               (i / each_ * pixels_ + pixel) * channels_,
               i / each_ * channels_,
               &sums_[i * 2 * channels_]});
      }
    });
  }

  // Visits each group's [first, end) in a table of [samples, channels].
  void ForEachGroup(const std::function<void(int64_t first, int64_t end)>& visit) const {
    for (int64_t first = 0; first < samples_ * channels_; first += channels_ / groups_)
      visit(first, first + channels_ / groups_);
  }

  // The first or the second sum of one place of that table, over all its runs.
  double Sum(int64_t place, int which) const {
    double sum = 0;
    for (int64_t run = 0; run < each_; ++run)
      sum += sums_[((place / channels_ * each_ + run) * 2 + which) * channels_ + place % channels_];
    return sum;
  }

  int64_t group_size() const { return pixels_ * channels_ / groups_; }

 private:
  static constexpr int64_t kLength = 256;

  int64_t samples_;
  int64_t pixels_;
  int64_t channels_;
  int64_t groups_;
  int64_t each_;
  std::vector<float> sums_;
};

float* Data(const at::Tensor& x) { return x.data_ptr<float>(); }

// NOLINTBEGIN(readability-identifier-naming): LibTorch's names.
struct NormAndActivate : torch::autograd::Function<NormAndActivate> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x, const at::Tensor& gain,
                            const at::Tensor& bias, int64_t groups, double epsilon) {
    RECORD_FUNCTION("dalle2::GroupNormSilu", PassesOver(x, 3));
    const simd::Pointwise& routines = CurrentRoutines().pointwise;
    Runs runs(x, groups);
    // Squares of differences from the middle pixel, so that a large mean does not swamp the variance.
    const at::Tensor mean = x.select(1, x.size(1) / 2).clone(at::MemoryFormat::Contiguous);
    const at::Tensor inverse = at::empty_like(mean);
    const auto [in, means, inverses, biases] = std::array{Data(x), Data(mean), Data(inverse), Data(bias)};
    runs.ForEach(
        [&](const Runs::Run& run) { routines.moments(run.rows, in + run.place, means + run.channels, run.sums); });
    const auto pixels = static_cast<double>(x.size(1));
    runs.ForEachGroup([&](int64_t first, int64_t end) {
      double sum = 0;
      double squares = 0;
      for (int64_t c = first; c < end; ++c) {
        const double own = runs.Sum(c, 0);
        sum += own + pixels * means[c];
        squares += runs.Sum(c, 1) + (2 * own + pixels * means[c]) * means[c];
      }
      const double middle = sum / runs.group_size();
      std::fill(means + first, means + end, middle);
      std::fill(inverses + first, inverses + end,
                1 / std::sqrt(std::max(squares / runs.group_size() - middle * middle, 0.0) + epsilon));
    });
    const at::Tensor scale = gain * inverse;
    at::Tensor y = at::empty_like(x);
    runs.ForEach([&](const Runs::Run& run) {
      routines.activate(run.rows, in + run.place, Data(y) + run.place, means + run.channels, Data(scale) + run.channels,
                        biases + run.channels);
    });
    context->save_for_backward({x, mean, inverse, scale, bias});
    context->saved_data["groups"] = groups;
    return y;
  }

  static Tensors backward(AutogradContext* context, const Tensors& gradients) {
    const simd::Pointwise& routines = CurrentRoutines().pointwise;
    const Tensors saved = context->get_saved_variables();
    const auto [x, means, inverses, scales, biases] =
        std::array{Data(saved[0]), Data(saved[1]), Data(saved[2]), Data(saved[3]), Data(saved[4])};
    RECORD_FUNCTION("dalle2::GroupNormSiluBackward", PassesOver(saved[0], 6));
    Runs runs(saved[0], context->saved_data["groups"].toInt());
    const at::Tensor dy = gradients[0].contiguous();
    const at::Tensor dx = at::empty_like(saved[0]);
    runs.ForEach([&](const Runs::Run& run) {
      routines.activate_back(run.rows, x + run.place, Data(dy) + run.place, Data(dx) + run.place, means + run.channels,
                             scales + run.channels, biases + run.channels, run.sums);
    });
    const Tensors tables = at::empty({4, dx.size(0), dx.size(2)}).unbind();
    const auto [of_gain, of_bias, slopes, offsets] =
        std::array{Data(tables[0]), Data(tables[1]), Data(tables[2]), Data(tables[3])};
    runs.ForEachGroup([&](int64_t first, int64_t end) {
      double offset = 0;
      double slope = 0;
      for (int64_t c = first; c < end; ++c) {
        of_bias[c] = runs.Sum(c, 0);
        of_gain[c] = runs.Sum(c, 1) * inverses[c];
        offset -= static_cast<double>(of_bias[c]) * scales[c];
        slope -= static_cast<double>(of_gain[c]) * scales[c] * inverses[c];
      }
      std::fill(offsets + first, offsets + end, offset / runs.group_size());
      std::fill(slopes + first, slopes + end, slope / runs.group_size());
    });
    runs.ForEach([&](const Runs::Run& run) {
      routines.combine(run.rows, x + run.place, Data(dx) + run.place, means + run.channels, scales + run.channels,
                       slopes + run.channels, offsets + run.channels);
    });
    return {dx, tables[0], tables[1], {}, {}};
  }
};
// NOLINTEND(readability-identifier-naming)

// `gain` and `bias` are [channels] or [batch, channels].
at::Tensor NormAndSilu(const at::Tensor& x, int64_t groups, double epsilon, const at::Tensor& gain,
                       const at::Tensor& bias) {
  if (RoutinesFor(x) == nullptr) {
    if (gain.dim() == 1) return at::silu(at::group_norm(x, groups, gain, bias, epsilon));
    const auto spread = [&](const at::Tensor& values) { return values.view({x.size(0), -1, 1, 1}); };
    return at::silu((at::group_norm(x, groups, {}, {}, epsilon) * spread(gain)).add_(spread(bias)));
  }
  const auto each = [&](const at::Tensor& values) { return values.expand({x.size(0), -1}).contiguous(); };
  const at::Tensor y = NormAndActivate::apply(x.permute({0, 2, 3, 1}).contiguous().flatten(1, 2), each(gain),
                                              each(bias), groups, epsilon);
  return y.unflatten(1, {x.size(2), x.size(3)}).permute({0, 3, 1, 2});
}

bool RunsOnGpu(const at::Tensor& x, int64_t groups) {
  return gpu::Uses(gpu::kGroupNorm, x) && FusesGroupNorm(x.device(), x.size(1) / groups);
}

}  // namespace

bool FusesGroupNorm(at::Device device, int64_t group_channels) {
  return gpu::Uses(gpu::kGroupNorm, device) && gpu::FitsGroupNorm(group_channels);
}

at::Tensor GroupNormSilu(const at::Tensor& x, int64_t groups, double epsilon, const at::Tensor& gain,
                         const at::Tensor& bias, const GroupNormExtras& extras) {
  const auto& [input_bias, scale_shift, residual] = extras;
  if (RunsOnGpu(x, groups))
    return gpu::GroupNorm(x, input_bias, groups, epsilon,
                          {gain, bias, scale_shift, residual, /*factor=*/1, /*silu=*/true});
  const at::Tensor input = input_bias.defined() ? x + input_bias.view({-1, 1, 1}) : x;
  at::Tensor y;
  if (scale_shift.defined()) {
    const Tensors parts = scale_shift.chunk(2, 1);
    const at::Tensor scale = parts[0] + 1;
    y = NormAndSilu(input, groups, epsilon, gain * scale, bias * scale + parts[1]);
  } else {
    y = NormAndSilu(input, groups, epsilon, gain, bias);
  }
  return residual.defined() ? y + residual : y;
}

at::Tensor GroupNormalize(const at::Tensor& x, int64_t groups, double epsilon, const at::Tensor& gain,
                          const at::Tensor& bias) {
  if (RunsOnGpu(x, groups)) return gpu::GroupNorm(x, {}, groups, epsilon, {.gain = gain, .bias = bias});
  return at::group_norm(x, groups, gain, bias, epsilon);
}

}  // namespace dalle2
