#include "dalle2/model/dalle/dalle.h"

#include <array>
#include <cmath>

#include "dalle2/base/status.h"
#include "dalle2/config/fields.h"
#include "dalle2/data/batch.h"
#include "dalle2/kernels/dispatch.h"
#include "dalle2/model/dalle/positions.h"
#include "dalle2/model/dalle/transformer.h"
#include "dalle2/testing/recording.h"
#include "dalle2/testing/status.h"

namespace dalle2 {
namespace {

constexpr double kTolerance = 1e-4;

at::Tensor PatternUniform(int64_t place) { return Pattern(absl::StrCat("token.", place), {2, 9}).abs(); }

class ParityTest : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    recording = LoadRecording("dalle2/model/dalle/testdata/" + GetParam() + ".safetensors", config);
    ASSERT_OK_AND_ASSIGN(config, ResolveDalle(config));
    network = BuildDalle(config);
    BindPatternWeights(network.Parameters());
    batch = {{"tokens", Tokens("text")}, {"image_tokens", Tokens("image")}};
  }

  at::Tensor Tokens(const char* name) const { return recording.tensors.at(name).to(at::kLong); }

  DalleConfig config;
  Recording recording;
  Network network;
  TensorMap batch;
};

TEST_P(ParityTest, LogitsLossAndGradientsMatchTheOriginal) {
  config.clear_null_cond_prob();
  const Dalle dalle(config);
  const Objective::Example example = dalle.Prepare(batch, Rng(0).ForSamples(0, 2), 1, nullptr);
  const TensorMap outputs = network.Run(example.inputs, Rng(0));
  for (const char* name : {"text_logits", "image_logits"})
    EXPECT_TRUE(Close(outputs.at(name), recording.tensors[name], kTolerance)) << name;
  const at::Tensor loss = dalle.Loss(outputs, example.targets).mean();
  EXPECT_TRUE(Close(loss, recording.tensors["loss"], kTolerance));
  loss.backward();
  ExpectRecordedGradients(network.Parameters(), recording, kTolerance);
}

TEST_P(ParityTest, CachedGenerationMatchesTheOriginalsUncached) {
  EXPECT_TRUE(at::equal(Dalle(config).GenerateWith(batch, PatternUniform, InferWith(network)), Tokens("generated")));
  batch[keys::kPrimeTokens] = Tokens("image");
  EXPECT_TRUE(at::equal(Dalle(config).GenerateWith(batch, PatternUniform, InferWith(network)), Tokens("primed")));
}

INSTANTIATE_TEST_SUITE_P(Recorded, ParityTest,
                         testing::Values("script_defaults", "shifted_rotary", "reversible_shared"),
                         [](const auto& info) { return info.param; });

absl::StatusOr<DalleConfig> Small(const std::vector<std::string>& overrides) {
  DalleConfig config;
  RETURN_IF_ERROR(ParseText(
      "dim: 8 heads: 2 dim_head: 6 num_text_tokens: 11 text_seq_len: 3 num_image_tokens: 9 image_fmap_size: 10", "",
      config));
  RETURN_IF_ERROR(ApplyOverrides(overrides, config));
  return ResolveDalle(config);
}

TEST(DalleTest, TheCacheChangesNoLogit) {
  for (const std::string type : {"full", "axial_row", "axial_col", "conv_like", "sparse"}) {
    ASSERT_OK_AND_ASSIGN(const DalleConfig config,
                         Small({"attn_types=" + type, "shift_tokens=true", "sampler.prime_tokens=13",
                                "null_cond_prob=0.1", "sampler.cond_scale=2"}));
    const Network network = BuildDalle(config);
    BindPatternWeights(network.Parameters());
    TensorMap batch = {{"tokens", at::tensor({4, 2, 0, 1, 1, 7}, at::kLong).view({2, 3})}};
    for (const bool primed : {false, true}) {
      if (primed) batch[keys::kPrimeTokens] = at::arange(200).view({2, 100}) % 7;
      std::array<Tensors, 2> logits;
      Tensors tokens;
      for (const bool cached : {false, true}) {
        const InferFn watch = [&](const TensorMap& inputs) {
          TensorMap outputs = InferWith(network)(inputs);
          logits[cached ? 1 : 0].push_back(outputs.at("image_logits"));
          return outputs;
        };
        tokens.push_back(Dalle(config).GenerateWith(batch, PatternUniform, watch, cached));
      }
      EXPECT_EQ(logits[1].size(), primed ? 87 : 100);
      EXPECT_TRUE(Close(at::cat(logits[1]), at::cat(logits[0]), 1e-5)) << type;
      EXPECT_TRUE(at::equal(tokens[0], tokens[1])) << type;
    }
  }
}

