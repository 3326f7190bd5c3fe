// Shipped configs, and DALLE2-pytorch's JSON.

#include "absl/strings/str_replace.h"
#include "dalle2/cli/built_in_files.h"
#include "dalle2/cli/load_config.h"
#include "dalle2/config/fields.h"
#include "dalle2/tasks/task_factory.h"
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

absl::StatusOr<Config> FromJson(const Edits& edits, std::vector<std::string>* notes = nullptr) {
  const Path path = NewFolder() / "decoder.json";
  Put(path, absl::StrReplaceAll(kJson, edits));
  std::vector<std::string> ignored;
  return LoadConfig(path, {}, notes == nullptr ? ignored : *notes);
}

TEST(JsonTest, EachKeyTakesEffectOrIsNoted) {
  std::vector<std::string> notes;
  ASSERT_OK_AND_ASSIGN(Config config, FromJson({}, &notes));
  EXPECT_THAT(notes, ElementsAre(StartsWith("evaluate.FID has no effect")));
  // The count that dalle2-pytorch gives for this U-Net, LAION's.
  EXPECT_EQ(MakeTask(config, at::kCPU)->network.ParameterCount(), 625'202'950);
  config.mutable_decoder()->clear_unet();
  Config expected;
  ASSERT_OK(ParseText(R"(
      seed: 7
      decoder { normalize_image_embeds: false
                diffusion { beta_schedule: linear prediction: v } sampler { steps: 250 cond_scale: 3.5 dynamic_thresholding: true } }
      data { url: "shards/{00002..00047}.tar" image_embeddings_url: "emb" threads: 12 image_size: 64 shuffle: false resample: true
             splits { train: 0.7 val: 0.2 test: 0.1 } random_crop { min_scale: 0.75 max_scale: 1 } }
      train { batch_size_per_rank: 60 epochs: 1000 epoch_samples: 8000000 precision: amp }
      optimizer { lr: 1e-3 weight_decay: 0 max_grad_norm: 0 }
      ema { beta: 0.99 } validation { samples: 500 } grid { pictures: 6 } checkpoint { every_samples: 100000 })",
                      "", expected));
  EXPECT_EQ(PrintText(config), PrintText(expected));
}

TEST(JsonTest, ReadsWhatWindowsSaves) {
  EXPECT_EQ(PrintText(FromJson({{"\n", "\r\n"}, {"{\n  \"seed\"", "\xEF\xBB\xBF{\"seed\""}}).value()),
            PrintText(FromJson({}).value()));
  EXPECT_THAT(FromJson({{"\n", std::string("\n\0", 2)}}), IsBadInput("save it as UTF-8"));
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
  EXPECT_THAT(FromJson({{"true, true]}]", "true, true]}, {\"dim\": 8}]"}}),
              IsBadInput("unet_training_mask must be [true,false]"));
}

TEST(ShippedTest, EveryConfigMakesATask) {
  std::map<std::string, int64_t> sizes;
  for (const auto& [name, text] : BuiltInFiles()) {
    if (Path(name).parent_path() != "configs") continue;
    std::vector<std::string> notes;
    ASSERT_OK_AND_ASSIGN(const Task task, MakeTask(LoadConfig(name, {}, notes).value(), at::kCPU));
    sizes[name] = task.network.ParameterCount();
  }
  // dalle2-pytorch's count, less the null text embedding that it stores and never uses.
  EXPECT_EQ(sizes.at("configs/decoder_small.textproto"), 21'916'614 - 256 * 128);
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
  EXPECT_THAT(StepsWhere(plan, &Plan::Draws), ElementsAre(303));
}

}  // namespace
}  // namespace dalle2
