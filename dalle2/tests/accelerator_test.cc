// What a GPU would run, on the mock accelerator.

#include "dalle2/config/fields.h"
#include "dalle2/io/npy.h"
#include "dalle2/kernels/dispatch.h"
#include "dalle2/tasks/task_factory.h"
#include "dalle2/testing/files.h"
#include "dalle2/testing/mock_accelerator.h"
#include "dalle2/testing/recording.h"
#include "dalle2/testing/status.h"
#include "dalle2/tests/runs.h"
#include "dalle2/training/stepper.h"
#include "dalle2/training/trainer.h"

namespace dalle2 {
namespace {

TEST(MockTest, RefusesMixedDevicesAndCountsStalls) {
  const at::Tensor x = at::ones({3}, MockAccelerator());
  EXPECT_THROW(x + at::ones({3}), c10::Error);
  const int64_t before = MockAcceleratorStalls();
  const at::Tensor y = x * 2 + ToDevice(at::ones({3}), x.device());
  EXPECT_EQ(MockAcceleratorStalls(), before);
  EXPECT_EQ(y.sum().item<float>(), 9);
  y.cpu().to(x.device());
  y.nonzero();
  EXPECT_EQ(MockAcceleratorStalls(), before + 4);
}

class AcceleratorTest : public testing::TestWithParam<std::pair<const char*, Arguments>> {
 protected:
  void SetUp() override {
    ASSERT_OK(ParseText(TinyConfig(data), "", config));
    ASSERT_OK(ApplyOverrides({"train.steps=7", "log.every_steps=5", "validation.every_steps=0"}, config));
    ASSERT_OK(ApplyOverrides(AsFamily(GetParam().first) + GetParam().second, config));
    for (int shard = 0; shard < 3 && !config.has_encoder(); ++shard) {
      const at::Tensor text = Pattern(absl::StrCat("text", shard), {7, 3, 4});
      Put(data.data() / absl::StrCat("text_emb_", shard, ".npy"),
          EncodeNpy(text.sizes().vec(), {text.data_ptr<float>(), 7 * 3 * 4}));
    }
  }

