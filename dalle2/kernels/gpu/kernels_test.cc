// Each GPU kernel against its formula in double precision, forward and backward. DALLE2_KERNELS_ON says where the
// kernels run: on `threads` of the host, on a `gpu`, or by default on coroutines.

#include "ATen/CPUGeneratorImpl.h"
#include "dalle2/base/rng.h"
#include "dalle2/kernels/dispatch.h"
#include "dalle2/kernels/gpu/host_gpu.h"
#include "dalle2/kernels/gpu/norms.h"
#include "dalle2/kernels/gpu/pointwise.h"
#include "dalle2/kernels/gpu/random.h"
#include "dalle2/kernels/gpu/softmax.h"
#include "dalle2/kernels/gpu/updates.h"
#include "dalle2/kernels/positions.h"
#include "dalle2/testing/recording.h"

namespace dalle2::gpu {
namespace {

using Function = std::function<at::Tensor(const Tensors&)>;

constexpr at::MemoryFormat kChannelsLast = at::MemoryFormat::ChannelsLast;

class KernelTest : public testing::TestWithParam<at::ScalarType> {
 protected:
  KernelTest() {
    const char* variable = std::getenv("DALLE2_KERNELS_ON");
    const std::string place = variable == nullptr ? "" : variable;
    if (place == "gpu") {
      device = at::Device(at::kCUDA, 0);
    } else {
      host_.emplace(HostOptions{.real_threads = place == "threads"});
    }
  }

  at::Tensor Floats(at::IntArrayRef shape) { return at::randn(shape, generator_).to(device); }
  at::Tensor Values(at::IntArrayRef shape) { return Floats(shape).to(GetParam()); }
  // Its rows have gaps between them, and begin at odd addresses.
  at::Tensor Misaligned(std::vector<int64_t> shape) {
    const int64_t width = shape.back();
    shape.back() += 3;
    return Values(shape).narrow(-1, 1, width);
  }

  static at::Tensor Exact(const at::Tensor& x) { return x.detach().to(at::kCPU, at::kDouble, false, /*copy=*/true); }

  // The kernels compute in fp32, so a result in 16 bits is off by one rounding.
  static testing::AssertionResult Right(const at::Tensor& actual, const at::Tensor& expected, double in_fp32 = 1e-5) {
    const std::map<at::ScalarType, double> rounding = {{at::kFloat, 0}, {at::kHalf, 0x1p-11}, {at::kBFloat16, 0x1p-8}};
    return Close(Exact(actual), expected, in_fp32 + rounding.at(actual.scalar_type()));
  }

  // Of the result, and of its gradient for each input.
  void ExpectSame(const Function& kernel, const Function& formula, const Tensors& inputs, double in_fp32 = 1e-5) {
    Tensors leaves;
    Tensors exact_leaves;
    for (const at::Tensor& input : inputs) {
      leaves.push_back(input.detach().requires_grad_());
      exact_leaves.push_back(Exact(input).requires_grad_());
    }
    const at::Tensor y = kernel(leaves);
    const at::Tensor dy = Misaligned(y.sizes().vec()).to(y.scalar_type());
    const Tensors gradients = torch::autograd::grad({y}, leaves, {dy});
    const at::Tensor exact = formula(exact_leaves);
    const Tensors exact_gradients = torch::autograd::grad({exact}, exact_leaves, {Exact(dy)});
    EXPECT_TRUE(Right(y, exact.detach(), in_fp32)) << "in the result for " << inputs[0].sizes();
    for (size_t i = 0; i < inputs.size(); ++i)
      EXPECT_TRUE(Right(gradients[i], exact_gradients[i], in_fp32)) << "in gradient " << i << " for " << y.sizes();
  }

  at::Device device = at::kCPU;

