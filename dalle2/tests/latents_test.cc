// diffusers' AutoencoderKL, stored latents and T5 encodings, and REPA. All of it runs in this process.

#include <set>

#include "absl/strings/str_replace.h"
#include "dalle2/checkpoint/checkpoint.h"
#include "dalle2/compat/weights_file.h"
#include "dalle2/config/fields.h"
#include "dalle2/conversion/export.h"
#include "dalle2/data/batch.h"
#include "dalle2/data/collection.h"
#include "dalle2/encoders/embedding.h"
#include "dalle2/encoders/frozen_dinov2.h"
#include "dalle2/encoders/frozen_t5.h"
#include "dalle2/encoders/frozen_vae.h"
#include "dalle2/encoders/stored_outputs.h"
#include "dalle2/families/make_task.h"
#include "dalle2/families/repa.h"
#include "dalle2/families/vae/diffusers_vae.h"
#include "dalle2/model/vae/posterior.h"
#include "dalle2/nn/layers.h"
#include "dalle2/sampling/generate.h"
#include "dalle2/testing/files.h"
#include "dalle2/testing/recording.h"
#include "dalle2/testing/status.h"
#include "dalle2/tests/runs.h"
#include "dalle2/tests/same_step.h"
#include "dalle2/tests/thread_ranks.h"
#include "dalle2/tests/tiny_encoders.h"
#include "dalle2/tracking/pictures.h"

