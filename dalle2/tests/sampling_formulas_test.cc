// Negative prompts and start images against their formulas, which are written out here. Only the networks are shared.

#include <cmath>
#include <numbers>

#include "dalle2/config/fields.h"
#include "dalle2/model/dalle/dalle.h"
#include "dalle2/model/dalle/transformer.h"
#include "dalle2/model/imagen/imagen.h"
#include "dalle2/model/imagen/unet.h"
#include "dalle2/model/prior/network.h"
#include "dalle2/model/prior/prior.h"
#include "dalle2/model/unet/decoder.h"
#include "dalle2/model/unet/resize.h"
#include "dalle2/model/unet/unet.h"
#include "dalle2/model/vae/kinds.h"
#include "dalle2/testing/recording.h"
#include "dalle2/testing/status.h"

namespace dalle2 {
namespace {

constexpr double kTolerance = 1e-4;
constexpr double kScale = 3;

template <typename Message>
Message Parsed(const std::string& text) {
  Message message;
  CHECK_EQ(ParseText(text, "", message), absl::OkStatus());
  return message;
}

// Of the linear schedule with 100 timesteps. Timestep -1 is the data.
double AlphaBar(int t) {
  double product = 1;
  for (int i = 0; i <= t; ++i) product *= 1 - (0.001 + (0.2 - 0.001) * i / 99);
  return product;
}

at::Tensor Flags(bool value) { return at::full({2}, value, at::kBool); }

// Each prompt gets a pass of its own.
at::Tensor Guided(const Network& network, const TensorMap& shared, TensorMap prompt, TensorMap negative) {
  prompt.insert(shared.begin(), shared.end());
  negative.insert(shared.begin(), shared.end());
  const at::Tensor away = InferWith(network)(negative).at("output");
  return away + kScale * (InferWith(network)(prompt).at("output") - away);
}

// The images are 12 wide and 8 high, and the models were made for 8 by 8.
class ImageTest : public testing::Test {
 protected:
  const at::Tensor noise = Pattern("noise", {2, 3, 8, 12}) * 2;
  const at::Tensor image = Pattern("image", {2, 3, 8, 12});  // In [-1, 1].
  const TensorMap batch = {{"start_image", (image + 1) / 2},
                           {"image_embed", Pattern("embed", {2, 6})},
                           {"text_encodings", Pattern("text", {2, 4, 8})},
                           {"negative_image_embed", Pattern("other embed", {2, 6})},
                           {"negative_text_encodings", Pattern("other text", {2, 4, 8})}};
  Network network;
};

class DecoderFormulaTest : public ImageTest {
 protected:
  at::Tensor Actual(const std::string& sampler, const TensorMap& inputs, const SampleOptions& options) {
    const auto config = Parsed<DecoderConfig>(
        "unet {dim: 8 dim_mults: [1, 2] num_resnet_blocks: 0 resnet_groups: 2 attn_heads: 1 image_embed_dim: 6 "
        "cond_on_text_encodings: true text_embed_dim: 8 max_text_len: 4 combine_upsample_fmaps: true} "
        "normalize_image_embeds: false diffusion {timesteps: 100 beta_schedule: linear prediction: v "
        "learned_variance: false} sampler {cond_scale: 3 " +
        sampler + "}");
    const std::unique_ptr<Decoder> decoder = Decoder::Create(config, 8, at::kCPU).value();
    network = BuildUnet(decoder->config().unet());
    BindPatternWeights(network.Parameters());
    return decoder->GenerateFrom(inputs, noise, nullptr, InferWith(network), options) * 2 - 1;
  }