 private:
  std::optional<HostGpu> host_;
  at::Generator generator_ = at::detail::createCPUGenerator(7);
};

// (1 + scale) h + shift, with the channels at `dim`.
at::Tensor Modulated(const at::Tensor& h, const at::Tensor& scale_shift, int64_t dim) {
  std::vector<int64_t> shape(h.dim(), 1);
  shape[0] = h.size(0);
  shape[dim] = h.size(dim);
  const Tensors parts = scale_shift.chunk(2, 1);
  return (1 + parts[0].reshape(shape)) * h + parts[1].reshape(shape);
}

TEST_P(KernelTest, GroupNorm) {
  struct Shape {
    std::vector<int64_t> sizes;
    int64_t groups;
  };
  // Whole packs, odd groups, narrow groups, several runs of pixels, and a group that takes a whole block.
  for (const auto& [sizes, groups] :
       {Shape{{2, 32, 4, 4}, 2}, {{3, 33, 5, 3}, 3}, {{2, 6, 3, 3}, 3}, {{2, 26, 53, 51}, 2}, {{1, 2041, 1, 3}, 1}}) {
    const int64_t channels = sizes[1];
    ExpectSame(
        [&](const Tensors& in) { return GroupNorm(in[0], in[1], groups, 1e-5, {in[2], in[3], in[4], in[5], 1, true}); },
        [&](const Tensors& in) {
          const at::Tensor h = at::group_norm((in[0] + in[1].view({-1, 1, 1})).contiguous(), groups, in[2], in[3]);
          return at::silu(Modulated(h, in[4], 1)) + in[5];
        },
        {Values(sizes).contiguous(kChannelsLast), Floats({channels}), Floats({channels}), Floats({channels}),
         Values({sizes[0], 2 * channels}), Values(sizes)});
  }
}

TEST_P(KernelTest, GroupNormOfAMapWithALargeMeanThatIsNotChannelsLast) {
  ExpectSame([](const Tensors& in) { return GroupNorm(in[0], {}, 2, 1e-5, {.gain = in[1], .bias = in[2]}); },
             [](const Tensors& in) { return at::group_norm(in[0].contiguous(), 2, in[1], in[2]); },
             {Misaligned({2, 10, 7, 5}) + 100, Floats({10}), Floats({10})});
  EXPECT_TRUE(GroupNorm(Values({2, 10, 7, 5}), {}, 2, 1e-5, {}).is_contiguous(kChannelsLast));
}

// Part of a pack, lanes within a warp, several warps, and the widest row.
constexpr std::array<int64_t, 5> kWidths = {3, 37, 64, 515, 4096};

int64_t RowsFor(int64_t width) { return width > 1000 ? 2 : 19; }

TEST_P(KernelTest, LayerNorm) {
  for (const int64_t width : kWidths) {
    const std::vector<int64_t> shape = {2, RowsFor(width), width};
    ExpectSame(
        [](const Tensors& in) { return LayerNorm(in[0], 1e-3, {.gain = in[1], .bias = in[2], .residual = in[3]}); },
        [&](const Tensors& in) { return at::layer_norm(in[0], {width}, in[1], in[2], 1e-3) + in[3]; },
        {width == 64 ? Values(shape) : Misaligned(shape), Floats({width}), Floats({width}), Floats(shape)});
  }
}

at::Tensor UnitLength(const at::Tensor& x) { return x / at::linalg_vector_norm(x, 2, -1, true).clamp_min(1e-12); }

TEST_P(KernelTest, UnitNorm) {
  for (const int64_t width : kWidths) {
    ExpectSame(
        [](const Tensors& in) {
          return UnitNorm(in[0], in[0].scalar_type(), {.gain = in[1], .scale_shift = in[2], .factor = 3, .silu = true});
        },
        [](const Tensors& in) { return at::silu(Modulated(UnitLength(in[0]) * 3 * in[1], in[2], 2)); },
        {Misaligned({2, RowsFor(width), width}), Floats({width}), Values({2, 2 * width})});
  }
  const auto alone = [](const Tensors& in) { return UnitNorm(in[0], in[0].scalar_type(), {}); };
  for (const at::Tensor& x : {Values({2, 5, 3, 16}).transpose(1, 2), Values({9, 7}).t()})
    ExpectSame(alone, [](const Tensors& in) { return UnitLength(in[0]); }, {x});
  EXPECT_EQ(alone({Values({2, 8}) * 0}).abs().sum().item<float>(), 0);
}

TEST_P(KernelTest, GatedActivations) {
  for (const int64_t width : {3, 64, 515}) {
    for (const bool gelu : {false, true}) {
      ExpectSame([&](const Tensors& in) { return Gated(in[0], gelu); },
                 [&](const Tensors& in) {
                   const Tensors halves = in[0].chunk(2, -1);
                   return halves[0] * (gelu ? at::gelu(halves[1]) : at::silu(halves[1]));
                 },
                 {Misaligned({3, 3, 2 * width}) * 3});
    }
  }
}

TEST_P(KernelTest, Rotary) {
  for (const auto& [width, pairs] : {std::pair<int64_t, int64_t>{64, 32}, {64, 15}, {7, 3}}) {
    const at::Tensor angles = Floats({11, pairs});
    const auto by_complex_numbers = [&](const Tensors& in) {
      const Tensors parts = in[0].split_with_sizes({2 * pairs, width - 2 * pairs}, -1);
      const at::Tensor turn = at::complex(Exact(angles.cos()), Exact(angles.sin()));
      const at::Tensor numbers = at::view_as_complex(parts[0].unflatten(-1, {-1, 2}).contiguous());
      return at::cat({at::view_as_real(numbers * turn).flatten(-2), parts[1]}, -1);
    };
    for (const at::Tensor& x : {Values({2, 11, 3, width}).transpose(1, 2), Misaligned({2, 11, width})})
      ExpectSame([&](const Tensors& in) { return Rotate(in[0], angles.cos(), angles.sin()); }, by_complex_numbers, {x});
  }
}

TEST_P(KernelTest, TokenShift) {
  for (const auto& [text, side, dim] : {std::tuple{4, 4, 64}, {1, 3, 12}, {7, 5, 140}}) {
    // No kernel takes doubles, so that is the plain form.
    ExpectSame([&](const Tensors& in) { return gpu::ShiftTokens(in[0], text, side); },
               [&](const Tensors& in) { return dalle2::ShiftTokens(in[0], text, side); },
               {Misaligned({2, text + side * side - 1, dim})});
  }
}

// What the CPU's dropout multiplies samples 5 and later by.
at::Tensor CpuMask(at::IntArrayRef shape, double probability) {
  const IsaLimit plain(simd::Isa::kNone);
  return Rng(9).ForSamples(5, shape[0]).WithDropout().Dropout(at::ones(shape, at::kDouble), probability);
}

TEST_P(KernelTest, LayerNormOfAGatedActivationWithDropout) {
  for (const int64_t width : kWidths) {
    ExpectSame([](const Tensors& in) { return GatedLayerNorm(in[0], in[1], 1e-3, MaskOf({Rng(9).key(), 5}, 0.25)); },
               [&](const Tensors& in) {
                 const Tensors halves = in[0].chunk(2, -1);
                 const at::Tensor normed = at::layer_norm(halves[0] * at::silu(halves[1]), {width}, in[1], {}, 1e-3);
                 return normed * CpuMask(normed.sizes(), 0.25);
               },
               {Misaligned({2, RowsFor(width), 2 * width}), Floats({width})});
  }
}

TEST_P(KernelTest, Softmax) {
  for (const int64_t width : kWidths) {
    ExpectSame([](const Tensors& in) { return Softmax(in[0]); }, [](const Tensors& in) { return in[0].softmax(-1); },
               {Misaligned({RowsFor(width), width}) * 4 + 200});
  }
}

TEST_P(KernelTest, SoftmaxWithABiasPaddingAndDropout) {
  const at::Tensor future = at::full({10, 11}, -INFINITY, device).triu(2);
  const DropoutMask mask = MaskOf({Rng(9).key(), 5}, 0.25);
  // The bias's gradient is the sum of the logits', which have been rounded.
  ExpectSame([&](const Tensors& in) { return Softmax(in[0], {0.5, in[1] + future, mask}); },
             [&](const Tensors& in) {
               const at::Tensor weights = (in[0].narrow(3, 0, 11) * 0.5 + in[1] + Exact(future)).softmax(3);
               return at::constant_pad_nd(weights * CpuMask(weights.sizes(), 0.25), {0, 5});
             },
             {Values({3, 2, 10, 16}), Values({2, 10, 11})}, GetParam() == at::kFloat ? 1e-5 : 4e-3);
}

TEST_P(KernelTest, CrossEntropy) {
  for (const int64_t classes : {3, 256, 2501}) {
    const at::Tensor labels = at::tensor({int64_t{0}, classes - 1, classes / 2, int64_t{1}}).view({2, 2});
    ExpectSame([&](const Tensors& in) { return CrossEntropy(in[0], labels.to(device)); },
               [&](const Tensors& in) { return -in[0].log_softmax(2).gather(2, labels.unsqueeze(2)).squeeze(2); },
               {Misaligned({2, 2, classes}) * 5});
  }
  EXPECT_TRUE(CrossEntropy(Values({1, 3}), at::tensor({int64_t{3}}).to(device)).isnan().item<bool>());
}

TEST_P(KernelTest, DropoutHasTheCpusMask) {
  for (const int64_t elements : {5, 64, 2049}) {
    ExpectSame([&](const Tensors& in) { return Rng(9, device).ForSamples(5, 3).WithDropout().Dropout(in[0], 0.3); },
               [](const Tensors& in) { return in[0] * CpuMask(in[0].sizes(), 0.3); }, {Misaligned({3, elements})});
  }
}

TEST_P(KernelTest, NoiseHasTheCpusNumbers) {
  for (const int64_t elements : {1, 7, 2051}) {
    const auto draw = [&](at::Device on) {
      const Rng rng = Rng(11, on).Fork("noise").ForSamples(int64_t{5} << 32, 3);
      return Tensors{rng.Uniform({elements}).cpu(), rng.DeviceUniform({elements}).cpu(), rng.Normal({elements}).cpu()};
    };
    const Tensors found = draw(device);
    const IsaLimit plain(simd::Isa::kNone);
    const Tensors expected = draw(at::kCPU);
    EXPECT_TRUE(at::equal(found[0], expected[0]));
    EXPECT_TRUE(at::equal(found[1], expected[1]));
    // The logarithm and the cosine round in their own ways.
    EXPECT_TRUE(Close(found[2], expected[2], 5e-7));
  }
}

TEST_P(KernelTest, CopiesBetweenTypesAndLayouts) {
  Tensors to;
  Tensors from;
  const auto add = [&](const at::Tensor& destination, const at::Tensor& source) {
    to.push_back(destination);
    from.push_back(source);
  };
  add(Floats({33, 10, 3, 3}), Values({33, 10, 3, 3}).contiguous(kChannelsLast));
  add(Values({5, 3, 7, 7}).contiguous(kChannelsLast), Floats({5, 3, 7, 7}));
  add(Floats({2, 4, 3, 3}).contiguous(kChannelsLast), Values({2, 4, 3, 3}).contiguous(kChannelsLast));
  add(Floats({4, 6}), Values({6, 4}).t());
  add(Floats({19}), {});
  // More than one launch holds.
  for (int64_t size = 1; size < 66; ++size) add(Floats({size + 1}).narrow(0, 1, size), Values({size}));
  for (const Write write : {Write::kAdd, Write::kOverwrite}) {
    Tensors expected;
    for (size_t i = 0; i < to.size(); ++i) {
      expected.push_back(Exact(to[i]) * (write == Write::kAdd ? 1 : 0));
      if (from[i].defined()) expected.back() += Exact(from[i]);
    }
    CopyEach(to, from, write);
    for (size_t i = 0; i < to.size(); ++i) EXPECT_TRUE(Right(to[i], expected[i], 1e-7)) << i;
  }
}

TEST_P(KernelTest, AdamWWithClippingAnEmaAndACopy) {
  std::vector<FusedAdamW::Span> spans;
  for (const at::Tensor& copy : {Values({33, 10, 3, 3}).contiguous(kChannelsLast), Values({5}), Values({41, 101})}) {
    const auto floats = [&] { return Floats({copy.numel()}); };
    spans.push_back({floats(), floats(), floats(), floats().square(), floats(), copy, copy.dim() > 1});
  }
  const FusedAdamW optimizer(spans);
  const auto scalar = [&](double value) { return at::full({}, value, device); };
  for (const auto& [updates, ema_decay] : {std::pair{1, 0.0}, {2, 1.0}, {5000, 0.75}}) {
    std::vector<Tensors> expected;
    for (const FusedAdamW::Span& span : spans) {
      const at::Tensor gradients = Exact(span.gradients) / 3;
      const at::Tensor m = 0.9 * Exact(span.first_moments) + 0.1 * gradients;
      const at::Tensor v = 0.999 * Exact(span.second_moments) + 0.001 * gradients.square();
      const at::Tensor step = m / (1 - std::pow(0.9, updates)) / ((v / (1 - std::pow(0.999, updates))).sqrt() + 1e-3);
      const at::Tensor weights = Exact(span.weights) * (span.decays ? 1 - 0.5 * 0.2 : 1) - 0.5 * step;
      expected.push_back({weights, m, v, ema_decay * Exact(span.averages) + (1 - ema_decay) * weights});
    }
    // A step that is skipped changes nothing.
    for (const double skipped : {1, 0})
      optimizer.Run({0.5, 0.9, 0.999, 0.2, 1e-3, ema_decay, scalar(skipped), scalar(3), scalar(updates)});
    for (size_t i = 0; i < spans.size(); ++i) {
      const FusedAdamW::Span& span = spans[i];
      const Tensors found = {span.weights, span.first_moments, span.second_moments, span.averages};
      for (size_t j = 0; j < found.size(); ++j) EXPECT_TRUE(Right(found[j], expected[i][j], 1e-6)) << i << " " << j;
      EXPECT_TRUE(at::equal(span.copy, span.weights.view(span.copy.sizes()).to(GetParam())));
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Each, KernelTest, testing::Values(at::kFloat, at::kHalf, at::kBFloat16),
                         [](const auto& info) { return c10::toString(info.param); });

}  // namespace
}  // namespace dalle2::gpu
