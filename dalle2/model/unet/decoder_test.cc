#include "dalle2/model/unet/decoder.h"

#include <set>

#include "dalle2/config/fields.h"
#include "dalle2/data/batch.h"
#include "dalle2/model/unet/options.h"
#include "dalle2/model/unet/unet.h"
#include "dalle2/testing/recording.h"
#include "dalle2/testing/status.h"

namespace dalle2 {
namespace {

constexpr double kTolerance = 1e-4;
constexpr int64_t kSize = 8;
constexpr std::array kDecoders = {"defaults",         "efficient_text", "cosine_attention",  "other_convolutions",
                                  "self_conditioned", "unconditional",  "embedding_is_token"};

std::string RecordingPath(const std::string& name) { return "dalle2/model/unet/testdata/" + name + ".safetensors"; }

class ParityTest : public testing::TestWithParam<const char*> {
 protected:
  void SetUp() override {
    DecoderConfig config;
    recording = LoadRecording(RecordingPath(GetParam()), config);
    ASSERT_OK_AND_ASSIGN(decoder, Decoder::Create(config, kSize, at::kCPU));
    network = BuildUnet(decoder->config().unet());
    BindPatternWeights(network.Parameters());

    const int64_t count = recording.tensors["time"].size(0);
    shape = {count, config.unet().channels(), kSize, kSize};
    batch["image"] = (Pattern("image", shape) * 0.6 + 0.5).clamp(0, 1);
    batch["image_embed"] = Pattern("image_embed", {count, config.unet().image_embed_dim()});
    batch["text_encodings"] = Pattern("text_encodings", {count, 5, config.unet().text_embed_dim()});
    batch["text_encodings"][0].slice(0, 2).zero_();
  }

