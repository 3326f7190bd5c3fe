#include "dalle2/config/fields.h"

#include <array>

#include "dalle2/config/config.pb.h"
#include "dalle2/testing/status.h"

namespace dalle2 {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;

Config With(const std::vector<std::string>& overrides) {
  Config config;
  EXPECT_OK(ApplyOverrides(overrides, config));
  return config;
}

absl::Status Override(const std::string& text) {
  Config config;
  RETURN_IF_ERROR(ApplyOverrides({text}, config));
  return CheckBounds(config);
}

TEST(OverrideTest, SetsEachKindOfField) {
  const Config config = With({"data.url=pipe:cat 'a b'/{0..3}.tar # x=1", "optimizer.lr=2e-3", "train.precision=bf16",
                              "decoder.unet.dim_mults=[8]", "decoder.unet.dim_mults=1, 2", "ema.enabled=false",
                              "data.splits={train: 1 val: 0 test: 0}", "train.steps=5", "train.steps="});
  EXPECT_EQ(config.data().url(), "pipe:cat 'a b'/{0..3}.tar # x=1");
  EXPECT_EQ(config.optimizer().lr(), 2e-3);
  EXPECT_EQ(config.train().precision(), TrainConfig::bf16);
  EXPECT_THAT(config.decoder().unet().dim_mults(), ElementsAre(1, 2));
  EXPECT_FALSE(config.ema().enabled());
  EXPECT_EQ(config.data().splits().train(), 1);
  EXPECT_FALSE(config.train().has_steps());
}

TEST(OverrideTest, SuggestsTheNearestKey) {
  EXPECT_THAT(Override("train.global_batchsize=4"), IsBadInput("Did you mean train.global_batch_size?"));
  EXPECT_THAT(Override("train.lr=1"), IsBadInput("Did you mean optimizer.lr?"));
  EXPECT_THAT(Override("seed.x=1"), IsBadInput("unknown key seed.x"));
  EXPECT_THAT(Override("config.json"), IsBadInput("neither a --flag nor a key=value"));
}

TEST(OverrideTest, SuggestsSynonymsAndOnlyKeysOfTheSameModel) {
  const std::vector<std::array<std::string, 3>> cases = {
      {"decoder", "learning_rate", "optimizer.lr"},
      {"decoder", "train.learningRate", "optimizer.lr"},
      {"decoder", "optimizer.lerning_rate", "optimizer.lr"},
      {"decoder", "optimizer.wd", "optimizer.weight_decay"},
      {"decoder", "batch_size", "train.global_batch_size"},
      {"decoder", "data.batch_size", "train.global_batch_size"},
      {"decoder", "evaluate.batchsize", "evaluate.batch_size"},
      {"decoder", "steps", "train.steps"},
      {"decoder", "train.max_steps", "train.steps"},
      {"decoder", "validation.steps", "validation.every_steps"},
      {"decoder", "decoder.sampler.num_steps", "decoder.sampler.steps"},
      {"decoder", "data.resolution", "data.image_size"},
      {"decoder", "grad_clip", "optimizer.max_grad_norm"},
      {"decoder", "ema_decay", "ema.beta"},
      {"decoder", "ema.decay", "ema.beta"},
      {"decoder", "data.num_workers", "data.threads"},
      {"decoder", "decoder.cond_drop_prob", "decoder.image_cond_drop_prob"},
      {"decoder", "guidance_scale", "decoder.sampler.cond_scale"},
      {"imagen", "guidance_scale", "imagen.sampler.cond_scale"},
      {"imagen", "unet.dim_mult", "imagen.unet.dim_mults"},
      {"prior", "prior.dim", "prior.net.dim"},
      {"dalle", "num_layers", "dalle.depth"},
      {"clip", "clip.text.num_heads", "clip.text.heads"},
  };
  for (const auto& [model, typed, meant] : cases) {
    Config config = With({model + "={}"});
    EXPECT_THAT(SetField(typed, "1", config), IsBadInput("Did you mean " + meant + "?")) << typed;
  }
  Config decoder = With({"decoder={}"});
  for (const char* typed : {"decoder.unet.layer_attns", "decoder.diffusion.min_snr_gamma", "sigma_data", "xyzzy"})
    EXPECT_THAT(SetField(typed, "1", decoder).message(), testing::Not(testing::HasSubstr("imagen."))) << typed;
}

TEST(OverrideTest, SetsOneElementOfAList) {
  Config config = With({"data.sources=[{url: 'a' weight: 2}, {url: 'b'}, {url: 'c' weight: 5}]",
                        "data.sources[1].weight=3", "data.sources[2]={url: 'd'}"});
  EXPECT_EQ(PrintText(config),
            PrintText(With({"data.sources=[{url: 'a' weight: 2}, {url: 'b' weight: 3}, {url: 'd'}]"})));
  EXPECT_THAT(SetField("data.sources[3].weight", "1", config), IsBadInput("data.sources ends at [2]"));
  EXPECT_THAT(SetField("data.sources[0]", "", config), IsBadInput("To remove an element"));
  EXPECT_THAT(Override("optimizer.groups[0].lr_scale=2"), IsBadInput("optimizer.groups is empty"));
  EXPECT_TRUE(KeyHasOption("data.sources[1].url=a", *Config::descriptor(), "may_change"));
  EXPECT_FALSE(KeyHasOption("encoder[0].clip=a", *Config::descriptor(), "for_sample"));
}

TEST(OverrideTest, SuggestsAKeyWithinAListAsAnOverrideSpellsIt) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"data.sources.weight=3", "mean data.sources[0].weight?"},
      {"data.sources[1].wieght=3", "mean data.sources[1].weight?"},
      {"data.sources[-1].weight=3", "mean data.sources[0].weight?"},
      {"data.sources[1.weight=3", "mean data.sources[1].weight?"},
      {"optimizer.groups.2.lr_scale=3", "mean optimizer.groups[2].lr_scale?"},
      {"optimizer.groups[1].lr=3", "mean optimizer.groups[1].lr_scale?"},
      {"optimizer.groups=[{lr: 3}]", "mean optimizer.groups[0].lr_scale?"},
      {"decoder.unet.dim_mults[1]=3", "mean decoder.unet.dim_mults?"},
      {"data.filter.min_size=3", "mean data.filter.min_side?"},
      {"data.filter.aesthetic=5", R"(data.filter.fields to a list such as [{name: "aesthetic")"}};
  for (const auto& [text, hint] : cases) EXPECT_THAT(Override(text), IsBadInput(hint)) << text;
  Config config;
  EXPECT_THAT(ParseText("optimizer { groups { lr: 3 } }", "a", config), IsBadInput("mean optimizer.groups.lr_scale?"));
}

