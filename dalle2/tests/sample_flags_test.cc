// Negative prompts, start images, sizes and several prompts, through whole cascades.

#include <cmath>
#include <numbers>

#include "absl/strings/substitute.h"
#include "dalle2/config/fields.h"
#include "dalle2/io/image/image.h"
#include "dalle2/sampling/generate.h"
#include "dalle2/testing/files.h"
#include "dalle2/testing/mock_accelerator.h"
#include "dalle2/testing/recording.h"
#include "dalle2/testing/status.h"
#include "dalle2/tests/runs.h"
#include "dalle2/tracking/grid_cells.h"

namespace dalle2 {
namespace {

using testing::ElementsAre;

class SampleFlagsTest : public testing::Test {
 protected:
  static void SetUpTestSuite() {
    root = NewFolder();
    const ShardSet data(3, 7);
    const std::string unet =
        "dim: 8 dim_mults: [1, 2] num_resnet_blocks: 0 attn_heads: 1 init_cross_embed: false text_embed_dim: 8 "
        "max_text_len: 6";
    const std::string decoder =
        "diffusion {prediction: v} sampler {steps: 4 cond_scale: 2} unet {resnet_groups: 2 " + unet;
    Put(root / "recipe.textproto", absl::Substitute(R"(
        all { data {url: "$0" image_size: 8} encoder {clip: "$1"} train {global_batch_size: 4 steps: 3 threads: 1}
              optimizer {lr: 0.03} ema {enabled: false} validation {samples: 0} grid {pictures: 0 prompts: ["a, b", "c"]} }
        stage { name: "prior" config { prior {net {dim: 8 depth: 1 max_text_len: 6} sampler {steps: 3 cond_scale: 2}
                                              text_cond_drop_prob: 0.2 image_cond_drop_prob: 0.2} } }
        stage { name: "base" config { decoder {$4 image_embed_dim: 8}} } }
        stage { name: "large" config { decoder {$4 cond_on_text_encodings: true channels: 4} upsampler {from_size: 8} latent {stride: 2}}
                                       encoder {vae: "$2"} data {image_size: 16} } }
        stage { name: "imagen" config { imagen {unet {$5} diffusion {pred_objective: v} sampler {steps: 4 cond_scale: 2 keep_parallel_frac: 1}} encoder {t5: "$3"} } }
        stage { name: "imagen_large" config { imagen {unet {$5} diffusion {pred_objective: v} sampler {steps: 4 cond_scale: 2 keep_parallel_frac: 1} upsampler {from_size: 8}}
                                              encoder {t5: "$3"} data {image_size: 12} } }
        stage { name: "dalle" config { dalle {dim: 8 depth: 1 heads: 2 dim_head: 6 num_text_tokens: 40 text_seq_len: 6 num_image_tokens: 9 image_fmap_size: 4 null_cond_prob: 0.2}
                                       encoder {vae: "$2" tokenizer: "$6"} } })",
                                                    data.data().string(), TinyClip().string(), TinyVae().string(),
                                                    TinyT5().string(), decoder, unet, TinyTokenizer().string()));
    training = Execute("train", {"--config", root / "recipe.textproto", "--output_dir", root});
    ASSERT_THAT(training, Ends(0, ""));
  }

  static Finished Sample(const Arguments& arguments) {
    return Execute("sample", arguments + Arguments{"train.threads=1"}, {{"BUILD_WORKING_DIRECTORY", root}});
  }
  static at::Tensor Images(const Arguments& arguments) {
    EXPECT_THAT(Sample(arguments + Arguments{"--out=out.npy"}), Ends(0, "Wrote"));
    return LoadNpy(root / "out.npy");
  }

  // The same in this process. `cond_scale` is that of every stage.
  static absl::StatusOr<at::Tensor> Generated(const std::vector<std::string>& stages, const GenerationRequest& request,
                                              double cond_scale = 2, at::Device device = at::kCPU) {
    std::string list;
    for (const std::string& stage : stages) absl::StrAppend(&list, list.empty() ? "" : ",", (root / stage).string());
    ASSIGN_OR_RETURN(Cascade cascade, Cascade::Open(list));
    for (Cascade::Stage* stage : cascade.stages())
      RETURN_IF_ERROR(
          SetField(stage->family()->name() + ".sampler.cond_scale", absl::StrCat(cond_scale), stage->config));
    ASSIGN_OR_RETURN(const GenerationInputs inputs, GenerationInputs::Read(request, cascade));
    Tensors parts;
    RETURN_IF_ERROR(Generate(cascade, request, inputs, {.device = device}, [&](int64_t, const at::Tensor& results) {
      parts.push_back(results);
      return absl::OkStatus();
    }));
    return at::cat(parts);
  }

  static inline Path root;
  static inline Finished training;
};