namespace dalle2 {
namespace {

using testing::HasSubstr;

constexpr double kTolerance = 1e-4;

Path Recorded() { return "dalle2/tests/testdata/latents"; }

TEST(AutoencoderKlTest, LatentsAndImagesMatchDiffusers) {
  EncoderConfig unused;
  const TensorMap expected = LoadRecording(Recorded() / "vaes.safetensors", unused).tensors;
  for (const std::string name : {"sd", "flux", "no_attention"}) {
    SCOPED_TRACE(name);
    ASSERT_OK_AND_ASSIGN(const auto frozen, FrozenVae::Load(TinyAutoencoderKl(name), ""));
    const Vae& vae = frozen->On(at::kCPU);
    const Vae::Posterior posterior = vae.PosteriorOf(Pattern("image", {2, 3, 8, 12}).abs());
    EXPECT_TRUE(Close(posterior.mean, expected.at(name + ".mean"), kTolerance));
    EXPECT_TRUE(Close(posterior.deviation, expected.at(name + ".deviation"), kTolerance));
    EXPECT_TRUE(
        Close(vae.DecodeLatent(Pattern("latent", posterior.mean.sizes())), expected.at(name + ".decoded"), kTolerance));
  }
}

TEST(AutoencoderKlTest, OldNamesInAPipelineAreTheSameModelAndAnotherScaleIsNot) {
  const Path folder = TinyAutoencoderKl();
  const Path pipeline = NewFolder();
  const std::string config = Contents(folder / "config.json");
  Put(pipeline / "vae/config.json", config);
  const TensorMap weights = ReadWeightsFile(folder / kDiffusersVaeWeights[0]).value();
  TensorMap renamed;
  for (const auto& [name, tensor] : weights) {
    renamed[absl::StrReplaceAll(
        name, {{"to_q", "query"}, {"to_k", "key"}, {"to_v", "value"}, {"to_out.0", "proj_attn"}})] = tensor;
  }
  ASSERT_TRUE(renamed.contains("encoder.mid_block.attentions.0.proj_attn.weight"));
  ASSERT_OK(WriteSafetensors(pipeline / "vae" / kDiffusersVaeWeights[0], renamed));
  const auto fingerprint = [](const Path& name) { return FrozenVae::Load(name, "").value()->identity().fingerprint(); };
  EXPECT_EQ(fingerprint(pipeline), fingerprint(folder));
  Put(pipeline / "vae/config.json", absl::StrReplaceAll(config, {{"0.18215", "0.13025"}}));
  EXPECT_NE(fingerprint(pipeline), fingerprint(folder));

  for (const auto& [from, to, cause] :
       {std::tuple{"\"AutoencoderKL\"", "\"VQModel\"", "it is a VQModel"},
        {"\"latents_mean\": null", "\"latents_mean\": [1]", "it has latents_mean"},
        {"\"norm_num_groups\": 2", "\"norm_num_groups\": 0", "has a size"},
        {"\"latent_channels\": 4", "\"latent_channels\": \"4\"", "not the config"},
        {"\"latent_channels\": 4", "\"latent_channels\": 4.5", "4.5 is a fraction or too large"},
        {"\"block_out_channels\": [", "\"block_out_channels\": [4.5,", "4.5 is a fraction or too large"},
        {"\"latent_channels\": 4", "\"latent_channels\": 3", "which its config needs"}}) {
    Put(folder / "config.json", absl::StrReplaceAll(config, {{from, to}}));
    EXPECT_THAT(FrozenVae::Load(folder, ""), IsBadInput(cause));
  }
}

TEST(AutoencoderKlTest, EachSampleDrawsItsOwnLatentFromThePosterior) {
  const TensorMap batch = {{keys::kLatent, at::full({3, 4, 50, 50}, 2.0)},
                           {keys::kLatentStd, at::full({3, 4, 50, 50}, 0.5)}};
  const at::Tensor drawn = SampleLatent(batch, Rng(1).ForSamples(0, 3));
  EXPECT_NEAR(drawn.mean().item<double>(), 2, 0.01);
  EXPECT_NEAR(drawn.std().item<double>(), 0.5, 0.01);
  EXPECT_FALSE(at::equal(drawn[0], drawn[2]));
  EXPECT_TRUE(at::equal(SampleLatent(SliceBatch(batch, 2, 3), Rng(1).ForSamples(2, 1))[0], drawn[2]));
}

TEST(EncoderConfigTest, SizesOfT5AndDinov2AreNeverTruncated) {
  const auto with_width = [](const Path& folder, const std::string& width) {
    Put(folder / "config.json", absl::StrReplaceAll(Contents(folder / "config.json"), {{": 8,", ": " + width + ","}}));
    return folder.string();
  };
  const auto load_t5 = [&](const std::string& width) {
    EncoderConfig encoder;
    encoder.set_t5(with_width(TinyT5(), width));
    return FrozenT5::Load(encoder);
  };
  const auto load_dinov2 = [&](const std::string& width) {
    return FrozenDinov2::Load("encoder.dinov2", with_width(TinyPatchDinov2(), width), {});
  };
  ASSERT_OK(load_t5("8.0"));
  ASSERT_OK(load_dinov2("8.0"));
  // A cast to int would turn both into 8, which is the width of the weights.
  for (const std::string width : {"8.5", "4294967304"}) {
    EXPECT_THAT(load_t5(width), IsBadInput(width + " is a fraction or too large"));
    EXPECT_THAT(load_dinov2(width), IsBadInput(width + " is a fraction or too large"));
  }
}

class LatentsTest : public RunTest {
 protected:
  explicit LatentsTest(const std::string& family = "decoder") : RunTest(family) {}

  Config ConfigWith(const Arguments& overrides) const {
    Config config;
    CHECK_EQ(ParseText(Contents(root / "tiny.textproto"), "", config), absl::OkStatus());
    CHECK_EQ(ApplyOverrides(overrides, config), absl::OkStatus());
    return config;
  }

  absl::Status Run(const std::string& run, const Arguments& arguments) const {
    return TrainOnThreads(root / "tiny.textproto", root / run, arguments);
  }

