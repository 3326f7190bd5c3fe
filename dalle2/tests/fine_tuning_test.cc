// train.init_from and its keys, the errors of train.freeze, and the commands on a run with frozen parameters.

#include "dalle2/base/strings.h"
#include "dalle2/compat/weights_file.h"
#include "dalle2/config/fields.h"
#include "dalle2/families/make_task.h"
#include "dalle2/testing/files.h"
#include "dalle2/testing/status.h"
#include "dalle2/tests/runs.h"
#include "dalle2/tests/thread_ranks.h"
#include "nlohmann/json.hpp"

namespace dalle2 {
namespace {

using ::testing::AllOf;
using ::testing::ContainsRegex;

class FineTuningTest : public RunTest {
 protected:
  absl::Status TrainHere(const std::string& run, const Arguments& more) const {
    return TrainOnThreads(root / "tiny.textproto", root / run, Arguments{"grid.pictures=0"} + more);
  }

  // A run that ends with the weights that it starts from.
  Arguments CopyOf(const std::string& run) const {
    return {"train.init_from=" + (root / run).string(), "optimizer.lr=0", "--max_steps=1"};
  }

  absl::StatusOr<Task> TaskWith(const Arguments& overrides) const {
    Config config;
    RETURN_IF_ERROR(ParseText(Contents(root / "tiny.textproto"), "", config));
    RETURN_IF_ERROR(ApplyOverrides(overrides, config));
    return MakeTask(config, at::kCPU);
  }