TEST(DalleTest, EachPatternIsDenseAttentionUnderItsMask) {
  for (const int side : {2, 7, 16}) {
    ASSERT_OK_AND_ASSIGN(const DalleConfig config, Small({"depth=4", "attn_types=axial_row,axial_col,conv_like,sparse",
                                                          absl::StrCat("image_fmap_size=", side)}));
    const Positions positions(config);
    const at::Tensor place = at::arange(positions.length()) - positions.text();
    const at::Tensor up = at::floor_divide(place, side).unsqueeze(1) - at::floor_divide(place, side);
    const at::Tensor left = (place % side).unsqueeze(1) - place % side;
    for (const auto& [type, near] : {std::pair{DalleConfig::axial_row, up == 0},
                                     {DalleConfig::axial_col, left == 0},
                                     {DalleConfig::conv_like, (up < 5) & (left >= 0) & (left < 5)},
                                     {DalleConfig::sparse, at::Tensor()}}) {
      SCOPED_TRACE(absl::StrCat(side, " ", DalleConfig::Attention_Name(type)));
      const SparseAttention& pattern = *positions.Pattern(type);
      const at::Tensor& mask = pattern.Mask(at::kCPU);
      if (near.defined()) {
        EXPECT_TRUE(at::equal(mask, (near | (place < 0)).tril()));
      } else if (side == 16) {  // The text, 3 of the 12 blocks before its window, and the window up to itself.
        EXPECT_EQ(mask[4 + 200].sum().item<int64_t>(), 4 + 3 * 16 + 9);
      }
      Tensors qkv;
      for (const char* name : {"q", "k", "v"})
        qkv.push_back((Pattern(name, {2, 3, positions.length(), 6}) * 3).requires_grad_());
      const at::Tensor dense = at::matmul(
          (at::matmul(qkv[0], qkv[1].mT()) / std::sqrt(6.0)).masked_fill(~mask, -INFINITY).softmax(3), qkv[2]);
      const Tensors expected = torch::autograd::grad({dense}, qkv, {Pattern("gradient", dense.sizes())});
      // The form that a GPU runs, and the CPU's kernel.
      for (const simd::Isa isa : {simd::Isa::kNone, simd::BestIsa()}) {
        const IsaLimit limit(isa);
        const at::Tensor sparse = pattern.Attend(qkv[0], qkv[1], qkv[2]);
        EXPECT_TRUE(Close(sparse, dense, 1e-5));
        const Tensors actual = torch::autograd::grad({sparse}, qkv, {Pattern("gradient", dense.sizes())});
        for (int i = 0; i < 3; ++i) EXPECT_TRUE(Close(actual[i], expected[i], 1e-5)) << i;
      }
    }
  }
}

TEST(DalleTest, TokensAreDrawnFromTheSoftmaxOfTheTopK) {
  ASSERT_OK_AND_ASSIGN(const DalleConfig config,
                       Small({"image_fmap_size=1", "num_image_tokens=4", "sampler={top_k: 3 temperature: 0.5}"}));
  constexpr int64_t kSamples = 40000;
  const at::Tensor logits = at::tensor({0.5F, -1.0F, 0.0F, 1.0F});
  const at::Tensor tokens = Dalle(config).Generate(
      {{"tokens", at::ones({kSamples, 3}, at::kLong)}}, Rng(1).ForSamples(0, kSamples),
      [&](const TensorMap&) { return TensorMap{{"image_logits", logits.expand({kSamples, 1, 4})}}; });
  EXPECT_TRUE(Close(tokens.flatten().bincount({}, 4) / double{kSamples},
                    at::where(logits < 0, -INFINITY, logits * 2).softmax(0), 0.015));
}

TEST(DalleTest, RefusesConfigsThatCannotRun) {
  EXPECT_THAT(Small({"attn_types=full,sparse,full"}), IsBadInput("3 values for 2 layers"));
  EXPECT_THAT(Small({"sampler.cond_scale=2"}), IsBadInput("dalle.null_cond_prob"));
  EXPECT_THAT(Small({"shift_tokens=true", "dim=10"}), IsBadInput("multiple of 4"));
  EXPECT_THAT(Small({"sampler.prime_tokens=100"}), IsBadInput("below the 100 tokens"));
}

}  // namespace
}  // namespace dalle2