  // As `embed` does with no --layout.
  absl::Status Store(const Arguments& overrides, const std::string& out, int ranks = 1) const {
    Config config = ConfigWith(overrides);
    ForgetStoredEmbeddings(*config.mutable_data());
    const bool t5 = !config.encoder().t5().empty();
    const EmbedRequest request = {.encoder = config.encoder(),
                                  .folder = root / out,
                                  .ordered = t5,
                                  .batch_size = 4,
                                  .stop_requested = [] { return false; },
                                  .ordered_only_for_tars = t5};
    absl::Status status;
    OnRanks(ranks, config, [&](const Job& job) {
      const absl::Status own = Embed(config, request, job).status();
      if (job.group->rank() == 0) status = own;
    });
    return status;
  }

  absl::Status Open(const Arguments& overrides) const {
    ASSIGN_OR_RETURN(const Task task, MakeTask(ConfigWith(overrides), at::kCPU));
    return task.open_data(task.config.data(), "", *GroupOfOne()).status();
  }

  // The encoded batches of the first four steps.
  std::vector<TensorMap> Batches(const Arguments& overrides) const {
    const Task task = MakeTask(ConfigWith(overrides), at::kCPU).value();
    const TrainingData training_data = task.open_data(task.config.data(), "", *GroupOfOne()).value();
    const auto source = training_data.data->Open({.global_batch = 6}).value();
    std::vector<TensorMap> batches;
    while (batches.size() < 4)
      batches.push_back(training_data.encode(ToModelInput(source->Next()->tensors, at::kCPU), {}));
    return batches;
  }

  // Images that differ from their mirror images, tall, square and wide.
  Arguments FolderOfImages() const {
    for (int i = 0; i < 18; ++i) {
      const Path stem = root / "images" / absl::StrCat(i);
      const at::Tensor image = Pattern(absl::StrCat(i), {3, int64_t{8} << (i % 3), 16}).abs();
      CHECK_EQ(WritePicture(stem.string() + ".png", image), absl::OkStatus());
      Put(stem.string() + ".txt", std::string(1 + i % 5, static_cast<char>('a' + i)));
    }
    return {"data.url=" + (root / "images").string(), "data.image_embeddings_url="};
  }