TEST(OverrideTest, ItemsOfAListOfStringsMayBeQuoted) {
  const auto prompts = [](const std::string& list) { return With({"grid.prompts=" + list}).grid().prompts(); };
  EXPECT_THAT(prompts(R"(["a cat, sitting", "a dog"])"), ElementsAre("a cat, sitting", "a dog"));
  EXPECT_THAT(prompts(R"([ 'a "b", c' , plain text, "\"d\" \u00e9]", "", ])"),
              ElementsAre(R"(a "b", c)", "plain text", "\"d\" é]", ""));
  EXPECT_THAT(prompts("a cat, a dog's bone,,"), ElementsAre("a cat", "a dog's bone"));
  EXPECT_THAT(prompts("[]"), IsEmpty());
  // As the shell code of a site's setup has them.
  EXPECT_THAT(prompts(R"("/my tools/setup.sh",a\b)"), ElementsAre(R"("/my tools/setup.sh")", R"(a\b)"));
  EXPECT_THAT(prompts(R"(["$HOME/run" now, 'tis])"), ElementsAre(R"("$HOME/run" now)", "'tis"));
}

TEST(OverrideTest, RefusesValuesThatWouldBeMisread) {
  EXPECT_THAT(Override("train.precision=fp8"), IsBadInput("one of fp32, bf16, fp16"));
  EXPECT_THAT(Override("train.precision=1"), IsBadInput("one of"));
  EXPECT_THAT(Override("train.steps=010"), IsBadInput("whole number"));
  EXPECT_THAT(Override("train.steps=1.5"), IsBadInput("whole number"));
  EXPECT_THAT(Override("train.steps=3 4"), IsBadInput("whole number"));
  EXPECT_THAT(Override("optimizer.lr=0,001"), IsBadInput("a number"));
}

TEST(BoundsTest, NamesTheFieldAndItsBound) {
  EXPECT_THAT(Override("train.global_batch_size=0"), IsBadInput("train.global_batch_size is 0. It must be at least 1"));
  EXPECT_THAT(Override("ema.beta=1"), IsBadInput("below 1"));
  EXPECT_THAT(Override("decoder.unet.dim_mults=1,0"), IsBadInput("decoder.unet.dim_mults is 0"));
  EXPECT_THAT(Override("optimizer.lr=nan"), IsBadInput("finite"));
}

