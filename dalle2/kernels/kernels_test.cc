// Each kernel against its plain form in double precision, with gradients, on each instruction set and on threads.

#include <array>
#include <cmath>

#include "dalle2/kernels/convolution.h"
#include "dalle2/kernels/dense_attention.h"
#include "dalle2/kernels/dispatch.h"
#include "dalle2/kernels/gelu.h"
#include "dalle2/kernels/group_norm.h"
#include "dalle2/kernels/matmul.h"
#include "dalle2/kernels/modulation.h"
#include "dalle2/kernels/rowwise.h"
#include "dalle2/kernels/sparse_attention.h"
#include "dalle2/kernels/word_sum.h"
#include "dalle2/nn/attention.h"
#include "dalle2/testing/recording.h"

namespace dalle2 {
namespace {

using Function = std::function<at::Tensor(const Tensors&)>;

class KernelTest : public testing::TestWithParam<std::tuple<simd::Isa, int>> {
 protected:
  void SetUp() override {
    if (std::get<0>(GetParam()) > simd::BestIsa()) GTEST_SKIP() << "this processor lacks that instruction set";
    ReplaceMklMatmul();
    at::set_num_threads(std::get<1>(GetParam()));
  }

  // The output, and the gradients of the inputs.
  static Tensors Results(const Function& function, Tensors inputs, at::ScalarType type) {
    for (at::Tensor& input : inputs) input = input.to(type).detach().requires_grad_();
    const at::Tensor output = function(inputs);
    Tensors results = torch::autograd::grad({output}, inputs, {Pattern("dy", output.sizes()).to(type)});
    results.push_back(output.detach());
    for (at::Tensor& result : results) result = result.to(at::kFloat);
    return results;
  }

  static void ExpectSame(const Function& ours, const Function& plain, const Tensors& inputs) {
    const Tensors actual = Results(ours, inputs, at::kFloat);
    const Tensors expected = Results(plain, inputs, at::kDouble);
    for (size_t i = 0; i < actual.size(); ++i)
      EXPECT_TRUE(Close(actual[i], expected[i], 1e-5))
          << "result " << i << " for " << inputs[0].sizes() << inputs.back().sizes();
  }

