// train.freeze and optimizer.groups under each layout: frozen parameters keep their bits, and the others follow plain
// autograd.

#include "absl/strings/str_join.h"
#include "dalle2/checkpoint/checkpoint.h"
#include "dalle2/config/fields.h"
#include "dalle2/families/make_task.h"
#include "dalle2/kernels/gpu/host_gpu.h"
#include "dalle2/testing/files.h"
#include "dalle2/testing/recording.h"
#include "dalle2/testing/status.h"
#include "dalle2/tests/plain_trainer.h"
#include "dalle2/tests/runs.h"
#include "dalle2/tests/same_step.h"
#include "dalle2/tests/thread_ranks.h"

namespace dalle2 {
namespace {

enum class Trained {
  kMixed,      // The first third of the blocks is frozen, and every third parameter after it. The others are in groups.
  kLastBlock,  // So backward stops at once, and a pipeline's first stage takes no part in it.
  kFirstBlock  // So gradients pass through frozen blocks, and through a pipeline stage that is wholly frozen.
};

class FreezeTest : public RunTest {
 protected:
  explicit FreezeTest(const std::string& family = "decoder") : RunTest(family) {}

  // Writes the config of a fine-tuning run, and the checkpoint that it starts from.
  void Prepare(Trained trained) {
    config.Clear();
    ASSERT_OK(ParseText(Contents(root / "tiny.textproto"), "", config));
    ASSERT_OK(ApplyOverrides(PlainTrainer::Overrides() + Arguments{"grid.pictures=0", "validation.samples=0"}, config));
    const Network network = MakeTask(config, at::kCPU)->network;
    WriteBase(network);
    ChooseRules(network, trained);
    OptimizerConfig::Group faster;
    faster.set_lr_scale(3);
    OptimizerConfig::Group decaying;
    decaying.set_weight_decay(2);
    for (const auto& [name, rule] : rules) {
      if (rule.frozen) config.mutable_train()->add_freeze(name);
      if (rule.lr == kFaster.lr) faster.add_parameters(name);
      // A parameter that both groups name belongs to the first.
      if (!rule.frozen) decaying.add_parameters(name);
    }
    if (trained == Trained::kMixed) {
      *config.mutable_optimizer()->add_groups() = faster;
      *config.mutable_optimizer()->add_groups() = decaying;
    }
    Put(root / "tuned.textproto", PrintText(config));
  }

  absl::Status Tune(const std::string& run, const Arguments& more) const {
    return TrainOnThreads(root / "tuned.textproto", root / run, more);
  }

  void ExpectPlainSteps(Trained trained, const std::vector<Arguments>& layouts) {
    ASSERT_NO_FATAL_FAILURE(Prepare(trained));
    const PlainTrainer plain(config, rules);
    for (const Arguments& layout : layouts) {
      SCOPED_TRACE(absl::StrJoin(layout, " "));
      ASSERT_OK(RemoveTree(root / "run"));
      ASSERT_OK(Tune("run", layout + Arguments{absl::StrCat("--max_steps=", PlainTrainer::kSteps)}));
      TensorMap before = base;
      before.merge(plain.InitialState());
      for (int step = 1; step <= PlainTrainer::kSteps; ++step) {
        const TensorMap after = SavedState(root / absl::StrCat("run/checkpoints/step_", step));
        ASSERT_NO_FATAL_FAILURE(plain.CheckStep(root / "run", step, before, after));
        before = after;
      }
    }
  }

  // Whether the run has changed exactly the parameters that are not frozen.
  testing::AssertionResult KeepsOnlyFrozenBits(const std::string& run) const {
    const TensorMap state = SavedState(root / run);
    for (const auto& [key, initial] : base) {
      const std::string name = key.substr(key.find('/') + 1);
      const bool frozen = rules.contains(name) && rules.at(name).frozen;
      // Weight decay moves a matrix even if its gradient is zero.
      if ((frozen || initial.dim() >= 2) && at::equal(state.at(key), initial) != frozen)
        return testing::AssertionFailure() << name << (frozen ? " has changed" : " has not changed");
    }
    return testing::AssertionSuccess();
  }

  Config config;
  TensorMap base;
  PlainTrainer::Rules rules;