TEST(ParseTest, NamesTheLineAndTheCure) {
  Config config;
  EXPECT_THAT(ParseText("seed: 1\ndata {\n  imagesize: 3\n}", "a.textproto", config),
              testing::AllOf(IsBadInput("a.textproto:3:"), IsBadInput("Did you mean data.image_size?")));
  EXPECT_THAT(ParseText("data { fit: squash }", "a.textproto", config), IsBadInput("data.fit is one of crop, pad"));
  EXPECT_OK(ParseText("\xEF\xBB\xBFseed: 4\r\n", "a.textproto", config));
  EXPECT_EQ(config.seed(), 4);
}

TEST(ParseTest, SuggestsFromTheModelOfThatPlace) {
  const auto parse = [](auto message, std::string_view text) { return ParseText(text, "a", message); };
  EXPECT_THAT(parse(Config(), "decoder { diffusion { timestep: 3 } }"),
              IsBadInput("unknown key decoder.diffusion.timestep. Did you mean decoder.diffusion.timesteps?"));
  EXPECT_THAT(parse(Config(), "decoder { diffusion { loss_type: l3 } }"),
              IsBadInput("decoder.diffusion.loss_type is one of"));
  EXPECT_THAT(parse(Config(), "optimiser { lr: 1 }"), IsBadInput("unknown key optimiser. Did you mean optimizer?"));
  EXPECT_THAT(parse(Config(), "data { url: '}' } # {\ntrain { guidance: 2 }\nimagen {}"),
              IsBadInput("unknown key train.guidance. Did you mean imagen.sampler.cond_scale?"));
  EXPECT_THAT(parse(Config(), "data { sources: [{}, { wieght: 1 }] }"), IsBadInput("mean data.sources.weight?"));
  EXPECT_THAT(parse(Recipe(), "stage { config { decoder {} } } stage { config { dim: 3 prior {} } }"),
              IsBadInput("unknown key dim. Did you mean prior.net.dim?"));
  EXPECT_THAT(parse(Recipe(), "all { cfg: 3 } stage { config { clip {} } } stage { config { dalle {} } }"),
              IsBadInput("Did you mean dalle.sampler.cond_scale?"));
  EXPECT_THAT(parse(Recipe(), "stage { nmae: 'a' }"), IsBadInput("Did you mean stage.name?"));
}

TEST(DifferencesTest, ListsOnlyWhatChangesTheRun) {
  EXPECT_THAT(LastingDifferences(With({"data.url=a", "log.every_steps=1"}),
                                 With({"data.url=b", "train.steps=9", "optimizer.lr=1e-4", "ema.enabled=true"})),
              IsEmpty());
  EXPECT_THAT(LastingDifferences(With({"seed=1"}), With({"seed=2", "data.random_crop={}"})),
              ElementsAre("seed: 1, now 2", "data.random_crop: absent, now present"));
}

TEST(DifferencesTest, TellsZeroFromUnsetWhereTheyDiffer) {
  EXPECT_THAT(LastingDifferences(With({"optimizer.groups=[{}]"}), With({"optimizer.groups=[{weight_decay: 0}]"})),
              ElementsAre("optimizer.groups[0].weight_decay: unset, now 0"));
  EXPECT_THAT(LastingDifferences(With({"data.filter.fields=[{max: 0}]"}), With({"data.filter.fields=[{min: 0}]"})),
              ElementsAre("data.filter.fields[0].min: unset, now 0", "data.filter.fields[0].max: 0, now unset"));
}

TEST(OptionTest, AKeyHasTheOptionsOfItsSections) {
  for (const char* text : {"decoder.sampler.steps=3", "imagen.elucidated.rho=5", "encoder.clip=a=b", "train.threads=2"})
    EXPECT_TRUE(KeyHasOption(text, *Config::descriptor(), "for_sample")) << text;
  for (const char* text :
       {"decoder.unet.dim=3", "imagen.elucidated.sigma_data=1", "train={}", "seed.x=1", "a red circle"})
    EXPECT_FALSE(KeyHasOption(text, *Config::descriptor(), "for_sample")) << text;
}

}  // namespace
}  // namespace dalle2