  const IsaLimit limit{std::get<0>(GetParam())};
};

INSTANTIATE_TEST_SUITE_P(Each, KernelTest,
                         testing::Combine(testing::Values(simd::Isa::kAvx2, simd::Isa::kAvx512),
                                          testing::Values(1, 4)));

TEST_P(KernelTest, ProductsOfAnyShapeAndStride) {
  const std::vector<std::array<int64_t, 4>> shapes = {{1, 1, 1, 1},      {1, 7, 19, 5},      {1, 101, 300, 530},
                                                      {1, 20, 33, 3000}, {1, 5, 700, 260},   {6, 98, 65, 70},
                                                      {1, 300, 270, 40}, {1, 209, 1100, 259}};
  for (const auto& [count, m, n, k] : shapes) {
    const auto stored = [&](const char* name, int64_t rows, int64_t columns, int how) {
      if (how == 1) return Pattern(name, {count, columns, rows + 3}).narrow(2, 2, rows).mT();
      return how == 0 ? Pattern(name, {count, rows, columns})
                      : Pattern(name, {1, rows, columns, 2}).select(3, 1).expand({count, -1, -1});
    };
    for (int how = 0; how < 9; ++how) {
      const at::Tensor a = stored("a", m, k, how / 3);
      const at::Tensor b = stored("b", k, n, how % 3);
      const at::Tensor room = at::ones({count, m + 1, n + 1});
      const at::Tensor expected = room.clone();
      const at::Tensor product = at::bmm(a.to(at::kDouble), b.to(at::kDouble)).to(at::kFloat);
      expected.slice(1, 0, m).slice(2, 0, n).copy_(product + how % 2);
      MultiplyInto(room.slice(1, 0, m).slice(2, 0, n), a, b, how % 2 == 1);
      EXPECT_TRUE(Close(room, expected, 1e-5)) << m << " " << n << " " << k << " " << how;
      EXPECT_TRUE(Close(at::addmm(b[0][0], a[0], b[0]), product[0] + b[0][0], 1e-5));
    }
  }
}

TEST_P(KernelTest, Convolutions) {
  const std::vector<std::array<int64_t, 6>> shapes = {
      {2, 16, 16, 12, 12, 3}, {3, 48, 80, 9, 14, 3}, {1, 272, 144, 16, 16, 3}, {5, 16, 32, 32, 30, 3},
      {2, 3, 8, 15, 17, 7},   {3, 6, 20, 7, 10, 5},  {2, 5, 7, 6, 5, 1}};
  for (const auto& [samples, in, out, height, width, kernel] : shapes) {
    const Tensors inputs = {Pattern("x", {samples, in, height, width}), Pattern("b", {out}),
                            Pattern("w", {out, in, kernel, kernel})};
    ExpectSame([&](const Tensors& x) { return Convolve(x[0], x[2], x[1], 1, kernel / 2, 1); },
               [&](const Tensors& x) { return at::conv2d(x[0], x[2], x[1], 1, kernel / 2); }, inputs);
  }
}

TEST_P(KernelTest, GroupNormWithALargeMeanToo) {
  for (const auto& [channels, groups, side, mean] :
       {std::tuple{6, 2, 3, 0}, {40, 8, 23, 0}, {64, 8, 32, 20}, {4, 1, 1, 0}}) {
    const Tensors inputs = {Pattern("x", {3, channels, side, side}) + mean, Pattern("gain", {3, channels}) * 3,
                            Pattern("bias", {3, channels})};
    const auto plain = [&](const Tensors& x) {
      return at::silu(at::group_norm(x[0], groups) * x[1].view({3, -1, 1, 1}) + x[2].view({3, -1, 1, 1}));
    };
    ExpectSame([&](const Tensors& x) { return GroupNormSilu(x[0], groups, 1e-5, x[1], x[2]); }, plain, inputs);
  }
}

TEST_P(KernelTest, ModulationAndTanhGelu) {
  for (const int width : {5, 38, 128}) {
    const at::Tensor x = Pattern("x", {3, 50, width});
    const auto modulated = [&](const Tensors& in) {
      const Tensors parts = in[1].unsqueeze(1).chunk(2, 2);
      return at::layer_norm(in[0], width, {}, {}, 1e-6) * (1 + parts[0]) + parts[1];
    };
    ExpectSame([](const Tensors& in) { return ModulatedLayerNorm(in[0], in[1], 1e-6); }, modulated,
               {x + 3, Pattern("scale_shift", {3, 2 * width})});
    ExpectSame([](const Tensors& in) { return AddGated(in[0], in[1], in[2]); },
               [](const Tensors& in) { return in[0] + in[1] * in[2].unsqueeze(1); },
               {x, Pattern("y", x.sizes()), Pattern("gate", {3, width})});
    ExpectSame([](const Tensors& in) { return LinearGelu(in[0], in[1], in[2]); },
               [](const Tensors& in) { return at::gelu(at::linear(in[0], in[1], in[2]), "tanh"); },
               {Pattern("x", {3, 50, 4}) * 6, Pattern("weight", {width, 4}), Pattern("bias", {width})});
  }
}

TEST_P(KernelTest, DenseAttentionOverSeveralTilesAndWithMaskedKeys) {
  for (const auto& [queries, keys, dim, masks] :
       {std::tuple{150, 150, 12, false}, {270, 7, 36, true}, {3, 2, 4, true}}) {
    const at::Tensor bias = (Pattern("mask", {2, keys}) * at::arange(keys) > 0) * (masks ? -10000.0 : 0.0);
    const auto ours = [&](const Tensors& in) {
      return masks ? DenseAttention({in[0].unsqueeze(2), in[1]}, bias)
                   : DenseAttention({at::cat({in[0].unsqueeze(2), in[1]}, 2)}, {});
    };
    const auto plain = [&](const Tensors& in) {
      const at::Tensor logits = at::einsum("bqhd,bkhd->bhqk", {in[0], in[1].select(2, 0)}) / std::sqrt(dim);
      return at::einsum("bhqk,bkhd->bqhd", {(logits + bias.view({2, 1, 1, -1})).softmax(3), in[1].select(2, 1)});
    };
    ExpectSame(ours, plain, {Pattern("q", {2, queries, 3, dim}) * 3, Pattern("kv", {2, keys, 2, 3, dim})});
  }
}

TEST_P(KernelTest, WordSumReadsEachWordOnce) {
  for (const int64_t count : {1, 63, 64, 1001, 200003}) {
    const at::Tensor words = Pattern("words", {2 * count});
    EXPECT_EQ(WordSum(words), words.view(at::kLong).sum().item<int64_t>()) << count;
  }
}

TEST_P(KernelTest, LayerNorm) {
  for (const int width : {5, 38, 512}) {
    const Tensors inputs = {Pattern("x", {3, 100, width}) + 3, Pattern("gain", {width}), Pattern("bias", {width})};
    const auto bias = [](const Tensors& x) { return x.size() == 3 ? x[2] : at::Tensor(); };
    for (const Tensors& given : {inputs, {inputs[0], inputs[1]}})
      ExpectSame([&](const Tensors& x) { return LayerNormalize(x[0], x[1], bias(x), 1e-5); },
                 [&](const Tensors& x) { return at::layer_norm(x[0], width, x[1], bias(x)); }, given);
  }
}

TEST(LayerNormTest, GradientsOfGainAndBiasAreRightOverManyRowsOf16Bits) {
  for (const at::ScalarType type : {at::kBFloat16, at::kHalf}) {
    const at::Tensor x = (Pattern("x", {8, 4096, 16}) + at::arange(16)).to(type);
    const at::Tensor dy = (Pattern("dy", x.sizes()) + 1).to(type);
    const at::Tensor gain = at::ones(16).requires_grad_();
    const at::Tensor bias = at::zeros(16).requires_grad_();
    const at::Tensor y = LayerNormalize(x, gain, bias, 1e-5);
    EXPECT_EQ(y.scalar_type(), type);
    y.backward(dy);
    const at::Tensor exact_dy = dy.to(at::kDouble);
    const at::Tensor of_gain = (at::layer_norm(x.to(at::kDouble), 16) * exact_dy).flatten(0, 1).sum(0);
    EXPECT_TRUE(Close(gain.grad(), of_gain.to(at::kFloat), 1e-4));
    EXPECT_TRUE(Close(bias.grad(), exact_dy.flatten(0, 1).sum(0).to(at::kFloat), 1e-4));
  }
}

TEST_P(KernelTest, GatesAndUnitLengths) {
  for (const auto& [width, scale] : {std::pair{2, 1}, {38, 4}, {256, 200}}) {
    const Tensors inputs = {Pattern("x", {3, 100, width}) * scale};
    ExpectSame([](const Tensors& x) { return Gated(x[0], Activation::kSilu); },
               [](const Tensors& x) { return x[0].chunk(2, 2)[0] * at::silu(x[0].chunk(2, 2)[1]); }, inputs);
    ExpectSame([](const Tensors& x) { return Gated(x[0], Activation::kGelu); },
               [](const Tensors& x) { return x[0].chunk(2, 2)[0] * at::gelu(x[0].chunk(2, 2)[1]); }, inputs);
    ExpectSame([](const Tensors& x) { return L2Normalize(x[0]); },
               [](const Tensors& x) { return x[0] / x[0].norm(2, -1, true); }, inputs);
  }
  EXPECT_TRUE(at::equal(L2Normalize(at::zeros({2, 5})), at::zeros({2, 5})));
}

// After the prefix, a token sees those whose distance is a multiple of `period`, and the one before it.
SparseAttention Periodic(int64_t tokens, int64_t prefix, int64_t period) {
  SparseAttention::Groups groups(period);
  for (int64_t token = prefix; token < tokens; ++token) groups[token % period].push_back(token);
  return {tokens, prefix, groups, [period](int64_t q, int64_t k) { return (q - k) % period == 0 || k + 1 == q; }};
}

TEST_P(KernelTest, SparseAttentionOfAnyShapeAndStride) {
  const std::vector<std::array<int64_t, 5>> shapes = {
      {3, 1, 1, 2, 1}, {40, 9, 7, 5, 4}, {420, 140, 9, 64, 4}, {530, 300, 1, 19, 3}, {90, 20, 3, 8, 9}};
  for (const auto& [tokens, prefix, period, dim, scale] : shapes) {
    const SparseAttention pattern = Periodic(tokens, prefix, period);
    // The heads lie as a projection leaves them, and the values' rows are not contiguous.
    const auto split = [](const Tensors& x) {
      return Tensors{x[0].select(2, 0).transpose(1, 2), x[0].select(2, 1).transpose(1, 2), x[1].mT()};
    };
    ExpectSame([&](const Tensors& x) { return pattern.Attend(split(x)[0], split(x)[1], split(x)[2]); },
               [&](const Tensors& x) {
                 const at::Tensor logits = at::matmul(split(x)[0], split(x)[1].mT()) / std::sqrt(dim);
                 return at::matmul(logits.masked_fill(~pattern.Mask(at::kCPU), -INFINITY).softmax(3), split(x)[2]);
               },
               {Pattern("qk", {2, tokens, 2, 3, dim}) * scale, Pattern("v", {2, 3, dim, tokens})});
  }
}

TEST_P(KernelTest, SparseAttentionGivesMaskedTokensNoWeight) {
  const SparseAttention pattern = Periodic(50, 7, 4);
  const at::Tensor x = Pattern("x", {1, 1, 50, 50}) * 20;
  const at::Tensor weights = pattern.Attend(x, x.flip(2), at::eye(50).view_as(x));
  EXPECT_EQ(weights.masked_fill(pattern.Mask(at::kCPU), 0).count_nonzero().item<int64_t>(), 0);
  EXPECT_TRUE(Close(weights.sum(3), at::ones({1, 1, 50}), 1e-6));
}

// A step is skipped only if its NaN reaches the loss or the gradients.
TEST_P(KernelTest, NanIsPassedOn) {
  const at::Tensor x = at::ones({1, 16, 16, 16});
  x[0][3][4][12] = NAN;
  for (const at::Tensor& y :
       {Gated(x, Activation::kSilu), Gated(x, Activation::kGelu), L2Normalize(x),
        Periodic(16, 2, 3).Attend(x, at::ones_like(x), at::ones_like(x)),
        GroupNormSilu(x, 2, 1e-5, at::ones({16}), at::ones({16})), Convolve(x, at::ones({16, 16, 3, 3}), {}, 1, 1, 1)})
    EXPECT_TRUE(y.isnan().any().item<bool>());
}

TEST_P(KernelTest, CrossAttentionToFewKeys) {
  CrossAttention attention(12, 10, {.heads = 3, .head_dim = 32, .cosine = false, .scale = 0.2});
  const std::vector<NamedParameter> parameters = attention.Parameters();
  Tensors inputs = {Pattern("x", {2, 50, 12}), Pattern("context", {2, 4, 10})};
  for (const auto& [name, parameter] : parameters) inputs.push_back(PatternWeight(name, parameter->shape));
  const auto run = [&](const Tensors& x) {
    for (size_t i = 0; i < parameters.size(); ++i) parameters[i].parameter->value = x[i + 2];
    return attention.Forward(x[0], x[1]);
  };
  ExpectSame(
      run,
      [&](const Tensors& x) {
        const IsaLimit plain(simd::Isa::kNone);
        return run(x);
      },
      inputs);
}

}  // namespace
}  // namespace dalle2