 private:
  static constexpr PlainTrainer::Rule kFaster = {.lr = 0.006};

  // A layer that starts at zero would let no gradient through if it were frozen.
  void WriteBase(const Network& network) {
    for (const NamedParameter& named : network.Parameters()) {
      const at::Tensor value = InitialValue(named, 3);
      base["weights/" + named.name] = value.any().item<bool>() ? value : 0.05 * Pattern(named.name, value.sizes());
    }
    const Path folder = NewFolder();
    Manifest manifest = WriteTensors(folder, "part.safetensors", AsPieces(base)).value();
    manifest.mutable_config()->mutable_ema()->set_enabled(false);
    CHECK_EQ(WriteManifest(folder, manifest), absl::OkStatus());
    config.mutable_train()->set_init_from(folder);
  }

  void ChooseRules(const Network& network, Trained trained) {
    std::vector<Block> blocks = network.blocks();
    std::erase_if(blocks, [](const Block& block) { return block.parameters.empty(); });
    rules.clear();
    for (size_t i = 0, count = 0; i < blocks.size(); ++i) {
      for (const NamedParameter& named : blocks[i].parameters) {
        if (trained != Trained::kMixed) {
          if (i != (trained == Trained::kFirstBlock ? 0 : blocks.size() - 1)) rules[named.name] = {.frozen = true};
        } else if (i < blocks.size() / 3 || ++count % 3 == 0) {
          rules[named.name] = {.frozen = true};
        } else if (count % 5 == 0) {
          rules[named.name] = kFaster;
        } else if (count % 2 == 1) {
          rules[named.name] = {.weight_decay = 2};
        }
      }
    }
  }
};

TEST_F(FreezeTest, EveryLayoutFollowsPlainAutograd) {
  ExpectPlainSteps(Trained::kMixed,
                   {{},
                    {"--nproc=2"},
                    {"--nproc=3", "parallel.zero_stage=1"},
                    {"--nproc=2", "parallel.zero_stage=2", "train.micro_batch_size=4"},
                    {"--nproc=3", "parallel.zero_stage=3"},
                    {"--nproc=2", "parallel.zero_stage=1", "parallel.offload=cpu"},
                    {"--nproc=4", "parallel.zero_stage=3", "parallel.shard_ranks=2", "train.micro_batch_size=2"},
                    {"--nproc=4", "parallel.pipeline_stages=2", "parallel.zero_stage=1"}});
}

TEST_F(FreezeTest, WholeBucketsAndStagesMayBeFrozen) {
  for (const Trained trained : {Trained::kFirstBlock, Trained::kLastBlock}) {
    ExpectPlainSteps(trained, {{"--nproc=2", "parallel.zero_stage=3", "train.micro_batch_size=3"},
                               {"--nproc=3", "parallel.pipeline_stages=3", "parallel.recompute=true"},
                               {"--nproc=2", "parallel.pipeline_stages=2", "parallel.offload=disk"}});
  }
}

// With 16 channels the CPU's own convolutions run, which leave out the gradients of frozen filters.
TEST_F(FreezeTest, TheFastConvolutionsFollowPlainAutograd) {
  ASSERT_OK(ParseText(Contents(root / "tiny.textproto"), "", config));
  ASSERT_OK(ApplyOverrides(
      {"decoder.unet.dim=16", "decoder.unet.init_cross_embed_kernel_sizes=3,5", "data.image_size=12"}, config));
  Put(root / "tiny.textproto", PrintText(config));
  ExpectPlainSteps(Trained::kMixed, {{}});
}

TEST_F(FreezeTest, TheFusedOptimizerFollowsPlainAutograd) {
  const gpu::HostGpu host;
  gpu::EnableOnly(gpu::KernelSet().set(gpu::kCopy).set(gpu::kAdamW));
  ExpectPlainSteps(Trained::kMixed, {{}});
  EXPECT_EQ(host.launches().at("dalle2_AdamWStep"), 3 * PlainTrainer::kSteps);
  ExpectPlainSteps(Trained::kMixed, {{"--nproc=2", "parallel.zero_stage=2"}});
  ExpectPlainSteps(Trained::kLastBlock, {{"--nproc=2", "parallel.pipeline_stages=2"}});
}

TEST_F(FreezeTest, EachResumeMayChangeTheLayout) {
  Prepare(Trained::kMixed);
  for (const Arguments& layout : std::vector<Arguments>{{"--max_steps=1", "--nproc=3", "parallel.zero_stage=3"},
                                                        {"--max_steps=2", "--nproc=2", "parallel.pipeline_stages=2"},
                                                        {"--max_steps=3", "parallel.offload=disk"},
                                                        {"--max_steps=4", "--nproc=2", "parallel.zero_stage=1"}}) {
    ASSERT_OK(Tune("moved", KeepEveryStep() + Arguments{"validation={every_steps: 1}"} + layout));
  }
  EXPECT_TRUE(StepsRepeatInOneProcess(root / "moved", {2, 3, 4}));
  EXPECT_TRUE(KeepsOnlyFrozenBits("moved"));
}

// In bf16 a GPU reads 16-bit copies of the weights, which validation trades for the EMA's.
TEST_F(FreezeTest, BitwiseGivesTheSameBitsOnAnyRanks) {
  Prepare(Trained::kMixed);
  for (const std::string precision : {"fp32", "bf16"}) {
    std::optional<gpu::HostGpu> host;
    if (precision == "bf16") {
      host.emplace();
      gpu::EnableOnly(gpu::KernelSet().set(gpu::kCopy).set(gpu::kAdamW));
    }
    const Arguments options = {
        "train.precision=" + precision, "train.bitwise=true", "train.global_batch_size=4",
        "train.micro_batch_size=2",     "train.steps=6",      "validation={every_steps: 1 samples: 2}"};
    ASSERT_OK(Tune(precision, options + Arguments{"--max_steps=4"}));
    const std::string moved = precision + "_moved";
    ASSERT_OK(Tune(
        moved, options + Arguments{"--max_steps=2", "--nproc=2", "parallel.zero_stage=3", "parallel.recompute=true"}));
    ASSERT_OK(Tune(moved, options + Arguments{"--max_steps=4", "--nproc=2", "parallel.zero_stage=1"}));
    EXPECT_TRUE(SameBits(SavedState(root / moved), SavedState(root / precision))) << precision;
    EXPECT_TRUE(KeepsOnlyFrozenBits(moved)) << precision;
  }
}

TEST_F(FreezeTest, Fp16KeepsTheFrozenBits) {
  Prepare(Trained::kLastBlock);
  ASSERT_OK(Tune("run", {"--max_steps=6", "train.precision=fp16", "train.global_batch_size=2", "checkpoint="}));
  EXPECT_TRUE(KeepsOnlyFrozenBits("run"));
}

TEST_F(FreezeTest, AGroupWithTheUsualSettingsChangesNoBit) {
  const Arguments options = {"--max_steps=3", "--nproc=2", "parallel.zero_stage=1", "grid.pictures=0"};
  const Arguments group = {R"(optimizer.groups=[{parameters: ["ups.*", "*.bias", "!*.block1.*"]}])"};
  ASSERT_OK(TrainOnThreads(root / "tiny.textproto", root / "plain", options));
  ASSERT_OK(TrainOnThreads(root / "tiny.textproto", root / "grouped", options + group));
  EXPECT_TRUE(SameBits(SavedState(root / "grouped"), SavedState(root / "plain")));
}

class FamilyFreezeTest : public FreezeTest, public testing::WithParamInterface<const char*> {
 protected:
  FamilyFreezeTest() : FreezeTest(GetParam()) {}
};

TEST_P(FamilyFreezeTest, FollowsPlainAutograd) {
  ExpectPlainSteps(Trained::kMixed, {{"--nproc=2", "parallel.zero_stage=3", "parallel.recompute=true",
                                      "parallel.offload=disk", "train.micro_batch_size=3"}});
  ExpectPlainSteps(Trained::kFirstBlock, {{"--nproc=2", "parallel.pipeline_stages=2", "train.micro_batch_size=6"}});
}

INSTANTIATE_TEST_SUITE_P(Each, FamilyFreezeTest, testing::Values("decoder", "prior", "clip", "vae", "dalle", "imagen"),
                         [](const auto& info) { return info.param; });

}  // namespace
}  // namespace dalle2
