// DALL-E 1 and the VAEs, through the commands.

#include <cmath>

#include "absl/strings/str_replace.h"
#include "dalle2/compat/torch_file.h"
#include "dalle2/compat/weights_file.h"
#include "dalle2/config/fields.h"
#include "dalle2/encoders/frozen_clip.h"
#include "dalle2/encoders/frozen_vae.h"
#include "dalle2/io/image/image.h"
#include "dalle2/testing/files.h"
#include "dalle2/testing/recording.h"
#include "dalle2/testing/status.h"
#include "dalle2/tests/runs.h"
#include "dalle2/tracking/pictures.h"

namespace dalle2 {
namespace {

using ::testing::AllOf;

Path Recorded() { return "dalle2/tests/testdata/dalle"; }

class Dalle1Test : public RunTest {
 protected:
  Dalle1Test() : RunTest("dalle") {}

  Finished Sample(const std::string& run, const Arguments& more) const {
    return Execute(
        "sample",
        Arguments{"--checkpoint", root / run, "--prompt=a large red circle", "--out", root / "out.npy"} + more);
  }
  at::Tensor Drawn(const std::string& run, const Arguments& more) const {
    EXPECT_THAT(Sample(run, more), Ends(0, "Wrote"));
    return LoadNpy(root / "out.npy");
  }
  Finished Import(const std::string& file, const std::string& run, const Arguments& more = {}) const {
    return Execute("convert", Arguments{"import", "--from", Recorded() / file, "--out", root / run} + more);
  }
  static at::Tensor Expected(const char* name) {
    return ReadWeightsFile(Recorded() / "expected.safetensors").value().at(name);
  }
};

TEST_F(Dalle1Test, WhatDoesNotFitIsRefusedWithItsCause) {
  for (const auto& [option, message] :
       {std::pair{"data.image_size=12", "Set dalle.image_fmap_size=6, or data.image_size=8"},
        {"data.image_size=9", "a token for each 2 pixels"},
        {"dalle.num_image_tokens=12", "Set dalle.num_image_tokens=9"},
        {"dalle.num_text_tokens=20", "the tokenizer has 37 tokens"},
        {"encoder.tokenizer=", "the tokenizer has 49408 tokens"},
        {"encoder.vae=", "encoder.vae is not set"},
        {"encoder.vae=nowhere", "convert import"}}) {
    EXPECT_THAT(Train("refused", {option}), Ends(2, message));
  }
  ASSERT_THAT(Train("run", {"--max_steps=1"}), Ends(0, ""));
  Put(root / "other.json", absl::StrReplaceAll(Contents(TinyTokenizer()), {{"\"a\"", "\"A\""}}));
  for (const auto& [option, kind] :
       {std::pair{"encoder.vae=" + TinyVae("other").string(), "another, the VAE"},
        {"encoder.tokenizer=" + (root / "other.json").string(), "another, the tokenizer"}}) {
    EXPECT_THAT(Train("run", {option}), Ends(2, kind));
    EXPECT_THAT(Sample("run", {option}), Ends(2, kind));
  }
  EXPECT_THAT(Sample("run", {"encoder.vae=" + TinyVae().string(), "encoder.tokenizer=" + TinyTokenizer().string()}),
              Ends(0, ""))
      << "moved";
  EXPECT_THAT(Sample("run", {"--steps=3"}), Ends(2, "a step for each token"));
  EXPECT_THAT(Sample("run", {"--best_of=2"}), Ends(2, "needs a CLIP"));
}

TEST_F(Dalle1Test, SamplingFiltersPrimesAndReranks) {
  ASSERT_THAT(Train("run", {"--max_steps=2"}), Ends(0, ""));
  const at::Tensor usual = Drawn("run", {"--count=6"});
  EXPECT_TRUE(Close(Drawn("run", {"--count=6", "--batch_size=4"}), usual, 1e-5));
  EXPECT_FALSE(Close(usual[0], usual[1], 1e-3));
  const at::Tensor greedy = Drawn("run", {"--temperature=0"});
  EXPECT_TRUE(at::equal(Drawn("run", {"--top_k=1", "--seed=5"}), greedy));
  EXPECT_TRUE(at::equal(Drawn("run", {"--top_k=0.999"}), greedy));

  // The first row of pixels depends only on the first row of tokens.
  const at::Tensor picture = Pattern("prime", {1, 3, 8, 8}).abs();
  const auto vae = FrozenVae::Load(TinyVae(), "").value();
  const at::Tensor kept = vae->On(at::kCPU).Decode(vae->On(at::kCPU).Tokenize(picture));
  EXPECT_TRUE(
      Close(Drawn("run", {"--prime", SaveNpy(root / "prime.npy", picture)}).select(2, 0), kept.select(2, 0), 1e-5));

  EncoderConfig encoder;
  encoder.set_clip(TinyClip());
  const auto clip = FrozenClip::Load(encoder, "").value();
  const at::Tensor tokens = at::empty({1, 6}, at::kLong);
  clip->tokenizer().Encode("a large red circle", {tokens.data_ptr<int64_t>(), 6});
  const at::Tensor best = Drawn("run", {"--count=6", "--best_of=5", "encoder.clip=" + encoder.clip()});
  const at::Tensor gain = clip->Similarity(best, tokens, {}) - clip->Similarity(usual, tokens, {});
  EXPECT_GE(gain.min().item<float>(), -1e-6);
  EXPECT_GT(gain.max().item<float>(), 1e-4);
}

TEST_F(Dalle1Test, StoredTokensGiveTheSameRun) {
  const Arguments plain = {"data.random_crop=", "data.flip=", "train.steps=3"};
  ASSERT_THAT(Train("live", plain), Ends(0, ""));
  for (const std::string layout : {"rows", "ordered"}) {
    const std::string stored = "data.image_embeddings_url=" + (root / layout).string();
    ASSERT_THAT(Execute("embed", {"--config", root / "tiny.textproto", "--out", root / layout, "--layout", layout}),
                Ends(0, "Wrote"));
    ASSERT_THAT(Train(layout + "_run", plain + Arguments{stored}), Ends(0, ""));
    EXPECT_TRUE(SameBits(SavedState(root / (layout + "_run")), SavedState(root / "live")));
    EXPECT_THAT(Train("refused", {stored}), Ends(2, "cannot be cropped"));
    EXPECT_THAT(Train("refused", plain + Arguments{stored, "encoder.vae=" + TinyVae("other").string()}),
                Ends(2, "another, the VAE"));
  }
  EXPECT_THAT(Train("refused", plain + Arguments{"data.image_embeddings_url=" + data.embeddings().string()}),
              Ends(2, "no tokens of a VAE"));
}

TEST_F(Dalle1Test, GenerationIsTheSameWhenShardedOrPipelined) {
  ASSERT_THAT(Train("one", {"train.steps=1"}), Ends(0, ""));
  for (const char* layout : {"parallel.zero_stage=3", "parallel.pipeline_stages=2"}) {
    ASSERT_THAT(Train(layout, {"train.steps=1", "--nproc=2", layout}), Ends(0, ""));
    EXPECT_EQ(Contents(root / layout / "samples/step_1.png"), Contents(root / "one/samples/step_1.png"));
  }
}

TEST_F(Dalle1Test, AnImportedModelDrawsAsInPythonTrainsOnAndGoesBack) {
  EXPECT_THAT(Import("dalle.pt", "run"), Ends(2, "encoder.tokenizer"));
  EXPECT_THAT(Import("auxiliary.pt", "run"), Ends(2, "zero_to_fp32"));
  const Arguments tokenizer = {"encoder.tokenizer=dalle2/text/testdata/words.json"};
  ASSERT_THAT(Import("dalle.pt", "run", tokenizer), Ends(0, "Imported step 2"));
  EXPECT_THAT(Import("dalle.pt", "run", tokenizer), Ends(2, "already holds a run"));
  EXPECT_TRUE(Close(Drawn("run", {"--top_k=0.9999"}), Expected("dalle"), 1e-4));
  EXPECT_TRUE(at::equal(SavedState(root / "run/dalle").at("adam_m/to_logits.0.weight"), Expected("moment")));

  ASSERT_THAT(Execute("convert", {"export", "--checkpoint", root / "run", "--out", root / "back.pt"}), Ends(0, ""));
  const TensorMap back = ReadWeightsFile(root / "back.pt").value();
  TensorMap original = ReadWeightsFile(Recorded() / "dalle.pt").value();
  std::erase_if(original, [](const auto& entry) { return !entry.first.starts_with("weights."); });
  EXPECT_TRUE(SameBits(back, original));
  ASSERT_THAT(Import(root / "back.pt", "again", tokenizer), Ends(0, ""));
  EXPECT_TRUE(Close(Drawn("again", {"--top_k=1"}), Expected("dalle"), 1e-4));

  EXPECT_THAT(Execute("train", {"--config", root / "run/recipe.textproto", "--output_dir", root / "run",
                                "--max_steps=4", "data.url=" + data.data().string()}),
              AllOf(Ends(0, "Resuming"), Ends(0, "step_4")));
}

TEST_F(Dalle1Test, PretrainedVaesAreReadAsData) {
  EXPECT_THAT(Import("vqgan.ckpt", "vqgan"), Ends(2, ".yaml with --config"));
  for (const auto& [from, to, message] : {std::tuple{"VQModel", "Net2NetTransformer", "model.target"},
                                          {"n_embed: 12", "n_embed: 13", "quantize.embedding.weight"},
                                          {"out_ch: 3", "out_ch: 182", "out_ch must be 3"},
                                          {"ddconfig:", "ddconfig: [", "not the config of a VQGAN"}}) {
    Put(root / "other.yaml", absl::StrReplaceAll(Contents(Recorded() / "vqgan.yaml"), {{from, to}}));
    EXPECT_THAT(Import("vqgan.ckpt", "vqgan", {"--config", root / "other.yaml"}), Ends(2, message));
  }
  ASSERT_THAT(Import("vqgan.ckpt", "vqgan", {"--config", Recorded() / "vqgan.yaml"}), Ends(0, "encoder.vae"));
  ASSERT_THAT(Import("", "openai"), Ends(0, "encoder.vae"));
  for (const char* name : {"vqgan", "openai"}) {
    const auto frozen = FrozenVae::Load(root / name, "").value();
    const Vae& vae = frozen->On(at::kCPU);
    EXPECT_TRUE(Close(vae.Decode(vae.Tokenize(Pattern("image", {1, 3, 16, 16}).abs())), Expected(name), 1e-4)) << name;
  }
  EXPECT_THAT(Train("run", {"--max_steps=1", "encoder.vae=" + (root / "vqgan").string(), "dalle.num_image_tokens=12"}),
              Ends(0, ""));

  const std::string whole = Contents(Recorded() / "encoder.pkl");
  Put(root / "cut/encoder.pkl", whole.substr(0, whole.size() - 10));
  EXPECT_THAT(Import(root / "cut", "run2"), Ends(2, "cut short"));

  ASSERT_THAT(Import("vae.pt", "vae"), Ends(0, ""));
  ASSERT_THAT(Execute("convert", {"export", "--checkpoint", root / "vae", "--out", root / "vae.pt"}), Ends(0, ""));
  EXPECT_TRUE(SameBits(ReadWeightsFile(root / "vae.pt").value(), ReadWeightsFile(Recorded() / "vae.pt").value()));
  EXPECT_THAT(Execute("train", {"--config", root / "vae/resolved_config.textproto", "--output_dir", root / "vae",
                                "--max_steps=2", "data.url=" + data.data().string()}),
              Ends(0, "step_2"));
}

class VaeRunTest : public RunTest {
 protected:
  VaeRunTest() : RunTest("vae") {}
};

TEST_F(VaeRunTest, ItLogsItsCodebookAndKeepsOpacity) {
  const at::Tensor picture = (Pattern("picture", {4, 8, 8}).abs() * 255).round() / 255;
  for (int i = 0; i < 30; ++i) ASSERT_OK(WritePicture(root / "pictures" / absl::StrCat(i, ".png"), picture));
  ASSERT_THAT(Train("run", {"vae.discrete.channels=4", "data.url=" + (root / "pictures").string(),
                            "data.index_dir=" + root.string()}),
              Ends(0, "step_12.png"));
  EXPECT_NEAR(Metric(root / "run", "temperature").at(10), std::exp(-0.5), 1e-9);

  const auto frozen = FrozenVae::Load(root / "run", "").value();
  const at::Tensor tokens = frozen->On(at::kCPU).Tokenize(picture.unsqueeze(0));
  EXPECT_NEAR(Metric(root / "run", "val_codebook_use").at(12), std::get<0>(at::_unique(tokens)).numel() / 9.0, 1e-9);
  EXPECT_NEAR(Metric(root / "run", "val_reconstruction_mse").at(12),
              (frozen->On(at::kCPU).Decode(tokens) - picture).square().mean().item<double>(), 1e-5);
}

class LatentTest : public RunTest {
 protected:
  LatentTest() : RunTest("latent") {}
};

TEST_F(LatentTest, DecodersWorkOnAVaesLatents) {
  EXPECT_THAT(Train("base", {"decoder.unet.channels=3"}), Ends(2, "decoder.unet.channels=4"));
  ASSERT_THAT(Train("base", {"train.steps=2"}), Ends(0, "step_2.png"));
  ASSERT_THAT(Train("large", {"train.steps=2", "decoder.upsampler={from_size: 8}", "data.image_size=16",
                              "encoder.vae=" + TinyVae("other").string()}),
              Ends(0, ""));
  const auto sample = [&](const std::string& list) {
    EXPECT_THAT(Execute("sample", {"--checkpoint", list, "--image_embeds", data.npy(0), "--out", root / "out.npy"}),
                Ends(0, ""));
    return LoadNpy(root / "out.npy");
  };
  EXPECT_EQ(sample(absl::StrCat((root / "base").string(), ",", (root / "large").string())).sizes(),
            at::IntArrayRef({7, 3, 16, 16}));
  // A corner pixel depends on one token, so it is that of an image of only that token.
  const at::Tensor corners =
      FrozenVae::Load(TinyVae(), "").value()->On(at::kCPU).Decode(at::arange(9).view({9, 1})).flatten(2).select(2, 0);
  EXPECT_LT(at::cdist(sample(root / "base").flatten(2).select(2, 0), corners, 1).amin(1).max().item<float>(), 1e-5);
}

}  // namespace
}  // namespace dalle2