// At a scale of 0, negative + scale * (prompt - negative) is the negative prompt's own output.
TEST_F(SampleFlagsTest, WithNoWeightOnThePromptEachStageFollowsTheNegativePrompt) {
  const std::vector<std::string> prompts = {"b", "caption 1"};
  const std::vector<std::string> negatives = {"sample 2 of three", "a"};
  for (const std::vector<std::string>& stages : {std::vector<std::string>{"imagen", "imagen_large"}, {"dalle"}}) {
    const at::Tensor expected = Generated(stages, {.prompts = negatives}, 1).value();
    EXPECT_TRUE(
        Close(Generated(stages, {.prompts = prompts, .negative_prompts = negatives}, 0).value(), expected, 1e-4))
        << stages[0];
    EXPECT_FALSE(Close(Generated(stages, {.prompts = prompts}, 1).value(), expected, 1e-3)) << stages[0];
  }
  const Arguments prior = {"--checkpoint=prior", "--best_of=1"};
  const at::Tensor embed = Images(prior + Arguments{"--prompt=a", "--prior_cond_scale=1"});
  EXPECT_TRUE(Close(Images(prior + Arguments{"--prompt=red circle", "--negative_prompt=a", "--prior_cond_scale=0"}),
                    embed, 1e-4));

  // A decoder gets the embedding that the prior makes of the negative prompt, wherever its own comes from.
  const Arguments cascade = {"--checkpoint=prior,base"};
  const at::Tensor expected = Images(cascade + Arguments{"--prompt=a", "--cond_scale=1"});
  for (const std::string& own :
       {std::string("--prompt=red circle"), "--image_embeds=" + SaveNpy(root / "e.npy", Pattern("e", {8}))})
    EXPECT_TRUE(Close(Images(cascade + Arguments{own, "--negative_prompt=a", "--cond_scale=0"}), expected, 1e-5))
        << own;
  EXPECT_FALSE(Close(Images(cascade + Arguments{"--prompt=red circle", "--cond_scale=1"}), expected, 1e-4));
}

TEST_F(SampleFlagsTest, AStartImageGivesWhatTheSamplerMakesOfThatImageWithNoise) {
  // At a strength of 1 the first timestep is 800, where the cosine schedule has these alpha and sigma.
  const auto f = [](double t) { return std::cos((t / 1000 + 0.008) / 1.008 * std::numbers::pi / 2); };
  const double alpha = f(801) / f(0);
  const at::Tensor pixels = (Pattern("image", {10, 6, 3}).abs() * 255).to(at::kByte);
  Put(root / "tall.png", EncodePng({6, 10, 3, {pixels.data_ptr<uint8_t>(), pixels.data_ptr<uint8_t>() + 180}}));
  const at::Tensor centre = pixels.slice(0, 3, 7).permute({2, 0, 1}) / 255.0;
  const at::Tensor noise = Pattern("noise", {3, 4, 6}) * 2;
  const at::Tensor noised = alpha * (2 * centre - 1) + std::sqrt(1 - alpha * alpha) * noise;
  const Arguments base = {"--checkpoint=prior,base", "--size=6x4",
                          "--image_embeds=" + SaveNpy(root / "e.npy", Pattern("e", {8}))};
  const at::Tensor actual =
      Images(base + Arguments{"--image=tall.png", "--strength=1", "--init_noise=" + SaveNpy(root / "n.npy", noise)});
  EXPECT_TRUE(Close(actual, Images(base + Arguments{"--init_noise=" + SaveNpy(root / "n.npy", noised)}), 1e-4));
}

