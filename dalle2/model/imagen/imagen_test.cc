#include "dalle2/model/imagen/imagen.h"

#include "dalle2/base/status.h"
#include "dalle2/config/fields.h"
#include "dalle2/data/batch.h"
#include "dalle2/model/imagen/unet.h"
#include "dalle2/testing/recording.h"
#include "dalle2/testing/status.h"

namespace dalle2 {
namespace {

constexpr double kTolerance = 1e-4;

class ParityTest : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    ImagenConfig config;
    recording = LoadRecording("dalle2/model/imagen/testdata/" + GetParam() + ".safetensors", config);
    ASSERT_OK_AND_ASSIGN(imagen, Imagen::Create(config, 8));
    network = BuildImagenUnet(imagen->config());
    BindPatternWeights(network.Parameters());
    shape = {3, config.unet().channels(), 8, 8};
    batch = {{"image", Pattern("image", shape).abs()}, {"text_encodings", Pattern("text_encodings", {3, 5, 6})}};
    batch["text_encodings"][0].slice(0, 2).zero_();
  }

  Recording recording;
  std::unique_ptr<Imagen> imagen;
  Network network;
  std::vector<int64_t> shape;
  TensorMap batch;
};

TEST_P(ParityTest, OutputLossAndGradientsMatchTheOriginal) {
  const at::Tensor level = Pattern("level", {3});
  const Imagen::RandomInputs random = {.level = imagen->config().has_elucidated() ? level * 2 : level.abs(),
                                       .noise = Pattern("noise", shape) * 2,
                                       .keep_text = at::arange(3) != 1,
                                       .self_condition = true,
                                       .lowres_time = Pattern("lowres_time", {3}).abs(),
                                       .lowres_noise = Pattern("lowres_noise", shape) * 2};
  const Objective::Example example = imagen->PrepareWith(batch, random, InferWith(network));
  const TensorMap outputs = network.Run(example.inputs, Rng(0));
  EXPECT_TRUE(Close(outputs.at("output"), recording.tensors["output"], kTolerance));
  const at::Tensor loss = imagen->Loss(outputs, example.targets).mean();
  EXPECT_TRUE(Close(loss, recording.tensors["loss"], kTolerance));
  loss.backward();
  ExpectRecordedGradients(network.Parameters(), recording, kTolerance);
}

TEST_P(ParityTest, SamplesMatchTheOriginal) {
  const at::Tensor drawn =
      imagen->GenerateFrom(batch, Pattern("start", shape) * 2, PatternNoise(shape), InferWith(network));
  EXPECT_TRUE(Close(drawn, recording.tensors["sample"], kTolerance));
}

TEST_P(ParityTest, InpaintingKeepsWhatIsGivenAndLetsItShapeTheRest) {
  const auto draw = [&](const at::Tensor& given) {
    batch[keys::kInpaintImage] = given;
    batch["inpaint_keep"] = (at::arange(8) < 4).expand({3, 1, 8, 8});
    return imagen->Generate(batch, Rng(0).ForSamples(0, 3), InferWith(network), {.inpaint_repeats = 2});
  };
  const at::Tensor drawn = draw(batch["image"]);
  EXPECT_TRUE(Close(drawn.slice(3, 0, 4), batch["image"].slice(3, 0, 4), 1e-6));
  EXPECT_FALSE(Close(drawn.slice(3, 4), draw(1 - batch["image"]).slice(3, 4), 1e-3));
}

INSTANTIATE_TEST_SUITE_P(Recorded, ParityTest,
                         testing::Values("defaults", "efficient_upsampler", "unconditional", "elucidated_upsampler"),
                         [](const auto& info) { return info.param; });

TEST(ImagenTest, RefusesConfigsThatCannotRun) {
  for (const auto& [option, message] : {std::pair{"unet.dim=", "imagen.unet.dim must be set"},
                                        {"unet.layer_attns=true,false", "has 2 values"},
                                        {"unet.memory_efficient=true", "a multiple of 16"},
                                        {"upsampler={}", "imagen.upsampler.from_size"},
                                        {"cond_drop_prob=0", "guidance needs"}}) {
    ImagenConfig config;
    ASSERT_OK(ApplyOverrides({"unet.dim=8", "sampler.cond_scale=2", option}, config));
    EXPECT_THAT(Imagen::Create(config, 24), IsBadInput(message));
  }
}

}  // namespace
}  // namespace dalle2
