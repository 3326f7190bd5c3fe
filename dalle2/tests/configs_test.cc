// Shipped configs, and DALLE2-pytorch's JSON.

#include "absl/strings/str_replace.h"
#include "dalle2/config/fields.h"
#include "dalle2/families/make_task.h"
#include "dalle2/recipes/built_in_files.h"
#include "dalle2/recipes/load_config.h"
#include "dalle2/testing/files.h"
#include "dalle2/testing/status.h"
#include "dalle2/training/plan.h"

namespace dalle2 {
namespace {

using ::testing::ElementsAre;
using ::testing::StartsWith;
using Edits = std::vector<std::pair<std::string, std::string>>;

constexpr std::string_view kJson = R"({
  "seed": 7,
  "decoder": {
    "unets": [{"dim": 256, "cond_dim": 512, "image_embed_dim": 768, "text_embed_dim": 768, "cond_on_text_encodings": true,
               "channels": 3, "dim_mults": [1, 2, 3, 4], "num_resnet_blocks": 4, "attn_heads": 8, "attn_dim_head": 64,
               "sparse_attn": true, "memory_efficient": true, "self_attn": [false, true, true, true]}],
    "image_sizes": [64], "beta_schedule": ["linear"], "predict_v": [true], "sample_timesteps": 250, "use_dynamic_thres": true
  },
  "data": {
    "webdataset_base_url": "shards/{}.tar", "embeddings_url": "emb", "num_workers": 12, "batch_size": 60,
    "start_shard": 2, "end_shard": 47, "shard_width": 5, "splits": {"train": 0.7, "val": 0.2, "test": 0.1},
    "shuffle_train": false, "resample_train": true,
    "preprocessing": {"RandomResizedCrop": {"size": [64, 64], "scale": [0.75, 1.0]}, "RandomHorizontalFlip": false, "ToTensor": true}
  },
  "train": {"epochs": 1000, "lr": [1e-3], "wd": 0, "max_grad_norm": null, "epoch_samples": 8e6, "ema_beta": 0.99, "amp": true,
            "cond_scale": 3.5, "validation_samples": "500", "unet_training_mask": [true]},
  "evaluate": {"FID": {"feature": 64}},
  "tracker": {"log": {"log_type": "console"}, "load": {"load_from": null}, "save": []}
})";

absl::StatusOr<Recipe> FromText(std::string_view text, const std::vector<std::string>& overrides = {},
                                std::vector<std::string>* notes = nullptr) {
  const Path path = NewFolder() / "config";
  Put(path, text);
  std::vector<std::string> ignored;
  return LoadRecipe(path, overrides, notes == nullptr ? ignored : *notes);
}

absl::StatusOr<Config> FromJson(const Edits& edits, std::vector<std::string>* notes = nullptr) {
  ASSIGN_OR_RETURN(const Recipe recipe, FromText(absl::StrReplaceAll(kJson, edits), {}, notes));
  return recipe.stage(0).config();
}

template <typename Message>
void ExpectText(const Message& actual, std::string_view text) {
  Message expected;
  ASSERT_OK(ParseText(text, "", expected));
  EXPECT_EQ(PrintText(actual), PrintText(expected));
}

TEST(JsonTest, EachKeyTakesEffectOrIsNoted) {
  std::vector<std::string> notes;
  ASSERT_OK_AND_ASSIGN(Config config, FromJson({}, &notes));
  EXPECT_THAT(notes, ElementsAre());
  // The count that dalle2-pytorch gives for this U-Net, LAION's.
  EXPECT_EQ(MakeTask(config, at::kCPU)->network.ParameterCount(), 625'202'950);
  config.mutable_decoder()->clear_unet();
  ExpectText(config, R"(
      seed: 7
      decoder { normalize_image_embeds: false
                diffusion { beta_schedule: linear prediction: v } sampler { steps: 250 cond_scale: 3.5 dynamic_thresholding: true } }
      data { url: "shards/{00002..00047}.tar" image_embeddings_url: "emb" threads: 12 image_size: 64 shuffle: false resample: true
             splits { train: 0.7 val: 0.2 test: 0.1 } random_crop { min_scale: 0.75 max_scale: 1 } }
      train { batch_size_per_rank: 60 epochs: 1000 epoch_samples: 8000000 precision: amp }
      optimizer { lr: 1e-3 weight_decay: 0 max_grad_norm: 0 }
      ema { beta: 0.99 } validation { samples: 500 } grid { pictures: 6 } checkpoint { every_samples: 100000 }
      evaluate { fid { feature: 64 } })");
}

