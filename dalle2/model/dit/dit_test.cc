// Against what tools/peer/record_dit.py recorded of diffusers.

#include "dalle2/model/dit/dit.h"

#include "dalle2/config/fields.h"
#include "dalle2/data/batch.h"
#include "dalle2/kernels/dispatch.h"
#include "dalle2/model/dit/transformer.h"
#include "dalle2/testing/recording.h"
#include "dalle2/testing/status.h"

namespace dalle2 {
namespace {

using testing::HasSubstr;

constexpr int64_t kImageSize = 48;

// The second sample has two tokens.
TensorMap TextBatch() {
  const at::Tensor is_token = at::arange(5) < at::tensor({5, 2}).unsqueeze(1);
  return {{keys::kTextEncodings, Pattern("text", {2, 5, 7}) * is_token.unsqueeze(2)},
          {keys::kEmptyTextEncoding, Pattern("empty", {1, 1, 7}).expand({2, 1, 7})}};
}

class DitParityTest : public testing::TestWithParam<const char*> {
 protected:
  void SetUp() override {
    DitConfig config;
    recording = LoadRecording(absl::StrCat("dalle2/model/dit/testdata/", GetParam(), ".safetensors"), config);
    dit = Dit::Create(config, kImageSize, at::kCPU).value();
    network = BuildDitTransformer(dit->config());
    BindPatternWeights(network.Parameters());
  }

  Recording recording;
  std::unique_ptr<Dit> dit;
  Network network;
};

INSTANTIATE_TEST_SUITE_P(Each, DitParityTest, testing::Values("alpha", "flow", "euler", "v"));

TEST_P(DitParityTest, OutputsAndGradientsAreDiffusers) {
  for (const simd::Isa isa : {simd::Isa::kNone, simd::Isa::kAvx512}) {
    const IsaLimit limit(isa);
    BindPatternWeights(network.Parameters());
    const at::Tensor noisy = Pattern("noisy", recording.tensors.at("noisy_gradient").sizes()).requires_grad_();
    const TensorMap inputs = {{"noisy", noisy},
                              {"time", at::tensor({981.0F, 17.5F})},
                              {"text_encodings", TextBatch().at(keys::kTextEncodings)}};
    const at::Tensor output = network.Run(inputs, Rng(0)).at("output");
    EXPECT_TRUE(Close(output, recording.tensors.at("output"), 1e-4));
    (output * Pattern("gradient", output.sizes())).sum().backward();
    EXPECT_TRUE(Close(noisy.grad(), recording.tensors.at("noisy_gradient"), 1e-4));
    // Softmax does not see the keys' bias, so its gradient must vanish beside that of the queries' bias.
    std::vector<NamedParameter> recorded;
    at::Tensor of_query_bias;
    for (const NamedParameter& named : network.Parameters()) {
      const at::Tensor largest = named.parameter->value.grad().abs().max();
      if (named.name.ends_with("to_q.bias")) of_query_bias = largest;
      if (named.name.ends_with("to_k.bias")) {
        EXPECT_LT((largest / of_query_bias).item<double>(), 1e-4) << named.name;
      } else {
        recorded.push_back(named);
      }
    }
    ExpectRecordedGradients(recorded, recording, 1e-4);
  }
}

TEST_P(DitParityTest, SamplesWhatThePipelineDoes) {
  const at::Tensor& expected = recording.tensors.at("sampled");
  TensorMap batch = TextBatch();
  batch[keys::kInitNoise] = Pattern("start", expected.sizes()) * 1.7;
  const at::Tensor sampled = dit->Generate(batch, Rng(0).ForSamples(0, 2), InferWith(network));
  EXPECT_TRUE(Close(dit->config().has_latent() ? sampled : sampled * 2 - 1, expected, 1e-4));
}

absl::StatusOr<std::unique_ptr<Dit>> Create(const std::string& text, int64_t image_size = kImageSize) {
  DitConfig config;
  EXPECT_OK(ParseText(text, "", config));
  return Dit::Create(config, image_size, at::kCPU);
}

TEST(DitTest, FlowMatchingTrainsOnTheStraightLineAtTheTimeThatItNames) {
  const auto dit = Create("diffusion {prediction: flow flow_shift: 3 logit_normal {}}").value();
  TensorMap batch = TextBatch();
  const at::Tensor x0 = Pattern("image", {2, 3, 4, 6});
  batch[keys::kImage] = (x0 + 1) / 2;
  const Objective::Example example = dit->Prepare(batch, Rng(1).ForSamples(0, 2), 1, nullptr);
  const at::Tensor velocity = (example.inputs.at("noisy") - x0) / PerSample(example.inputs.at("time") / 1000, x0);
  EXPECT_LT(dit->Loss({{"output", velocity}}, example.targets).max().item<double>(), 1e-9);
  EXPECT_TRUE(Close(dit->Loss({{"output", velocity + 2}}, example.targets), at::full({2}, 4.0F), 1e-5));
}

TEST(DitTest, ADroppedCaptionIsTheEmptyOne) {
  TensorMap batch = TextBatch();
  batch[keys::kImage] = at::zeros({2, 3, 2, 2});
  const auto text = [&](const char* config) {
    return Create(config).value()->Prepare(batch, Rng(1).ForSamples(0, 2), 1, nullptr).inputs.at("text_encodings");
  };
  EXPECT_TRUE(at::equal(text("cond_drop_prob: 0"), batch[keys::kTextEncodings]));
  EXPECT_TRUE(
      at::equal(text("cond_drop_prob: 1"), at::cat({batch[keys::kEmptyTextEncoding], at::zeros({2, 4, 7})}, 1)));
}

TEST(DitTest, RefusalsNameTheCause) {
  EXPECT_THAT(Create("latent {}", 264).status().message(),
              HasSubstr("a latent has 33 places on each side (dit.latent.stride is 8), which patches of 2 do not fit. "
                        "Set it to a multiple of 16, such as 272"));
  for (const auto& [config, cause] :
       {std::pair{"transformer {patch_size: 5}", "patches of 5 pixels do not fit"},
        {"transformer {num_attention_heads: 1 attention_head_dim: 6}", "a multiple of 4"},
        {"transformer {in_channels: 16}", "add dit.latent"},
        {"cond_drop_prob: 0 sampler {cond_scale: 2}", "dit.cond_drop_prob above 0"},
        {"sampler {flow_shift: 2}", "dit.sampler.flow_shift is for flow matching"},
        {"latent {} sampler {dynamic_thresholding: true}", "is for pixels"},
        {"diffusion {prediction: flow learned_variance: true}", "dit.diffusion.learned_variance"}})
    EXPECT_THAT(Create(config).status().message(), HasSubstr(cause));
}

}  // namespace
}  // namespace dalle2