TEST_F(SampleFlagsTest, OneStrengthIsForTheFirstImageStage) {
  const at::Tensor small = Pattern("small", {1, 3, 1, 1}).abs().repeat({1, 1, 8, 8});
  const Path large = SaveNpy(root / "large.npy", at::upsample_nearest2d(small, {12, 12}));
  const at::Tensor first =
      Generated({"imagen"}, {.prompts = {"a"}, .variations_of = SaveNpy(root / "small.npy", small), .strengths = {0.5}})
          .value();
  const GenerationRequest enlarge = {.prompts = {"a"}, .upsample = SaveNpy(root / "first.npy", first)};
  GenerationRequest whole = {.prompts = {"a"}, .variations_of = large, .strengths = {0.5}};
  EXPECT_TRUE(
      Close(Generated({"imagen", "imagen_large"}, whole).value(), Generated({"imagen_large"}, enlarge).value(), 1e-4));
  whole.strengths = {0.5, 0.25};
  GenerationRequest second = enlarge;
  second.variations_of = large;
  second.strengths = {0.25};
  EXPECT_TRUE(
      Close(Generated({"imagen", "imagen_large"}, whole).value(), Generated({"imagen_large"}, second).value(), 1e-4));
}

TEST_F(SampleFlagsTest, OtherSizesPassThroughUpsamplersAndLatentsOnAnyDevice) {
  const Path image = SaveNpy(root / "wide.npy", Pattern("wide", {3, 12, 24}).abs());
  const GenerationRequest request = {.prompts = {"a", "b c"},
                                     .negative_prompts = {"d"},
                                     .variations_of = image,
                                     .strengths = {0.75, 0.5},
                                     .size = ImageSize{24, 12}};
  for (const std::vector<std::string>& stages :
       {std::vector<std::string>{"prior", "base", "large"}, {"imagen", "imagen_large"}}) {
    ASSERT_OK_AND_ASSIGN(const at::Tensor images, Generated(stages, request));
    EXPECT_THAT(images.sizes(), ElementsAre(2, 3, 12, 24));
    EXPECT_TRUE(Close(Generated(stages, request, 2, MockAccelerator()).value(), images, 1e-3)) << stages[0];
  }
  const at::Tensor mask = (at::arange(24) < 12).to(at::kFloat).repeat({1, 12, 1});
  const at::Tensor inpainted = Generated({"imagen", "imagen_large"}, {.prompts = {"a"},
                                                                      .inpaint = image,
                                                                      .mask = SaveNpy(root / "mask.npy", mask),
                                                                      .strengths = {0.5},
                                                                      .size = ImageSize{24, 12},
                                                                      .inpaint_repeats = 1})
                                   .value();
  EXPECT_TRUE(Close(inpainted[0].slice(2, 12), LoadNpy(image).slice(2, 12), 1e-6));
}

TEST_F(SampleFlagsTest, RepeatedPromptsAreTheLinesOfAFile) {
  Put(root / "prompts.txt", "a, b\nc\n");
  const Arguments base = {"--checkpoint=imagen", "--count=2", "--negative_prompt=d", "--size=10x4"};
  const Finished finished = Sample(base + Arguments{"--prompt=a, b", "--prompt", "c"});
  ASSERT_THAT(finished, testing::AllOf(Ends(0, "Wrote a_b.png"), testing::Not(Ends(0, "only the last"))));
  ASSERT_THAT(Sample(base + Arguments{"--prompts=prompts.txt", "--out=lines.png"}), Ends(0, "Wrote"));
  const std::string png = Contents(root / "a_b.png");
  EXPECT_EQ(png, Contents(root / "lines.png"));
  EXPECT_EQ(PngNote(png, "prompt"), "a, b\nc");
  EXPECT_EQ(PngNote(png, "negative_prompt"), "d");
}