TEST(JsonTest, MetricsAndTrackersAreTakenOver) {
  ASSERT_OK_AND_ASSIGN(
      const Config config,
      FromJson(
          {{R"("FID": {"feature": 64})",
            R"("n_evaluation_samples": 30, "KID": {"subset_size": 10}, "IS": {"feature": "logits_unbiased", "splits": 2}, "LPIPS": {"net_type": "vgg"}, "fd_dinov2": {})"},
           {R"("console")",
            R"("wandb", "wandb_entity": "team", "wandb_project": "p", "wandb_run_id": "", "wandb_run_name": "n")"},
           {R"("save": [])", R"("save": [{"save_to": "wandb"}])"}}));
  ExpectText(config.evaluate(),
             "samples: 30 kid {subset_size: 10} inception_score {splits: 2} lpips {net_type: vgg} fd_dinov2 {}");
  ExpectText(config.tracker(), "wandb {entity: 'team' project: 'p' name: 'n' upload_checkpoints: true}");
  EXPECT_THAT(FromJson({{R"("feature")", R"("features")"}}),
              IsBadInput("evaluate.FID.features. Did you mean feature?"));
  EXPECT_THAT(FromJson({{"console", "mlflow"}}), IsBadInput("tracker.log.log_type must be console or wandb"));
}

TEST(JsonTest, ReadsWhatWindowsSaves) {
  EXPECT_EQ(PrintText(FromJson({{"\n", "\r\n"}, {"{\n  \"seed\"", "\xEF\xBB\xBF{\"seed\""}}).value()),
            PrintText(FromJson({}).value()));
  std::string utf16 = "\xFF\xFE";
  for (const char c : kJson) utf16 += {c, 0};
  EXPECT_EQ(PrintText(FromText(utf16)->stage(0).config()), PrintText(FromJson({}).value()));
  EXPECT_THAT(FromText("{\"a\": " + std::string(1000000, '[')), IsBadInput("nests more than 64 deep"));
}

TEST(JsonTest, ACascadeIsARecipeWithPythonsDefaults) {
  std::vector<std::string> notes;
  ASSERT_OK_AND_ASSIGN(const Recipe recipe, FromText(R"({
    "decoder": {"unets": [{"dim": 8, "image_embed_dim": 4}, {"dim": 16, "image_embed_dim": 4}, {"dim": 24}], "image_sizes": [256, 16, 64], "clip": {"model": "ViT-B/32"},
                "use_noise_for_lowres_cond": [true, false], "use_blur_for_lowres_cond": [false, false, true], "random_crop_sizes": [null, null, 64], "blur_sigma": [0.4, 0.6]},
    "data": {"webdataset_base_url": "{}.tar", "img_embeddings_url": "emb"}, "train": {"lr": [1, 2, 3], "cond_scale": 2, "unet_training_mask": [false, true, true]}})",
                                                     {"unet2:seed=5"}, &notes));
  EXPECT_THAT(notes, ElementsAre(StartsWith("decoder.unets[1].image_embed_dim has no effect")));
  ExpectText(recipe.stage(1).config().decoder(),
             "unet {dim: 16 lowres_noise_cond: true} diffusion {learned_variance: false} normalize_image_embeds: false "
             "upsampler {from_size: 16 nearest: true blur_prob: 0 blur_sigma: [0.4, 0.6]}");
  ExpectText(recipe.stage(2).config().decoder(),
             "unet {dim: 24} diffusion {beta_schedule: linear learned_variance: false} normalize_image_embeds: false "
             "upsampler {from_size: 64 nearest: true crop_size: 64 blur_sigma: [0.4, 0.6]}");
  for (int i = 0; i < 3; ++i) {
    const Config& config = recipe.stage(i).config();
    EXPECT_OK(MakeTask(config, at::kCPU));
    EXPECT_EQ(std::tuple(recipe.stage(i).skip(), config.optimizer().lr(), config.data().image_size(), config.seed(),
                         config.encoder().clip()),
              std::tuple(i == 0, i + 1, 16 << (2 * i), i == 1 ? 5U : 0U, "ViT-B/32"));
  }
}

TEST(JsonTest, APriorHasPythonsDefaults) {
  ASSERT_OK_AND_ASSIGN(const Recipe recipe, FromText(R"({
    "prior": {"clip": {"make": "openai", "model": "ViT-L/14"}, "net": {"dim": 768, "depth": 12, "max_text_len": null, "ff_dropout": 0.05}, "image_embed_dim": 768, "image_size": 224,
              "cond_drop_prob": 0.1, "image_cond_drop_prob": 0.2, "sample_timesteps": 64, "predict_x_start": true, "sampling_clamp_l2norm": true},
    "data": {"image_url": "s3://a/img_emb", "meta_url": "s3://a/metadata", "batch_size": 40, "num_data_points": 25e7, "splits": {"train": 0.9, "val": 0.05, "test": 0.05}},
    "train": {"epochs": 5, "eval_timesteps": [64, 1000], "random_seed": 3, "save_every_seconds": 60}})"));
  ExpectText(recipe.stage(0).config(), R"(seed: 3 encoder {clip: "ViT-L/14"}
      prior { net {dim: 768 depth: 12 ff_dropout: 0.05} diffusion {} text_cond_drop_prob: 0.1 image_cond_drop_prob: 0.2 normalize_embeds: false
              sampler {steps: 64 sampling_clamp_l2norm: true validation_steps: [64, 1000]} }
      data { url: "s3://a/img_emb" metadata_url: "s3://a/metadata" max_rows: 250000000 splits {train: 0.9 val: 0.05 test: 0.05} }
      train {batch_size_per_rank: 40 epochs: 5} optimizer {lr: 1.1e-4 weight_decay: 6.02e-2 eps: 1e-6} ema {beta: 0.99} validation {every_seconds: 3600} checkpoint {every_seconds: 60})");
  EXPECT_THAT(FromText(R"({"prior": {"net": {"dept": 2}}})"),
              IsBadInput("unknown key prior.net.dept. Did you mean depth?"));
  EXPECT_THAT(FromText(R"({"prior": {"clip": {"make": "coca"}}})"), IsBadInput("prior.clip.make must be"));
}

