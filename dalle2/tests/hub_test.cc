// The real T5s and a real VAE against what `transformers` and diffusers made of the same inputs. It downloads them, so
// ci/round_trip runs it.

#include <iostream>

#include "dalle2/config/fields.h"
#include "dalle2/data/batch.h"
#include "dalle2/encoders/frozen_t5.h"
#include "dalle2/encoders/frozen_vae.h"
#include "dalle2/testing/recording.h"
#include "dalle2/testing/status.h"
#include "dalle2/training/stepper.h"
#include "nlohmann/json.hpp"

namespace dalle2 {
namespace {

TEST(HubTest, TheRealT5sMatchTransformers) {
  for (const std::string name : {"google-t5/t5-small", "google/flan-t5-small"}) {
    EncoderConfig encoder;
    Recording recording =
        LoadRecording("dalle2/tests/testdata/hub" + name.substr(name.find('/')) + ".safetensors", encoder);
    encoder.set_t5(name);
    ASSERT_OK_AND_ASSIGN(const auto t5, FrozenT5::Load(encoder));
    ASSERT_OK_AND_ASSIGN(const SampleSpec spec, t5->WithOwnInputs({}, ""));
    const at::Tensor tokens = at::empty(recording.tensors["tokens"].sizes(), at::kLong);
    for (int i = 0; const std::string caption : nlohmann::json::parse(recording.metadata["captions"]))
      spec.tokenizer->Encode(caption, {tokens[i++].data_ptr<int64_t>(), static_cast<size_t>(tokens.size(1))});
    EXPECT_TRUE(at::equal(tokens, recording.tensors["tokens"].to(at::kLong))) << name << tokens;
    for (const at::ScalarType precision : {at::kFloat, at::kHalf}) {
      const at::Tensor encodings =
          t5->Encode(ToModelInput({{"tokens", tokens}}, at::kCPU), {.precision = precision}).at("text_encodings");
      EXPECT_TRUE(Close(encodings.slice(2, 0, std::nullopt, 16), recording.tensors["encodings"], 1e-4)) << name;
    }
  }
}

TEST(HubTest, TheRealVaeMatchesDiffusers) {
  EncoderConfig unused;
  const TensorMap expected = LoadRecording("dalle2/tests/testdata/hub/sd-vae-ft-mse.safetensors", unused).tensors;
  ASSERT_OK_AND_ASSIGN(const auto frozen, FrozenVae::Load("stabilityai/sd-vae-ft-mse", ""));
  const Vae& vae = frozen->On(at::kCPU);
  const at::Tensor image = at::upsample_bilinear2d(Pattern("image", {1, 3, 5, 7}).abs(), {40, 56}, false);
  const Vae::Posterior posterior = vae.PosteriorOf(image);
  const TensorMap ours = {
      {"mean", posterior.mean}, {"deviation", posterior.deviation}, {"decoded", vae.DecodeLatent(posterior.mean)}};
  for (const auto& [name, theirs] : expected) {
    const auto difference = ((ours.at(name) - theirs).abs().max() / theirs.abs().max()).item<double>();
    std::cout << "differs by " << difference << " of the largest value: " << name << "\n";
    EXPECT_TRUE(Close(ours.at(name), theirs, 1e-4)) << name;
  }
}

}  // namespace
}  // namespace dalle2