  const ShardSet data{3, 7};
  Config config;
};

TEST_P(AcceleratorTest, TrainsAndResumesLikeTheCpuAndStallsOnlyToLog) {
  const Path root = NewFolder();
  ASSERT_OK(Train(MakeTask(config, at::kCPU).value(), Job(), {.folder = root / "cpu"}));

  const Job job = {.device = MockAccelerator()};
  std::vector<int64_t> stalls;  // After each step, and before it is logged.
  RunOptions options = {.folder = root / "mock", .max_steps = 6, .stop_requested = [&] {
                          stalls.push_back(MockAcceleratorStalls());
                          return false;
                        }};
  ASSERT_OK(Train(MakeTask(config, job.device).value(), job, options));
  ASSERT_EQ(stalls.size(), 6);
  if (config.parallel().offload() == ParallelConfig::none) {
    EXPECT_EQ(stalls[4] - stalls[1], 0) << "steps 3, 4 and 5";
    EXPECT_EQ(stalls[5] - stalls[4], 1) << "logging step 5, and step 6";
  }
  options.max_steps = 0;
  ASSERT_OK(Train(MakeTask(config, job.device).value(), job, options));

  for (const char* name : {"loss", "grad_norm", "val_loss", "val_loss_ema"}) {
    const double expected = Metric(root / "cpu", name).at(7);
    EXPECT_NEAR(Metric(root / "mock", name).at(7), expected, 1e-4 * expected) << name;
  }
  const TensorMap state = SavedState(root / "mock");
  for (const auto& [name, tensor] : SavedState(root / "cpu"))
    EXPECT_TRUE(Close(state.at(name), tensor, 1e-5, 1)) << name;
}

TEST_P(AcceleratorTest, InfersLikeTheCpuWithNoStall) {
  std::vector<TensorMap> results;
  for (const at::Device device : {at::Device(at::kCPU), MockAccelerator()}) {
    // The reference is the plain form of each layer.
    const IsaLimit limit(device.is_cpu() ? simd::Isa::kNone : simd::Isa::kAvx512);
    const Task task = MakeTask(config, device).value();
    for (const auto& [name, parameter] : task.network.Parameters())
      parameter->value = PatternWeight(name, parameter->shape).to(device);
    const Feed feed = task.open_data("").value();
    const TensorMap host = feed.data->Open({.global_batch = 2}).value()->Next()->tensors;
    const Rng rng = Rng(1, device).ForSamples(0, 2);
    const InferFn infer = [&](const TensorMap& in) { return Infer(task.network, in, rng, {device}); };
    const int64_t before = MockAcceleratorStalls();
    TensorMap batch = feed.encode(ToModelInput(host, device), {device});
    TensorMap& result = results.emplace_back(
        task.predict ? task.predict(batch, rng, infer) : infer(task.objective->Prepare(batch, rng, 1, infer).inputs));
    if (task.draw) {
      result["drawn"] = feed.decode(task.draw(batch, rng, infer));
    }
    if (task.draw && !config.encoder().has_vae()) {
      batch.insert(
          {{"inpaint", batch["image"]}, {"inpaint_keep", ToDevice(Pattern("keep", {2, 1, 8, 8}) > 0, device)}});
      result["inpainted"] = task.draw(batch, rng, infer);
    }
    EXPECT_EQ(MockAcceleratorStalls(), before);
    for (const auto& [name, value] : result) EXPECT_EQ(value.device(), device);
  }
  for (const auto& [name, value] : results[0]) EXPECT_TRUE(Close(results[1].at(name), value, 1e-4)) << name;
}

INSTANTIATE_TEST_SUITE_P(
    Each, AcceleratorTest,
    testing::Values(
        std::pair{"decoder", Arguments{"decoder.sampler.ddim_eta=0.5"}},
        std::pair{
            "decoder",
            Arguments{"train.micro_batch_size=4", "parallel.recompute=true",
                      "decoder.diffusion={timesteps: 5 loss_type: huber p2_loss_weight_gamma: 1 prediction: x_start}",
                      "decoder.sampler={dynamic_thresholding: true cond_scale: 2}",
                      "decoder.unet.memory_efficient=true", "decoder.unet.cond_on_text_encodings=true",
                      "decoder.unet.text_embed_dim=4", "decoder.unet.max_text_len=5",
                      "decoder.unet.cosine_sim_self_attn=true", "decoder.unet.combine_upsample_fmaps=true",
                      "decoder.unet.cross_embed_downsample=true", "decoder.unet.resnet_weight_standardization=true",
                      "decoder.unet.pixel_shuffle_upsample=false"}},
        std::pair{"upsampler", Arguments{}}, std::pair{"prior", Arguments{}},
        std::pair{"prior",
                  Arguments{"prior.condition_on_text_encodings=false", "prior.net.attn_dropout=0",
                            "prior.net.ff_dropout=0", "prior.net.num_timesteps=50", "parallel.recompute=true"}},
        std::pair{"prior", Arguments{"parallel.zero_stage=1", "parallel.offload=cpu", "parallel.bucket_mib=0"}},
        std::pair{"upsampler", Arguments{"parallel.zero_stage=2", "train.bitwise=true", "train.micro_batch_size=3"}},
        std::pair{"decoder", Arguments{"parallel.zero_stage=3", "train.micro_batch_size=4"}},
        std::pair{"clip", Arguments{"parallel.zero_stage=3", "parallel.offload=disk"}}, std::pair{"clip", Arguments{}},
        std::pair{"clip", Arguments{"train.micro_batch_size=4"}}, std::pair{"vae", Arguments{}},
        std::pair{"vae", Arguments{"vae.discrete.straight_through=true", "vae.discrete.reinmax=true",
                                   "vae.discrete.channels=4"}},
        std::pair{"dalle", Arguments{}},
        std::pair{"dalle",
                  Arguments{"dalle.attn_types=sparse,axial_row", "dalle.rotary_emb=false", "parallel.zero_stage=3"}},
        std::pair{"imagen", Arguments{}}, std::pair{"elucidated", Arguments{}}, std::pair{"latent", Arguments{}},
        std::pair{"latent", Arguments{"decoder.upsampler={from_size: 4}", "decoder.unet.lowres_noise_cond=true"}}));

}  // namespace
}  // namespace dalle2