TEST(RecipeTest, AnOverrideSetsTheStagesThatItFits) {
  constexpr std::string_view kText =
      "# A recipe\nall {seed: 1 train {steps: 5}} stage {name: 'a' config {clip {} seed: 2}} stage {name: 'b' config "
      "{prior {}}}";
  ExpectText(FromText(kText, {"train.threads=3", "prior.net.dim=8", "a:train.steps=6", "data.url=a:b"}).value(),
             "stage {name: 'a' config {seed: 2 clip {} data {url: 'a:b'} train {steps: 6 threads: 3}}} stage {name: "
             "'b' config {seed: 1 prior {net {dim: 8}} data {url: 'a:b'} train {steps: 5 threads: 3}}}");
  EXPECT_THAT(FromText(kText, {"c:seed=1"}), IsBadInput("The recipe has a, b"));
  EXPECT_THAT(FromText(kText, {"decoder.unet.dim=8"}), IsBadInput("another kind of model"));
  EXPECT_THAT(FromText("stage {name: '../a'}"), IsBadInput("cannot name a stage"));
}

TEST(JsonTest, RefusesByName) {
  EXPECT_THAT(FromJson({{"sparse_attn", "sparse_atn"}}),
              IsBadInput("unknown key decoder.unets[0].sparse_atn. Did you mean sparse_attn?"));
  EXPECT_THAT(FromJson({{"ToTensor", "ColorJitter"}}), IsBadInput("unknown key data.preprocessing.ColorJitter"));
  EXPECT_THAT(FromJson({{"linear", "cubic"}}), IsBadInput("decoder.beta_schedule: "));
  EXPECT_THAT(FromJson({{"60,", "60.5,"}}), IsBadInput("data.batch_size: "));
  EXPECT_THAT(FromJson({{"\"seed\": 7,", "\"seed\": 7"}}), IsBadInput("line 3"));
  EXPECT_THAT(FromJson({{"\"wd\"", "\"epochs\""}}), IsBadInput("\"epochs\" occurs twice"));
  EXPECT_THAT(FromJson({{"\"load_from\": null", "\"load_from\": \"local\""}}), IsBadInput("tracker.load.load_from"));
  EXPECT_THAT(FromJson({{"true, true]}]", "true, true]}, {\"dim\": 8}]"}, {"[64],", "[64, 256],"}}),
              IsBadInput("decoder.beta_schedule has no value for U-Net 2"));
}

TEST(ShippedTest, EveryConfigMakesATask) {
  std::map<std::string, int64_t> sizes;
  for (const auto& [name, text] : BuiltInFiles()) {
    if (Path(name).parent_path() != "configs") continue;
    std::vector<std::string> notes;
    ASSERT_OK_AND_ASSIGN(const Recipe recipe, LoadRecipe(name, {}, notes));
    for (const Recipe::Stage& stage : recipe.stage()) {
      ASSERT_OK_AND_ASSIGN(const Task task, MakeTask(stage.config(), at::kCPU));
      sizes[name] += task.network.ParameterCount();
    }
  }
  // dalle2-pytorch's count, less the null text embedding that it stores and never uses.
  EXPECT_EQ(sizes.at("configs/decoder_small.textproto"), 21'916'614 - 256 * 128);
  EXPECT_EQ(sizes.at("configs/decoder_64px.textproto"), 625'202'950);
  // diffusers' count.
  EXPECT_EQ(sizes.at("configs/dit_512px.textproto"), 610'837'648);
  // Less the 16 rotary frequencies, which it never trains.
  EXPECT_EQ(sizes.at("configs/prior_vit_l14.textproto"), 101'756'560 - 16);
}

std::vector<int64_t> StepsWhere(const Plan& plan, bool (Plan::*holds)(int64_t) const) {
  std::vector<int64_t> steps;
  for (int64_t step = 1; step <= plan.last_step(); ++step) {
    if ((plan.*holds)(step)) steps.push_back(step);
  }
  return steps;
}

TEST(PlanTest, CountsEpochsAndSamplesInSteps) {
  Config config;
  ASSERT_OK(
      ParseText("train { global_batch_size: 10 epochs: 5 } checkpoint { every_samples: 1234 } grid { every_steps: 0 }",
                "", config));
  const Plan plan(config, 605);
  EXPECT_THAT(StepsWhere(plan, &Plan::Saves), ElementsAre(124, 247));
  EXPECT_THAT(StepsWhere(plan, &Plan::Validates), ElementsAre(121, 242, 303));
  EXPECT_THAT(StepsWhere(plan, &Plan::SamplesGrid), ElementsAre(303));
}

}  // namespace
}  // namespace dalle2