  // The tensors of a run that have this prefix, without it.
  TensorMap Saved(const std::string& run, const std::string& prefix = "weights/") const {
    TensorMap found;
    for (const auto& [name, tensor] : SavedState(root / run)) {
      if (name.starts_with(prefix)) found[name.substr(prefix.size())] = tensor;
    }
    return found;
  }
};

TEST_F(FineTuningTest, StartsFromTheLiveWeightsOrTheEma) {
  ASSERT_OK(TrainHere("base", {"--max_steps=6"}));
  ASSERT_FALSE(SameBits(Saved("base"), Saved("base", "ema/")));
  ASSERT_OK(TrainHere("live", CopyOf("base") + Arguments{"train.init_weights=live", "ema.enabled=false"}));
  EXPECT_TRUE(SameBits(Saved("live"), Saved("base")));
  ASSERT_OK(TrainHere("ema", CopyOf("base") + Arguments{"train.init_weights=ema", "data.image_size=16"}));
  EXPECT_TRUE(SameBits(Saved("ema"), Saved("base", "ema/")));
  EXPECT_THAT(TrainHere("none", CopyOf("live") + Arguments{"train.init_weights=ema"}), IsBadInput("has no EMA"));
}

TEST_F(FineTuningTest, ListsTheModelKeysThatDifferFromTheBases) {
  ASSERT_OK(TrainHere("base", {"--max_steps=1", "decoder.diffusion.prediction=noise"}));
  const Arguments changed = {"decoder.diffusion.prediction=v", "decoder.sampler.steps=2", "grid.pictures=0"};
  const Finished finished = Train("tuned", CopyOf("base") + changed);
  EXPECT_THAT(finished, Ends(0, "these keys:\n  decoder.diffusion.prediction: noise, now v\n"));
  EXPECT_THAT(finished.output, testing::Not(ContainsRegex("now v\n  [a-z]")));
  Put(root / "recipe/recipe.textproto", "stage { name: 'decoder' }");
  EXPECT_THAT(TrainHere("refused", CopyOf("recipe")), IsBadInput("Name a stage"));
}

TEST_F(FineTuningTest, APartialStartLoadsWhatFitsAndListsTheRest) {
  ASSERT_OK(TrainHere("base", {"--max_steps=6"}));
  // The first convolutions get fewer inputs, the first attention goes, and each level gets another block.
  const Arguments changed = {"decoder.unet.self_cond=false", "decoder.unet.sparse_attn=false",
                             "decoder.unet.num_resnet_blocks=1"};
  EXPECT_THAT(TrainHere("refused", CopyOf("base") + changed), IsBadInput("Set train.init_partial=true"));

  const Arguments options = CopyOf("base") + changed + Arguments{"train.init_partial=true"};
  const Finished finished =
      Train("tuned", options + Arguments{"--nproc=2", "parallel.pipeline_stages=2", "train.freeze=init_conv.*"});
  ASSERT_THAT(finished, AllOf(Ends(0, "train.init_partial initializes from the seed"),
                              Ends(0, "train.freeze keeps at their initial values")));
  const auto is_listed = [&](const std::string& name) {
    return absl::StrContains(finished.output, "  " + name + " [");
  };
  const TensorMap base = Saved("base", "ema/");
  const TensorMap tuned = Saved("tuned");
  const Task task = TaskWith(changed).value();
  std::map<std::string, int> counts;
  for (const NamedParameter& named : task.network.Parameters()) {
    const bool fits = base.contains(named.name) && base.at(named.name).sizes() == named.parameter->shape;
    EXPECT_TRUE(at::equal(tuned.at(named.name), fits ? base.at(named.name) : InitialValue(named, 3))) << named.name;
    EXPECT_EQ(is_listed(named.name), !fits) << named.name;
    ++counts[fits ? "loaded" : base.contains(named.name) ? "reshaped" : "new"];
  }
  for (const auto& [name, tensor] : base) {
    if (tuned.contains(name)) continue;
    EXPECT_TRUE(is_listed(name)) << name;
    ++counts["gone"];
  }
  EXPECT_EQ(counts.size(), 4);

  ASSERT_OK(TrainHere("sharded", options + Arguments{"--nproc=3", "parallel.zero_stage=3"}));
  EXPECT_TRUE(SameBits(Saved("sharded"), tuned));
  EXPECT_THAT(TrainHere("unrelated", CopyOf("base") + AsFamily("vae") + Arguments{"train.init_partial=true"}),
              IsBadInput("has no parameter with the name and shape"));
}

TEST_F(FineTuningTest, TheCommandsReadARunWithFrozenParameters) {
  ASSERT_OK(TrainHere("base", {"--max_steps=2"}));
  ASSERT_THAT(
      Train("tuned", {"train.init_from=" + (root / "base").string(), "train.freeze=downs.*,mid_*", "--max_steps=8"}),
      Ends(0, "more are frozen)"));
  TensorMap average = Saved("tuned", "ema/");
  const size_t trained = average.size();
  average.merge(Saved("tuned"));
  ASSERT_LT(trained, average.size());

  ASSERT_OK(TrainHere("copy", CopyOf("tuned") + Arguments{"ema.enabled=false"}));
  EXPECT_TRUE(SameBits(Saved("copy"), average));
  for (const std::string run : {"tuned", "copy"}) {
    const std::string checkpoint = "--checkpoint=" + (root / run).string();
    ASSERT_THAT(Execute("sample", {checkpoint, "--image_embeds", data.npy(0), "--out", root / (run + ".npy")}),
                Ends(0, ""));
    ASSERT_THAT(Execute("convert", {"export", checkpoint, "--out", root / (run + ".safetensors")}), Ends(0, ""));
  }
  EXPECT_TRUE(at::equal(LoadNpy(root / "tuned.npy"), LoadNpy(root / "copy.npy")));
  EXPECT_TRUE(SameBits(ReadWeightsFile(root / "tuned.safetensors").value(),
                       ReadWeightsFile(root / "copy.safetensors").value()));
  const Finished scores = Execute("evaluate", {"--checkpoint", root / "tuned", "--metrics=none", "--json"});
  ASSERT_THAT(scores, Ends(0, "{\n"));
  const nlohmann::json printed = nlohmann::json::parse(scores.output.substr(scores.output.find("{\n")));
  EXPECT_NEAR(printed.at("val_loss_ema").get<double>(), Metric(root / "tuned", "val_loss_ema").at(8), 1e-6);
  EXPECT_THAT(Execute("inspect", {"--report=base", "tuned"}), Ends(2, "--report=base,tuned"));
  EXPECT_THAT(Execute("inspect", {"--checkpoint", root / "tuned"}),
              Ends(0, "parameters: " + WithCommas(TaskWith({})->network.ParameterCount())));
}

TEST_F(FineTuningTest, ListsTheParametersAndHowEachIsTrained) {
  const Finished finished = Train("run", {"--list_parameters", "train.freeze=init_conv.*,!*.bias",
                                          R"(optimizer.groups=[{parameters: "to_out.*" lr_scale: 2}])"});
  ASSERT_THAT(finished, Ends(0, ""));
  EXPECT_THAT(finished.output, ContainsRegex(R"(init_conv.convs.0.weight +\[4, 6, 1, 1\] +24  frozen)"));
  EXPECT_THAT(finished.output, ContainsRegex(R"(init_conv.convs.0.bias +\[4\] +4  trained)"));
  EXPECT_THAT(finished.output, ContainsRegex(R"(to_out.bias +\[6\] +6  groups\[0\])"));
  EXPECT_FALSE(Exists(root / "run"));
}

TEST_F(FineTuningTest, KeysThatWouldDoNothingAreRefused) {
  const std::vector<std::pair<Arguments, std::string>> cases = {
      {{"train.freeze=downs"}, "train.freeze: 'downs' matches no parameter. Did you mean downs.*?"},
      {{"train.freeze=ups.*,dowms.*"}, "'dowms.*' matches no parameter. Did you mean downs.*?"},
      {{"train.freeze=*,!*.to_kvq.*"}, "Did you mean *.to_kv.*?"},
      {{"train.freeze=*atn*"}, "Did you mean *attn*?"},
      {{"train.freeze=encoder.*"}, "The names begin with downs, "},
      {{"train.freeze=!ups.*"}, "no parameter is selected"},
      {{"train.freeze=*"}, "freezes every parameter"},
      {{R"(optimizer.groups=[{parameters: "ups.*"}, {parameters: "mid_atn.*"}])"},
       "optimizer.groups[1].parameters: 'mid_atn.*' matches no parameter. Did you mean mid_attn.*?"},
      {{R"(optimizer.groups=[{parameters: "downs.*, mid_*"}])"}, R"(as a list: ["downs.*", "mid_*"].)"},
      {{"optimizer.groups=[{lr_scale: 2}]"}, "no parameter is selected"},
      {{R"(optimizer.groups=[{parameters: "*"}, {parameters: "ups.*"}])"}, "optimizer.groups[1] has no effect"},
      {{R"(optimizer.groups=[{parameters: "ups.*"}])", "train.freeze=ups.*"}, "optimizer.groups[0] has no effect"},
      {{R"(optimizer.groups=[{parameters: "*.bias" weight_decay: 1}])"}, "which never decay"},
      {{"train.init_partial=true"}, "train.init_partial needs train.init_from"},
      {{"train.init_weights=live"}, "train.init_weights needs train.init_from"}};
  for (const auto& [overrides, message] : cases) EXPECT_THAT(TaskWith(overrides).status(), IsBadInput(message));
}

}  // namespace
}  // namespace dalle2