  at::Tensor EstimateX0(const at::Tensor& x, int t, bool has_negative_embed = true) const {
    const at::Tensor v =
        Guided(network, {{"noisy", x}, {"time", at::full({2}, t, at::kLong)}, {"keep_text", Flags(true)}},
               {{"image_embed", batch.at("image_embed")},
                {"text_encodings", batch.at("text_encodings")},
                {"keep_image", Flags(true)}},
               {{"image_embed", batch.at("negative_image_embed")},
                {"text_encodings", batch.at("negative_text_encodings")},
                {"keep_image", Flags(has_negative_embed)}});
    return (std::sqrt(AlphaBar(t)) * x - std::sqrt(1 - AlphaBar(t)) * v).clamp(-1, 1);
  }

  at::Tensor Noised(int t) const { return std::sqrt(AlphaBar(t)) * image + std::sqrt(1 - AlphaBar(t)) * noise; }

  static at::Tensor DdimStep(const at::Tensor& x, const at::Tensor& x0, int t, int next) {
    const at::Tensor epsilon = (x - std::sqrt(AlphaBar(t)) * x0) / std::sqrt(1 - AlphaBar(t));
    return std::sqrt(AlphaBar(next)) * x0 + std::sqrt(1 - AlphaBar(next)) * epsilon;
  }

  // From `time` down to 0, in steps of 20.
  at::Tensor Ddim(at::Tensor x, int time, bool has_negative_embed = true) const {
    for (; time > 0; time -= 20) x = DdimStep(x, EstimateX0(x, time, has_negative_embed), time, time - 20);
    return x;
  }
};

TEST_F(DecoderFormulaTest, ANegativePromptReplacesTheConditionsThatItHas) {
  const at::Tensor actual = Actual("steps: 4", batch, {});
  EXPECT_TRUE(Close(actual, Ddim(noise, 80), kTolerance));
  TensorMap only_text = batch;
  only_text.erase("negative_image_embed");
  const at::Tensor without_embed = Actual("steps: 4", only_text, {});
  EXPECT_TRUE(Close(without_embed, Ddim(noise, 80, /*has_negative_embed=*/false), kTolerance));
  EXPECT_FALSE(Close(without_embed, actual, 100 * kTolerance));
}

TEST_F(DecoderFormulaTest, StrengthTakesTheLastStepsAndRoundsTheirNumberDown) {
  for (const auto& [strength, time] : {std::pair{0.25, 20}, {0.74, 40}, {0.75, 60}, {1.0, 80}}) {
    const at::Tensor actual = Actual("steps: 4", batch, {.strength = strength});
    EXPECT_TRUE(Close(actual, Ddim(Noised(time), time), kTolerance)) << strength;
  }
}

TEST_F(DecoderFormulaTest, DpmSolverBeginsWithAFirstOrderStepFromAStartImage) {
  // The timesteps are 99, 79, 59, 39 and 19.
  const at::Tensor actual = Actual("steps: 5 solver: dpm_solver", batch, {.strength = 0.6});
  const auto log_snr = [](int t) { return std::log(AlphaBar(t) / (1 - AlphaBar(t))); };
  const at::Tensor first = EstimateX0(Noised(59), 59);
  at::Tensor x = DdimStep(Noised(59), first, 59, 39);
  const double r = (log_snr(39) - log_snr(59)) / (log_snr(19) - log_snr(39));
  x = DdimStep(x, (1 + 1 / (2 * r)) * EstimateX0(x, 39) - first / (2 * r), 39, 19);
  EXPECT_TRUE(Close(actual, EstimateX0(x, 19), kTolerance));
}

class ImagenFormulaTest : public ImageTest {
 protected:
  at::Tensor Actual(const std::string& more) {
    auto config = Parsed<ImagenConfig>(
        "unet {dim: 8 dim_mults: [1, 2] num_resnet_blocks: 0 attn_heads: 1 attn_dim_head: 32 text_embed_dim: 8 "
        "max_text_len: 4 attn_pool_num_latents: 2} sampler {steps: 4 cond_scale: 3 keep_parallel_frac: 1 "
        "dynamic_thresholding: false}");
    config.MergeFrom(Parsed<ImagenConfig>(more));
    const std::unique_ptr<Imagen> imagen = Imagen::Create(config, 8).value();
    network = BuildImagenUnet(imagen->config());
    BindPatternWeights(network.Parameters());
    const auto unused_noise = [&](std::string_view, int64_t) { return noise; };
    return imagen->GenerateFrom(batch, noise, unused_noise, InferWith(network), {.strength = 0.5}) * 2 - 1;
  }