  Recording recording;
  std::unique_ptr<Decoder> decoder;
  Network network;
  std::vector<int64_t> shape;
  TensorMap batch;
};

TEST_P(ParityTest, OutputLossAndGradientsMatchTheOriginal) {
  const Decoder::RandomInputs random = {.time = recording.tensors["time"].to(at::kLong),
                                        .noise = Pattern("noise", shape) * 2,
                                        .keep_image = at::arange(shape[0]) != 1,
                                        .keep_text = at::arange(shape[0]) != 2,
                                        .self_condition = true};
  const Objective::Example example = decoder->PrepareWith(batch, random, InferWith(network));
  const TensorMap outputs = network.Run(example.inputs, Rng(0));
  EXPECT_TRUE(Close(outputs.at("output"), recording.tensors["output"], kTolerance));
  const at::Tensor loss = decoder->Loss(outputs, example.targets).mean();
  EXPECT_TRUE(Close(loss, recording.tensors["loss"], kTolerance));
  loss.backward();
  ExpectRecordedGradients(network.Parameters(), recording, kTolerance);
}

TEST_P(ParityTest, SamplesMatchTheOriginal) {
  int draws = 0;
  const auto noise = [&](std::string_view, int64_t) {
    return Pattern(absl::StrCat("step_noise.", draws++), shape) * 2;
  };
  const at::Tensor pictures = decoder->GenerateFrom(batch, Pattern("start", shape) * 2, noise, InferWith(network));
  EXPECT_TRUE(Close(pictures, recording.tensors["sample"], kTolerance));
}

INSTANTIATE_TEST_SUITE_P(Recorded, ParityTest, testing::ValuesIn(kDecoders),
                         [](const auto& info) { return info.param; });

TEST(UnetTest, AnUpsamplerMatchesTheOriginal) {
  UnetConfig config;
  const Recording recording = LoadRecording(RecordingPath("upsampler"), config);
  const Network network = BuildUnet(ResolveUnet(config).value());
  BindPatternWeights(network.Parameters());
  TensorMap inputs = {{"time", at::tensor({3, 700})},
                      {"lowres_noise_level", at::tensor({200, 10})},
                      {"image_embed", Pattern("image_embed", {2, 6})},
                      {"keep_image", at::ones({2}, at::kBool)}};
  for (const char* name : {"noisy", "lowres", "self_cond"}) inputs[name] = Pattern(name, {2, 3, kSize, kSize});
  const at::Tensor output = network.Run(inputs, Rng(0)).at("output");
  EXPECT_TRUE(Close(output, recording.tensors.at("output"), kTolerance));
  (output * Pattern("output_gradient", output.sizes())).mean().backward();
  ExpectRecordedGradients(network.Parameters(), recording, kTolerance);
}

TEST(CascadeTest, UpsamplersTrainSampleAndInpaintAsTheOriginal) {
  const std::vector<int64_t> shape = {2, 3, 12, 12};
  for (const char* name : {"cascade_blur", "cascade_noise"}) {
    SCOPED_TRACE(name);
    DecoderConfig config;
    Recording recording = LoadRecording(RecordingPath(name), config);
    ASSERT_OK_AND_ASSIGN(const auto decoder, Decoder::Create(config, 12, at::kCPU));
    const Network network = BuildUnet(decoder->config().unet());
    BindPatternWeights(network.Parameters());
    TensorMap batch = {{"image", (Pattern("image", shape) * 0.6 + 0.5).clamp(0, 1)},
                       {"text_encodings", Pattern("text_encodings", {2, 5, 7})},
                       {keys::kLowresImage, Pattern("small", {2, 3, 6, 6}).abs()}};
    batch["text_encodings"][0].slice(0, 2).zero_();
    const bool crops = config.upsampler().has_crop_size();
    const int64_t side = crops ? 8 : 12;
    const at::Tensor all = at::ones({2}, at::kBool);
    const Decoder::RandomInputs random = {.time = at::tensor({3, 1}, at::kLong),
                                          .noise = Pattern("noise", {2, 3, side, side}) * 2,
                                          .keep_image = all,
                                          .keep_text = all,
                                          .lowres = {.blur_sigma = all * (crops ? 0.8 : 0.6),
                                                     .blur_radius = all * (crops ? 2 : 1),
                                                     .noise_level = at::tensor({200, 10}, at::kLong),
                                                     .noise = Pattern("noise", shape) * 2,
                                                     .crop_top = all * 3,
                                                     .crop_left = all * 1}};
    const Objective::Example example = decoder->PrepareWith(batch, random, nullptr);
    const at::Tensor loss = decoder->Loss(network.Run(example.inputs, Rng(0)), example.targets).mean();
    EXPECT_TRUE(Close(example.inputs.at("lowres"), recording.tensors["lowres"], kTolerance));
    EXPECT_TRUE(Close(loss, recording.tensors["loss"], kTolerance));
    loss.backward();
    ExpectRecordedGradients(network.Parameters(), recording, kTolerance);

    const at::Tensor start = Pattern("start", shape) * 2;
    EXPECT_TRUE(Close(decoder->GenerateFrom(batch, start, PatternNoise(shape), InferWith(network)),
                      recording.tensors["sample"], kTolerance));
    batch[keys::kInpaintImage] = Pattern("inpaint", {2, 3, 24, 24}).abs();
    batch["inpaint_keep"] = Pattern("keep", {2, 1, 24, 24}) > 0;
    EXPECT_TRUE(
        Close(decoder->GenerateFrom(batch, start, PatternNoise(shape), InferWith(network), {.inpaint_repeats = 3}),
              recording.tensors["inpainted"], kTolerance));
  }
}

TEST(CascadeTest, BlurAndCropsCoverTheirRanges) {
  UpsamplerConfig config;
  ASSERT_OK(ParseText("from_size: 4 blur_prob: 0.25 blur_sigma: [0.4, 0.6] blur_kernel_size: [3, 7] crop_size: 6", "",
                      config));
  ASSERT_OK_AND_ASSIGN(const LowresConditioner lowres, LowresConditioner::Create(config, false, 8, at::kCPU));
  const LowresConditioner::RandomInputs random = lowres.SampleInputs(Rng(1).ForSamples(0, 6000), {1, 8, 8});
  EXPECT_TRUE(Close(random.blur_radius.bincount() / 6000.0, at::tensor({9, 1, 1, 1}) / 12.0, 0.03));
  EXPECT_TRUE(Close((random.crop_top * 3 + random.crop_left).bincount() / 6000.0, at::ones({9}) / 9, 0.15));
  EXPECT_TRUE(Close(at::stack({random.blur_sigma.min(), random.blur_sigma.max()}), at::tensor({0.4F, 0.6F}), 0.01));
}

TEST(UnetTest, TheRecordingsSwitchEveryOption) {
  std::set<std::string_view> used = {"self_attn_scale"};  // The original has no such option. Its two values occur.
  const auto note = [&](const google::protobuf::Message& message) {
    std::vector<const google::protobuf::FieldDescriptor*> fields;
    message.GetReflection()->ListFields(message, &fields);
    for (const auto* field : fields) used.insert(field->name());
  };
  DecoderConfig config;
  for (const char* name : kDecoders) {
    LoadRecording(RecordingPath(name), config);
    note(config.unet());
    note(config.diffusion());
    note(config.sampler());
  }
  LoadRecording(RecordingPath("upsampler"), *config.mutable_unet());
  note(config.unet());
  used.emplace("solver");  // The original has no other.
  // The original lacks these, which are in diffusion/samplers_test.cc and tests/flow_formulas_test.cc.
  used.insert({"min_snr_gamma", "logit_normal", "flow_shift", "beta_start", "beta_end"});
  // Those of its old versions are in tests/versions_test.cc.
  used.insert({"strided_downsample", "transposed_upsample", "lowres_to_last_layer", "linear_attn_values",
               "stable_norms", "ddim_previous_alphas", "ddim_unclipped_noise"});
  for (const auto* type : {UnetConfig::descriptor(), DiffusionConfig::descriptor(), SamplerConfig::descriptor()}) {
    for (int i = 0; i < type->field_count(); ++i)
      EXPECT_TRUE(used.contains(type->field(i)->name())) << type->field(i)->name();
  }
}

absl::StatusOr<std::unique_ptr<Decoder>> DecoderWith(const std::vector<std::string>& overrides, int64_t size = kSize) {
  DecoderConfig config;
  RETURN_IF_ERROR(ApplyOverrides({"unet.dim=8", "unet.dim_mults=1,2"}, config));
  RETURN_IF_ERROR(ApplyOverrides(overrides, config));
  return Decoder::Create(config, size, at::kCPU);
}

TEST(DecoderTest, RefusesConfigsThatCannotRun) {
  EXPECT_THAT(DecoderWith({"unet.dim=12"}), IsBadInput("decoder.unet.resnet_groups is 8"));
  EXPECT_THAT(DecoderWith({"unet.self_attn=true,true,true"}), IsBadInput("self_attn has 3 values"));
  EXPECT_THAT(DecoderWith({"unet.init_cross_embed_kernel_sizes=3,4"}), IsBadInput("must be odd"));
  EXPECT_THAT(DecoderWith({"unet.cond_on_text_encodings=true"}), IsBadInput("text_embed_dim"));
  EXPECT_THAT(DecoderWith({"unet.memory_efficient=true"}, 6), IsBadInput("a multiple of 4"));
  EXPECT_THAT(DecoderWith({"sampler.cond_scale=2"}), IsBadInput("guidance needs"));
  EXPECT_THAT(DecoderWith({"sampler.steps=1001"}), IsBadInput("at most decoder.diffusion.timesteps"));
  EXPECT_THAT(DecoderWith({"diffusion.timesteps=20", "diffusion.beta_schedule=linear"}), IsBadInput("more than 20"));
}

TEST(DecoderTest, TheLossStaysFiniteAtTheEndsOfEverySchedule) {
  for (const std::string schedule : {"cosine", "linear", "quadratic", "jsd", "sigmoid"}) {
    ASSERT_OK_AND_ASSIGN(const auto decoder, DecoderWith({"diffusion.beta_schedule=" + schedule}));
    const std::vector<int64_t> shape = {2, 3, kSize, kSize};
    const Decoder::RandomInputs random = {.time = at::tensor({0, 999}, at::kLong), .noise = Pattern("noise", shape)};
    const auto example = decoder->PrepareWith({{"image", Pattern("image", shape).abs()}}, random, nullptr);
    const at::Tensor output = (Pattern("output", {2, 6, kSize, kSize}) * 10).requires_grad_();
    const at::Tensor loss = decoder->Loss({{"output", output}}, example.targets).sum();
    loss.backward();
    EXPECT_TRUE(loss.isfinite().item<bool>()) << schedule;
    EXPECT_TRUE(output.grad().isfinite().all().item<bool>()) << schedule;
  }
}

TEST(UnetTest, StartsAsPyTorchWould) {
  ASSERT_OK_AND_ASSIGN(const auto decoder, DecoderWith({"unet.dim=32"}));
  const Network network = BuildUnet(decoder->config().unet());
  TensorMap start;
  for (const NamedParameter& named : network.Parameters()) start[named.name] = InitialValue(named, 1);
  EXPECT_FALSE(start.at("to_out.weight").any().item<bool>());
  // Uniform in +-1/sqrt(fan_in).
  EXPECT_NEAR(start.at("mid_block1.block1.project.weight").var().item<double>() * 3 * 64 * 9, 1, 0.03);
  EXPECT_FALSE(at::equal(start.at("mid_block1.block1.project.weight"), start.at("mid_block2.block1.project.weight")));
  const at::Tensor shuffle = start.at("ups.0.3.net.0.weight");
  EXPECT_TRUE(at::equal(shuffle[0], shuffle[3]));
  EXPECT_FALSE(at::equal(shuffle[3], shuffle[4]));
}

}  // namespace
}  // namespace dalle2
