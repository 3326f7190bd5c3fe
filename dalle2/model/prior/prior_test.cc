#include "dalle2/model/prior/prior.h"

#include "dalle2/base/status.h"
#include "dalle2/config/fields.h"
#include "dalle2/model/prior/network.h"
#include "dalle2/testing/recording.h"
#include "dalle2/testing/status.h"

namespace dalle2 {
namespace {

constexpr double kTolerance = 1e-4;

TensorMap PatternBatch(int64_t samples) {
  TensorMap batch = {{"image_embed", Pattern("image_embed", {samples, 12}) / 2},
                     {"text_embed", Pattern("text_embed", {samples, 12})},
                     {"text_encodings", Pattern("text_encodings", {samples, 5, 12})}};
  batch["text_encodings"][0].slice(0, 2).zero_();
  return batch;
}

class ParityTest : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    PriorConfig config;
    recording = LoadRecording("dalle2/model/prior/testdata/" + GetParam() + ".safetensors", config);
    ASSERT_OK_AND_ASSIGN(prior, Prior::Create(config, at::kCPU));
    network = BuildPriorNetwork(prior->config());
    BindPatternWeights(network.Parameters());
  }

  Recording recording;
  std::unique_ptr<Prior> prior;
  Network network;
};

TEST_P(ParityTest, OutputLossAndGradientsMatchTheOriginal) {
  const bool drops = prior->config().text_cond_drop_prob() > 0;
  const Prior::RandomInputs random = {.time = recording.tensors["time"].to(at::kLong),
                                      .noise = Pattern("noise", {4, 12}) * 2,
                                      .keep_image = at::arange(4) != (drops ? 2 : -1),
                                      .keep_text = at::arange(4) != (drops ? 1 : -1),
                                      .self_condition = true};
  const Objective::Example example = prior->PrepareWith(PatternBatch(4), random, InferWith(network));
  const TensorMap outputs = network.Run(example.inputs, Rng(0));
  EXPECT_TRUE(Close(outputs.at("output"), recording.tensors["output"], kTolerance));
  const at::Tensor loss = prior->Loss(outputs, example.targets).mean();
  EXPECT_TRUE(Close(loss, recording.tensors["loss"], kTolerance));
  loss.backward();
  ExpectRecordedGradients(network.Parameters(), recording, kTolerance);
}

TEST_P(ParityTest, TheBestSampleMatchesTheOriginal) {
  const PriorSamplerConfig& sampler = prior->config().sampler();
  const std::vector<int64_t> shape = {4 * sampler.best_of(), 12};
  const at::Tensor best = prior->PredictWith(PatternBatch(4), sampler, Pattern("start", shape) * 2, PatternNoise(shape),
                                             InferWith(network));
  EXPECT_TRUE(Close(best, recording.tensors["sample"], kTolerance));
}

INSTANTIATE_TEST_SUITE_P(Recorded, ParityTest,
                         testing::Values("defaults", "shared_prefix", "many_tokens", "plain_noise", "self_conditioned"),
                         [](const auto& info) { return info.param; });

absl::StatusOr<std::unique_ptr<Prior>> PriorWith(const std::vector<std::string>& overrides) {
  PriorConfig config;
  RETURN_IF_ERROR(ApplyOverrides({"net={dim: 12 depth: 2 heads: 2 dim_head: 4 max_text_len: 6}"}, config));
  RETURN_IF_ERROR(ApplyOverrides(overrides, config));
  return Prior::Create(config, at::kCPU);
}

TEST(PriorTest, DropoutActsOnlyInTrainingAndFollowsTheSample) {
  const auto run = [](const std::string& option, const Rng& rng, int64_t begin) {
    const auto prior = PriorWith({"condition_on_text_encodings=false", option}).value();
    const Network network = BuildPriorNetwork(prior->config());
    BindPatternWeights(network.Parameters());
    const TensorMap inputs = prior->Prepare(PatternBatch(4), Rng(1).ForSamples(0, 4), 1, nullptr).inputs;
    return network.Run(SliceBatch(inputs, begin, 4), rng.ForSamples(begin, 4 - begin)).at("output");
  };
  const at::Tensor plain = run("net.ff_dropout=0", Rng(2).WithDropout(), 0);
  EXPECT_TRUE(Close(run("net.ff_dropout=1e-9", Rng(2).WithDropout(), 0), plain, 1e-5)) << "with no shared prefix";
  for (const char* option : {"net.attn_dropout=0.3", "net.ff_dropout=0.3"}) {
    EXPECT_TRUE(at::equal(run(option, Rng(2), 0), plain));
    const at::Tensor dropped = run(option, Rng(2).WithDropout(), 0);
    EXPECT_FALSE(Close(dropped, plain, 1e-2));
    EXPECT_TRUE(Close(run(option, Rng(2).WithDropout(), 3), dropped.slice(0, 3), 1e-5));
  }
}

TEST(PriorTest, RefusesConfigsThatCannotRun) {
  EXPECT_THAT(PriorWith({"net.depth="}), IsBadInput("prior.net.depth must be set"));
  EXPECT_THAT(PriorWith({"net.num_timesteps=999"}), IsBadInput("at least prior.diffusion.timesteps"));
  EXPECT_THAT(PriorWith({"net.dim_head=5"}), IsBadInput("must be even"));
  EXPECT_THAT(PriorWith({"sampler.cond_scale=2", "text_cond_drop_prob=0.1"}), IsBadInput("guidance needs"));
  EXPECT_THAT(PriorWith({"sampler.steps=1001"}), IsBadInput("at most prior.diffusion.timesteps"));
  EXPECT_THAT(PriorWith({"diffusion.learned_variance=true"}), IsBadInput("does not learn its variance"));
}

}  // namespace
}  // namespace dalle2
