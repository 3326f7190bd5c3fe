#include "dalle2/model/clip/clip.h"

#include "dalle2/base/status.h"
#include "dalle2/model/clip/towers.h"
#include "dalle2/testing/recording.h"
#include "dalle2/testing/status.h"

namespace dalle2 {
namespace {

constexpr double kTolerance = 1e-4;

TEST(ClipTest, EmbeddingsLossAndGradientsMatchOpenClip) {
  for (const std::string name : {"gelu", "quick_gelu"}) {
    ClipConfig config;
    Recording recording = LoadRecording("dalle2/model/clip/testdata/" + name + ".safetensors", config);
    ASSERT_OK_AND_ASSIGN(config, ResolveClip(config, 12));
    const Network network = BuildClip(config, 12);
    BindPatternWeights(network.Parameters());
    const TensorMap batch = {{"image", Pattern("image", {4, 3, 12, 12}).abs()},
                             {"tokens", recording.tensors["tokens"].to(at::kLong)}};
    TensorMap outputs = network.Run(batch, Rng(0));
    for (const std::string embed : {"image_embed", "text_embed"}) {
      EXPECT_TRUE(Close(outputs[embed], recording.tensors[embed], kTolerance)) << name << " " << embed;
      outputs["all/" + embed] = outputs[embed];
    }
    outputs["all/index"] = at::arange(4);
    const at::Tensor loss = ContrastiveObjective().Loss(outputs, {}).mean();
    EXPECT_TRUE(Close(loss, recording.tensors["loss"], kTolerance));
    loss.backward();
    ExpectRecordedGradients(network.Parameters(), recording, kTolerance);

    Network text;
    AddTextTower(config, /*with_encodings=*/true, text);
    BindPatternWeights(text.Parameters());
    EXPECT_TRUE(Close(text.Run(batch, Rng(0)).at("text_encodings"), recording.tensors["text_encodings"], kTolerance));
  }
}

TEST(ClipTest, TheDefaultsAreVitB32) {
  // open_clip's count.
  EXPECT_EQ(BuildClip(ResolveClip({}, 224).value(), 224).ParameterCount(), 151'277'313);
  EXPECT_THAT(ResolveClip({}, 100), IsBadInput("a multiple of clip.vision.patch_size"));
}

}  // namespace
}  // namespace dalle2