TEST_F(SampleFlagsTest, EachMistakeIsNamed) {
  const Path image = SaveNpy(root / "square.npy", at::zeros({3, 8, 8}));
  const std::vector<std::string> a = {"a"};
  EXPECT_THAT(Generated({"imagen"}, {.prompts = a, .negative_prompts = a}, 1), IsBadInput("Add --cond_scale=3"));
  EXPECT_THAT(Generated({"prior"}, {.prompts = a, .negative_prompts = a}, 1), IsBadInput("Add --prior_cond_scale=3"));
  EXPECT_THAT(Generated({"imagen"}, {.prompts = a, .negative_prompts = {"b", "c"}}),
              IsBadInput("once for each prompt"));
  EXPECT_THAT(Generated({"base"}, {.negative_prompts = a, .variations_of = image}), IsBadInput("or add a prior"));
  EXPECT_THAT(Generated({"imagen"}, {.prompts = a, .strengths = {0.5}}), IsBadInput("needs an image to start from"));
  EXPECT_THAT(Generated({"imagen"}, {.prompts = a, .variations_of = image}), IsBadInput("add --strength"));
  EXPECT_THAT(Generated({"prior", "base"}, {.prompts = a, .variations_of = image}),
              IsBadInput("reads a prompt. Add --strength"));
  EXPECT_THAT(Sample({"--guidance_scale=3"}), Ends(2, "Did you mean --cond_scale?"));
  EXPECT_THAT(Sample({"--width=8"}), Ends(2, "Did you mean --size="));
  for (const auto& [strength, message] :
       {std::pair{0.2, "leaves none of its 4"}, {0.0, "above 0"}, {1.5, "at most 1"}, {std::nan(""), "above 0"}})
    EXPECT_THAT(Generated({"imagen"}, {.prompts = a, .variations_of = image, .strengths = {strength}}),
                IsBadInput(message));
  EXPECT_THAT(Generated({"dalle"}, {.prompts = a, .variations_of = image, .strengths = {0.5}}), IsBadInput("--prime"));
  EXPECT_THAT(Generated({"dalle"}, {.prompts = a, .size = ImageSize{16, 8}}), IsBadInput("trained on, 8x8"));
  // The upsampler needs even sides, and so does the base model, whose sides are two thirds of those.
  EXPECT_THAT(Generated({"imagen", "imagen_large"}, {.prompts = a, .size = ImageSize{14, 12}}),
              IsBadInput("multiples of 6, such as 12x12 or 18x12"));
  for (const char* size : {"--size=8x", "--size=8x8x8", "--size=0x8", "--size=99999x8"})
    EXPECT_THAT(Sample({"--checkpoint=imagen", "--prompt=a", size}), Ends(2, "is not a size"));
}

TEST_F(SampleFlagsTest, ARecipesGridsShowWhatSampleGeneratesFromTheSameNoise) {
  EXPECT_THAT(training, Ends(0, "grid.prompts has no effect on this model: it does not generate images from text"));
  const Rng rng = Rng(0).Fork("grid prompts").ForSamples(0, 2);
  const std::vector<std::string> prompts = {"a, b", "c"};
  const Path embeds = SaveNpy(root / "e.npy", Generated({"prior"}, {.prompts = prompts}).value());
  const Path noise = SaveNpy(root / "n.npy", rng.Fork("start").Normal({3, 8, 8}));
  const at::Tensor expected = Generated({"base"}, {.image_embeds = embeds, .init_noise = noise}).value();

  const std::string png = Contents(root / "base/samples/step_3.png");
  Image grid = DecodeImage(png).value();
  const at::Tensor pixels =
      at::from_blob(grid.pixels.data(), {grid.height, grid.width, 3}, at::kByte).permute({2, 0, 1});
  const std::vector<GridCell> cells = DecodeGridCells(PngNote(png, kGridCellsNote));
  ASSERT_EQ(cells.size(), 2);
  for (int i = 0; i < 2; ++i) {
    const auto [left, top, side] = cells[i].generated;
    const at::Tensor shown = pixels.slice(1, top, top + side, side / 8).slice(2, left, left + side, side / 8);
    EXPECT_LE((shown - expected[i] * 255).abs().max().item<double>(), 0.51);
  }
  for (const char* stage : {"large", "imagen", "imagen_large", "dalle"}) {
    const std::string other = Contents(root / stage / "samples/step_3.png");
    EXPECT_EQ(DecodeGridCells(PngNote(other, kGridCellsNote)).size(), 2) << stage;
  }
}

TEST_F(SampleFlagsTest, ABranchOfAStageKeepsTheEarlierStages) {
  const Path elsewhere = NewFolder();
  const Arguments options = {"train.steps=4", "grid.prompts=a red circle, large"};
  EXPECT_THAT(Execute("train", Arguments{"--from", root / "base", "--output_dir", elsewhere / "a"} + options),
              testing::AllOf(Ends(0, "The prior makes the image embeddings"),
                             Ends(0, R"(2 prompts: "a red circle", "large".)")));
  EXPECT_THAT(Execute("train", {"--from", elsewhere / "a", "--output_dir", elsewhere / "b", "train.steps=5"}),
              Ends(0, "The prior makes the image embeddings"));
}

}  // namespace
}  // namespace dalle2