  const Path vae = TinyAutoencoderKl();
  const Arguments latent = {"decoder.latent={stride: 2 scale: 2}", "decoder.unet.channels=4",
                            "data.random_crop=", "encoder.vae=" + vae.string(), "train.steps=2"};
  const Arguments stored = {"data.latents_url=" + (root / "latents").string()};
};

TEST_F(LatentsTest, StoredLatentsOfAFolderAreThoseOfTheVaeAlsoWhenFlipped) {
  const Arguments folder =
      latent + FolderOfImages() + Arguments{"decoder.unet.image_embed_dim=", "decoder.sampler.cond_scale=1"};
  ASSERT_OK(Store(folder, "latents"));
  const std::vector<TensorMap> live = Batches(folder);
  const std::vector<TensorMap> unflipped = Batches(folder + Arguments{"data.flip=false"});
  EXPECT_FALSE(at::equal(live[0].at(keys::kImage), unflipped[0].at(keys::kImage)));
  const std::vector<TensorMap> read = Batches(folder + stored);
  for (size_t step = 0; step < live.size(); ++step) {
    for (const char* key : {keys::kImage, keys::kLatent, keys::kLatentStd})
      EXPECT_TRUE(Close(read[step].at(key), live[step].at(key), kTolerance)) << key << ", step " << step;
  }

  ASSERT_OK(WritePicture(root / "images/3.png", at::zeros({3, 9, 9})));
  EXPECT_THAT(Run("edited", folder + stored), IsBadInput("made of other data"));
}

TEST_F(LatentsTest, TheStampOfAPipelineCoversItsParts) {
  std::set<uint64_t> stamps;
  for (const char* part : {"", "vae", "text_encoder", "tokenizer"}) {
    Put(root / "pipeline" / part / "file", "contents");
    stamps.insert(StampOfModel(root / "pipeline"));
  }
  EXPECT_EQ(stamps.size(), 4);
}

TEST_F(LatentsTest, ShardsTrainOnStoredLatentsWithoutTheVae) {
  ASSERT_OK(Store(latent, "latents", /*ranks=*/2));
  ASSERT_OK(Run("live", latent));
  ASSERT_OK(Run("with_grids", latent + stored + Arguments{"encoder.vae="}));
  EXPECT_NEAR(Metric(root / "with_grids").at(1), Metric(root / "live").at(1), 1e-5);

  const Path moved = root / "moved";
  std::filesystem::rename(vae, moved);
  EXPECT_THAT(Open(latent + stored), IsBadInput("only grids and metrics need the VAE"));
  ASSERT_OK(Run("stored", latent + stored + Arguments{"grid.pictures=0"}));
  EXPECT_TRUE(SameBits(SavedState(root / "stored"), SavedState(root / "with_grids")));

  // The checkpoint knows which VAE the latents were of.
  ASSERT_OK_AND_ASSIGN(const Cascade cascade, Cascade::Open(root / "with_grids"));
  EncoderConfig given;
  given.set_vae(moved);
  EXPECT_OK(cascade.LoadVae(cascade.decoders[0], given).status());
  given.set_vae(TinyAutoencoderKl("sd", "other"));
  EXPECT_THAT(cascade.LoadVae(cascade.decoders[0], given), IsBadInput("another, the VAE"));
}

TEST_F(LatentsTest, StoredLatentsOfBucketsAreThoseOfTheirImagesAndResumeOnOtherRanks) {
  const Arguments folder = latent + FolderOfImages() +
                           Arguments{"decoder.unet.image_embed_dim=",
                                     "decoder.sampler.cond_scale=1",
                                     "data.buckets={sizes: ['4x8', '8x8', '8x4']}",
                                     "train.bitwise=true",
                                     "train.micro_batch_size=1",
                                     "train.steps=4"};
  ASSERT_OK(Store(folder, "latents"));
  ASSERT_OK_AND_ASSIGN(const auto frozen, FrozenVae::Load(vae, ""));
  std::set<std::vector<int64_t>> shapes;
  for (const TensorMap& batch : Batches(folder + stored + Arguments{"decoder.latent.scale=1"})) {
    const at::Tensor& images = batch.at(keys::kImage);
    shapes.insert(images.sizes().vec());
    EXPECT_TRUE(Close(batch.at(keys::kLatent), frozen->On(at::kCPU).PosteriorOf(images).mean, kTolerance));
  }
  EXPECT_EQ(shapes.size(), 3);

  ASSERT_OK(Run("whole", folder + stored));
  ASSERT_OK(Run("moved", folder + stored + Arguments{"--max_steps=2"}));
  ASSERT_OK(Run("moved", folder + stored + Arguments{"--nproc=3"}));
  EXPECT_TRUE(SameBits(SavedState(root / "moved"), SavedState(root / "whole")));
  EXPECT_THAT(Open(folder + stored + Arguments{"data.buckets="}), IsBadInput("the buckets 4x8, 8x8, 8x4"));
}

TEST_F(LatentsTest, LatentsThatDoNotFitTheRunAreRefused) {
  const Arguments plain = latent + Arguments{"data.flip=false", "grid.pictures=0"};
  ASSERT_OK(Store(plain, "latents"));
  const auto with = [&](const Arguments& more) { return Open(plain + stored + more); };
  ASSERT_OK(with({}));
  const Path other = TinyAutoencoderKl("sd", "other");
  EXPECT_THAT(with({"encoder.vae=" + other.string()}), IsBadInput("stored latents or embeddings were made by another"));
  EXPECT_THAT(with({"decoder.unet.channels=5"}), IsBadInput("have 4 channels for each 2 pixels"));
  EXPECT_THAT(with({"data.image_size=16"}), IsBadInput("were made with data.image_size=8"));
  EXPECT_THAT(with({"data.fit=pad"}), IsBadInput("data.fit=crop"));
  EXPECT_THAT(with({"data.flip=true"}), IsBadInput("lack the mirror images"));
  EXPECT_THAT(with({"data.random_crop={}"}), IsBadInput("do not go with data.random_crop"));
  EXPECT_THAT(with({"decoder.upsampler.from_size=4"}), IsBadInput("latents of its small images"));
  EXPECT_THAT(with({"decoder.latent=", "decoder.unet.channels=3"}), IsBadInput("does not work on latents"));
  EXPECT_THAT(with({"data.latents_url=" + data.embeddings().string()}), IsBadInput("holds no latents"));
  EXPECT_THAT(Store(plain + Arguments{"data.random_crop={}"}, "cropped"), IsBadInput("data.random_crop"));
  EXPECT_THAT(Store(latent, "latents"), IsBadInput("other settings"));
  EXPECT_THAT(Open(AsFamily("dalle") + Arguments{"encoder.vae=" + vae.string()}), IsBadInput("is continuous"));

  // The folder of the VAE gets other weights.
  Put(vae / kDiffusersVaeWeights[0], Contents(other / kDiffusersVaeWeights[0]));
  EXPECT_THAT(with({}), IsBadInput("another, the VAE"));
  ASSERT_OK(RemoveTree(root / "latents/latents/latents_000001.npy"));
  EXPECT_THAT(with({"encoder.vae="}), IsBadInput("lacks 1 of its 3 files"));
}

class LatentDitTest : public LatentsTest {
 protected:
  LatentDitTest() : LatentsTest("dit") {}
};

TEST_F(LatentDitTest, WhatQuietlyChangesTheTrainingGetsAWarning) {
  using testing::HasSubstr;
  using testing::Not;
  const Arguments dit =
      FolderOfImages() + Arguments{"dit.latent={stride: 2}", "encoder.vae=" + vae.string(),
                                   "data.random_crop=",      "data.buckets={sizes: ['4x8', '8x8', '8x4']}",
                                   "train.steps=1",          "grid.pictures=0"};
  ASSERT_OK(Store(FolderOfImages() + Arguments{"dit.transformer.max_text_len=4"}, "t5"));
  const Arguments encodings = {"data.text_embeddings_url=" + (root / "t5").string()};
  EXPECT_THAT(Train("base", dit + encodings), Ends(0, "were cut to 4 tokens, and the model's max_text_len is 12"));

  const Arguments tuning = dit + Arguments{"train.init_from=" + (root / "base").string()};
  EXPECT_THAT(Train("same", tuning).output, Not(HasSubstr("was trained with another")));
  EXPECT_THAT(Train("other", tuning + Arguments{"encoder.vae=" + TinyAutoencoderKl("sd", "other").string()}),
              Ends(0, "train.init_from was trained with another, the VAE"));
}

// `embed` wrote that folder from its images, with TinyAutoencoderKl().
TEST_F(LatentsTest, AFolderOfFormat3StillOpens) {
  const Path folder = Recorded() / "format_3";
  const Arguments own =
      latent + Arguments{"data.url=" + (folder / "images").string(),
                         "data.image_embeddings_url=", "decoder.unet.image_embed_dim=", "decoder.sampler.cond_scale=1",
                         "data.splits={train: 1 val: 0 test: 0}"};
  const TensorMap read = Batches(own + Arguments{"data.latents_url=" + (folder / "out").string()})[0];
  const TensorMap live = Batches(own)[0];
  for (const char* key : {keys::kLatent, keys::kLatentStd}) EXPECT_TRUE(Close(read.at(key), live.at(key), kTolerance));
}

TEST_F(LatentsTest, AFolderTrainsOnStoredEncodingsWithoutT5) {
  const Arguments imagen = AsFamily("imagen") + FolderOfImages() + Arguments{"train.steps=1"};
  const Arguments encodings = imagen + Arguments{"data.text_embeddings_url=" + (root / "t5").string()};
  ASSERT_OK(Store(imagen, "t5"));
  const std::vector<TensorMap> live = Batches(imagen);
  ASSERT_OK(RemoveTree(ConfigWith(imagen).encoder().t5()));
  const std::vector<TensorMap> read = Batches(encodings);
  for (size_t step = 0; step < live.size(); ++step) {
    const at::Tensor& expected = live[step].at(keys::kTextEncodings);
    const at::Tensor padded = at::constant_pad_nd(expected, {0, 0, 0, 12 - expected.size(1)});
    EXPECT_TRUE(Close(read[step].at(keys::kTextEncodings), padded, 1e-3)) << "they are stored in 16 bits";
    EXPECT_TRUE(at::equal(read[step].at(keys::kImage), live[step].at(keys::kImage)));
  }
  EXPECT_OK(Run("run", encodings));
  EXPECT_THAT(Open(encodings + Arguments{"encoder.t5=" + TinyT5("other").string()}), IsBadInput("another, the T5"));
  EXPECT_THAT(Open(encodings + Arguments{"encoder.t5_lowercase=true"}), IsBadInput("with encoder.t5_lowercase=false"));
  EXPECT_THAT(Open(encodings + Arguments{"data.captions.shuffle_tags=true"}), IsBadInput("one stored encoding"));
}

// A denoiser of two linear layers, whose loss is its output's mean square.
struct TwoLayers : Objective {
  static Network Build() {
    Network network;
    const auto add = [&](const std::string& name, const std::string& from, const std::string& to, int in, int out) {
      const auto layer = std::make_shared<Linear>(in, out);
      const auto forward = [layer](const Tensors& x, const Rng&) {
        const bool is_map = x[0].dim() == 4;
        return Tensors{is_map ? ToMap(layer->Forward(ToTokens(x[0])), x[0]) : layer->Forward(x[0])};
      };
      network.Add({name, {from}, {to}, forward, layer->Parameters(name), layer});
    };
    add("first", "noisy", "hidden", 3, 6);
    add("second", "hidden", "output", 6, 3);
    return network;
  }
  Example Prepare(const TensorMap& batch, const Rng& /*rng*/, int64_t /*step*/,
                  const InferFn& /*infer*/) const override {
    return {{{"noisy", batch.at("noisy")}}, {}};
  }
  at::Tensor Loss(const TensorMap& outputs, const TensorMap& /*targets*/) const override {
    return outputs.at("output").square().flatten(1).mean(1);
  }
};

TEST(RepaTest, FeaturesLossAndGradientsMatchPyTorchForTokensAndForMaps) {
  RepaConfig repa;
  const Recording recording = LoadRecording(Recorded() / "repa.safetensors", repa);
  ASSERT_OK_AND_ASSIGN(const auto dinov2, FrozenDinov2::Load("encoder.dinov2", TinyPatchDinov2(), {}));
  const at::Tensor features =
      dinov2->PatchFeatures(Pattern("image", {2, 3, 8, 18}).abs(), repa.image_size(), at::kFloat);
  EXPECT_TRUE(Close(features, recording.tensors.at("features"), kTolerance));

  const at::Tensor tokens = Pattern("noisy", {2, 6, 3});
  const at::Tensor image = at::zeros({2, 3, 8, 12});
  for (const int64_t token_pixels : {4, 0}) {
    Task task = {.network = TwoLayers::Build(), .objective = std::make_shared<TwoLayers>()};
    AddRepa(repa, {"hidden", 6, token_pixels}, task);
    BindPatternWeights(task.network.Parameters());
    const at::Tensor noisy = token_pixels > 0 ? tokens : ToMap(tokens, at::empty({2, 3, 2, 3}));
    const TensorMap batch = {{"noisy", noisy}, {keys::kImage, image}, {keys::kPatchFeatures, features}};
    const Objective::Example example = task.objective->Prepare(batch, Rng(0), 1, nullptr);
    const at::Tensor loss = task.objective->Loss(task.network.Run(example.inputs, Rng(0)), example.targets);
    EXPECT_TRUE(Close(loss, recording.tensors.at("loss"), kTolerance));
    loss.mean().backward();
    ExpectRecordedGradients(task.network.Parameters(), recording, kTolerance);

    // A head that ran would now fail.
    for (const auto& [name, parameter] : task.network.Parameters()) {
      if (name.starts_with("repa.")) parameter->value = at::Tensor();
    }
    EXPECT_EQ(SkippingRepaHead(InferWith(task.network))({{"noisy", noisy}}).size(), 1);
  }
}

class RepaRunTest : public LatentsTest {
 protected:
  Arguments Repa(const std::string& section) const {
    return {section + ".repa={hidden_dim: 6 feature_dim: 8 image_size: 28}", "encoder.dinov2=" + dinov2.string(),
            "train.steps=2"};
  }