  at::Tensor Output(const at::Tensor& input, double time) const {
    return Guided(network, {{"noisy", input}, {"time", at::full({2}, time, at::kFloat)}, {"keep_text", Flags(true)}},
                  {{"text_encodings", batch.at("text_encodings")}},
                  {{"text_encodings", batch.at("negative_text_encodings")}});
  }
};

TEST_F(ImagenFormulaTest, InContinuousTime) {
  const at::Tensor actual = Actual("diffusion {pred_objective: v} sampler {solver: ddim}");
  // On the cosine schedule, alpha and sigma are the cosine and the sine of this.
  const auto angle = [](double time) { return (time + 0.008) / 1.008 * std::numbers::pi / 2; };
  const auto estimate = [&](const at::Tensor& x, double a) {
    return (std::cos(a) * x - std::sin(a) * Output(x, -2 * std::log(std::tan(a)))).clamp(-1, 1);
  };
  const double now = angle(0.5);
  const double next = angle(0.25);
  at::Tensor x = std::cos(now) * image + std::sin(now) * noise;
  const at::Tensor x0 = estimate(x, now);
  x = std::cos(next) * x0 + std::sin(next) * (x - std::cos(now) * x0) / std::sin(now);
  EXPECT_TRUE(Close(actual, estimate(x, next), kTolerance));
}

TEST_F(ImagenFormulaTest, Elucidated) {
  // The sigmas are 4, 3, 2 and 1.
  const at::Tensor actual = Actual("elucidated {sigma_max: 4 sigma_min: 1 rho: 1 s_churn: 0 sigma_data: 0.5}");
  const auto denoise = [&](const at::Tensor& x, double sigma) {
    const double total = std::hypot(sigma, 0.5);
    return (0.25 / (total * total) * x + sigma * 0.5 / total * Output(x / total, std::log(sigma) / 4)).clamp(-1, 1);
  };
  const at::Tensor x = image + 2 * noise;
  const at::Tensor slope = (x - denoise(x, 2)) / 2;
  const at::Tensor next_slope = x - slope - denoise(x - slope, 1);
  EXPECT_TRUE(Close(actual, denoise(x - (slope + next_slope) / 2, 1), kTolerance));
}

TEST(PriorFormulaTest, ANegativePromptIsAWholeCondition) {
  const auto config = Parsed<PriorConfig>(
      "net {dim: 8 depth: 1 heads: 2 dim_head: 4 max_text_len: 4} diffusion {timesteps: 100 beta_schedule: linear} "
      "text_cond_drop_prob: 0.2 image_cond_drop_prob: 0.2 normalize_embeds: false image_embed_scale: 2 "
      "sampler {solver: dpm_solver steps: 2 cond_scale: 3 best_of: 1}");
  const std::unique_ptr<Prior> prior = Prior::Create(config, at::kCPU).value();
  const Network network = BuildPriorNetwork(prior->config());
  BindPatternWeights(network.Parameters());
  const TensorMap prompt = {{"text_embed", Pattern("a", {2, 8})}, {"text_encodings", Pattern("b", {2, 4, 8})}};
  const TensorMap negative = {{"text_embed", Pattern("c", {2, 8})}, {"text_encodings", Pattern("d", {2, 4, 8})}};
  TensorMap batch = prompt;
  for (const auto& [name, value] : negative) batch["negative_" + name] = value;
  const at::Tensor noise = Pattern("noise", {2, 8});

  const auto estimate = [&](const at::Tensor& x, int t) {
    const TensorMap shared = {
        {"noisy", x}, {"time", at::full({2}, t, at::kLong)}, {"keep_image", Flags(true)}, {"keep_text", Flags(true)}};
    return Guided(network, shared, prompt, negative);
  };
  const at::Tensor x0 = estimate(noise, 99);
  const at::Tensor epsilon = (noise - std::sqrt(AlphaBar(99)) * x0) / std::sqrt(1 - AlphaBar(99));
  const at::Tensor x = std::sqrt(AlphaBar(49)) * x0 + std::sqrt(1 - AlphaBar(49)) * epsilon;
  EXPECT_TRUE(Close(prior->PredictWith(batch, prior->config().sampler(), noise, nullptr, InferWith(network)),
                    estimate(x, 49) / 2, kTolerance));
}

TEST(DalleFormulaTest, EachTokenIsTheLikeliestOfTheGuidedLogits) {
  const DalleConfig config =
      ResolveDalle(
          Parsed<DalleConfig>(
              "dim: 8 depth: 1 heads: 2 dim_head: 6 num_text_tokens: 40 text_seq_len: 3 "
              "num_image_tokens: 50 image_fmap_size: 3 null_cond_prob: 0.2 sampler {cond_scale: 3 temperature: 0}"))
          .value();
  const Network network = BuildDalle(config);
  BindPatternWeights(network.Parameters());
  const Dalle dalle(config);
  const at::Tensor prompt = at::arange(1, 13).view({4, 3});
  const at::Tensor negative = prompt + 20;
  const at::Tensor tokens =
      dalle.Generate({{"tokens", prompt}, {"negative_tokens", negative}}, Rng(0).ForSamples(0, 4), InferWith(network));
  // The pass of training gives the logits at every place at once.
  DalleConfig keeps_text = config;
  keeps_text.set_null_cond_prob(0);
  const auto logits = [&](const at::Tensor& text) {
    const TensorMap inputs =
        Dalle(keeps_text)
            .Prepare({{"tokens", text}, {"image_tokens", tokens}}, Rng(0).ForSamples(0, 4), 0, nullptr)
            .inputs;
    return InferWith(network)(inputs).at("image_logits");
  };
  EXPECT_TRUE(at::equal(tokens, (logits(negative) + kScale * (logits(prompt) - logits(negative))).argmax(2)));
  EXPECT_FALSE(at::equal(tokens, dalle.Generate({{"tokens", prompt}}, Rng(0).ForSamples(0, 4), InferWith(network))));
}

TEST(OblongTest, CubicEnlargingIsThatOfASquareWithZerosBeyondTheEdge) {
  const at::Tensor x = Pattern("map", {1, 2, 3, 5});
  const at::Tensor square = ResizeCubic(at::constant_pad_nd(x, {0, 0, 0, 2}), {10, 10});
  EXPECT_TRUE(Close(ResizeCubic(x, {6, 10}), square.slice(2, 0, 6), 1e-6));
}

TEST(OblongTest, AVaeTreatsTheLeftOfAWideImageAsThatOfASquare) {
  const auto config = Parsed<VaeConfig>("discrete {num_tokens: 64 codebook_dim: 4 hidden_dim: 6 num_layers: 1}");
  const std::unique_ptr<Vae> vae = MakeVae(config).value();
  BindPatternWeights(vae->Parameters());
  const at::NoGradGuard no_grad;
  const at::Tensor wide = Pattern("image", {1, 3, 16, 24}).abs();
  const at::Tensor square = wide.slice(3, 0, 16);
  // Its convolutions see only a few pixels.
  EXPECT_TRUE(Close(vae->DecodeLatent(vae->Latent(wide)).slice(3, 0, 8),
                    vae->Decode(vae->Tokenize(square)).slice(3, 0, 8), 1e-5));
}

}  // namespace
}  // namespace dalle2
