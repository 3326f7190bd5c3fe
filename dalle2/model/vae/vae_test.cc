#include <cmath>
#include <numbers>

#include "dalle2/config/fields.h"
#include "dalle2/model/vae/discrete.h"
#include "dalle2/model/vae/kinds.h"
#include "dalle2/testing/recording.h"
#include "dalle2/testing/status.h"

namespace dalle2 {
namespace {

constexpr double kTolerance = 1e-4;

Recording Load(const std::string& name, VaeConfig& config) {
  return LoadRecording("dalle2/model/vae/testdata/" + name + ".safetensors", config);
}

TEST(VaeTest, TokensAndPicturesMatchTheOriginals) {
  for (const std::string name : {"plain", "straight_through", "reinmax", "openai", "vqgan", "gumbel_vqgan"}) {
    SCOPED_TRACE(name);
    VaeConfig config;
    Recording recording = Load(name, config);
    ASSERT_OK_AND_ASSIGN(const std::unique_ptr<Vae> vae, MakeVae(config));
    BindPatternWeights(vae->Parameters());
    const at::Tensor image = Pattern("image", {3, vae->shape().channels, 16, 16}).abs();
    EXPECT_TRUE(Close(vae->Encode(image), recording.tensors["encoded"], kTolerance));
    EXPECT_TRUE(at::equal(vae->Tokenize(image), recording.tensors["tokens"].to(at::kLong)));
    EXPECT_TRUE(Close(vae->Decode(vae->Tokenize(image)), recording.tensors["decoded"], kTolerance));
    EXPECT_TRUE(Close(vae->DecodeLatent(vae->Latent(image)), recording.tensors["decoded"], kTolerance));
  }
}

TEST(VaeTest, LossAndGradientsMatchTheOriginal) {
  for (const std::string name : {"plain", "straight_through", "reinmax"}) {
    SCOPED_TRACE(name);
    VaeConfig config;
    Recording recording = Load(name, config);
    const DiscreteVaeConfig& discrete = config.discrete();
    const Network network = DiscreteVae::BuildNetwork(discrete);
    BindPatternWeights(network.Parameters());
    const VaeObjective objective(discrete);
    const TensorMap batch = {{"image", Pattern("image", {3, discrete.channels(), 16, 16}).abs()}};
    Objective::Example example = objective.Prepare(batch, Rng(0).ForSamples(0, 3), 0, nullptr);
    example.inputs["gumbel"] = Pattern("gumbel", example.inputs["gumbel"].sizes()) * 2;
    const at::Tensor loss = objective.Loss(network.Run(example.inputs, Rng(0)), example.targets).mean();
    EXPECT_TRUE(Close(loss, recording.tensors["loss"], kTolerance));
    loss.backward();
    ExpectRecordedGradients(network.Parameters(), recording, kTolerance);
    EXPECT_TRUE(Close(VaeObjective::Reconstruct(batch, InferWith(network)).at("output"), recording.tensors["decoded"],
                      kTolerance));
  }
}

TEST(VaeTest, TheNoiseIsGumbelAndTheTemperatureDoesNotCompound) {
  DiscreteVaeConfig config;
  config.set_anneal_rate(1e-3);
  const VaeObjective objective(config);
  EXPECT_NEAR(objective.Temperature(500), std::exp(-0.5), 1e-12);
  EXPECT_EQ(objective.Temperature(5000), 0.5);
  const at::Tensor noise =
      objective.Prepare({{"image", at::zeros({2, 3, 256, 256})}}, Rng(1).ForSamples(0, 2), 1, nullptr)
          .inputs.at("gumbel");
  EXPECT_NEAR(noise.mean().item<double>(), std::numbers::egamma, 5e-3);
  EXPECT_NEAR(noise.var().item<double>(), std::numbers::pi * std::numbers::pi / 6, 2e-2);
  EXPECT_NEAR(at::corrcoef(noise.flatten(1))[0][1].item<double>(), 0, 5e-3);
}

}  // namespace
}  // namespace dalle2