  const Path dinov2 = TinyPatchDinov2();
};

TEST_F(RepaRunTest, ZeroGivesTheSameBitsAndAPipelineTheSameSteps) {
  const Arguments common =
      Repa("decoder") + Arguments{"train.bitwise=true", "train.global_batch_size=4", "train.micro_batch_size=1"};
  ASSERT_OK(Run("one", common));
  const TensorMap state = SavedState(root / "one");
  EXPECT_GT(state.at("adam_v/repa.0.weight").max().item<double>(), 0);
  ASSERT_OK(Run("zero", common + Arguments{"--nproc=2", "parallel.zero_stage=3", "parallel.recompute=true"}));
  EXPECT_TRUE(SameBits(SavedState(root / "zero"), state));
  const Arguments pipeline = {"--nproc=3", "parallel.pipeline_stages=3", "train.bitwise=false"};
  ASSERT_OK(Run("pipeline", common + pipeline + KeepEveryStep()));
  EXPECT_TRUE(StepsRepeatInOneProcess(root / "pipeline", {2}));
}

TEST_F(RepaRunTest, SamplingAndExportsNeedNeitherTheHeadNorDinov2) {
  ASSERT_OK(Run("run", AsFamily("imagen") + Repa("imagen") + Arguments{"grid.prompts=a"}));
  ASSERT_TRUE(SavedState(root / "run").contains("weights/repa.4.bias"));
  ASSERT_OK(RemoveTree(dinov2));
  ASSERT_OK(ExportWeights(root / "run", root / "out.safetensors", {.force = true}));
  EXPECT_THAT(Contents(root / "out.safetensors"), testing::Not(HasSubstr("repa")));

  ASSERT_OK_AND_ASSIGN(Cascade cascade, Cascade::Open(root / "run"));
  const GenerationRequest request = {.prompts = {"a"}};
  ASSERT_OK_AND_ASSIGN(const GenerationInputs inputs, GenerationInputs::Read(request, cascade));
  at::Tensor images;
  ASSERT_OK(Generate(cascade, request, inputs, Job(), [&](int64_t, const at::Tensor& results) {
    images = results;
    return absl::OkStatus();
  }));
  EXPECT_EQ(images.sizes().slice(1), (std::vector<int64_t>{3, 8, 8}));
}

TEST_F(RepaRunTest, SettingsThatDoNotFitAreRefused) {
  const auto with = [&](const Arguments& more) { return Open(Repa("decoder") + more); };
  EXPECT_THAT(with({"decoder.repa.feature_dim=384"}), IsBadInput("Set that to 8"));
  EXPECT_THAT(with({"decoder.repa.image_size=30"}), IsBadInput("patches of 14 pixels"));
  EXPECT_THAT(with({"decoder.repa.layer=1"}), IsBadInput("is for a transformer"));
  EXPECT_THAT(with({"decoder.upsampler={from_size: 4 crop_size: 6}"}), IsBadInput("aligns whole images"));
}

}  // namespace
}  // namespace dalle2
