// What a GPU would run, on the mock accelerator.

#include "dalle2/config/fields.h"
#include "dalle2/data/batch.h"
#include "dalle2/encoders/blank_encoders.h"
#include "dalle2/families/make_task.h"
#include "dalle2/io/formats/npy.h"
#include "dalle2/kernels/attention.h"
#include "dalle2/kernels/dispatch.h"
#include "dalle2/kernels/pixel_shuffle.h"
#include "dalle2/meta/meta_gpu.h"
#include "dalle2/testing/files.h"
#include "dalle2/testing/mock_accelerator.h"
#include "dalle2/testing/recording.h"
#include "dalle2/testing/status.h"
#include "dalle2/tests/runs.h"
#include "dalle2/tests/same_step.h"
#include "dalle2/training/memory_estimate.h"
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

TEST(MockTest, ACopyToTheHostHasArrivedWhenToDeviceReturns) {
  const at::Tensor x = at::ones({3}, MockAccelerator());
  EXPECT_EQ(at::empty({3}).copy_(x, /*non_blocking=*/true).sum().item<float>(), 0);
  EXPECT_EQ(ToDevice(x, at::kCPU).sum().item<float>(), 3);
}

// Compares a function on the accelerator with a reference on the CPU: its result, and its gradient for each input.
void ExpectSameOnDevice(const std::function<at::Tensor(const Tensors&)>& function,
                        const std::function<at::Tensor(const Tensors&)>& reference, const Tensors& inputs) {
  std::vector<Tensors> found;
  for (const at::Device device : {MockAccelerator(), at::Device(at::kCPU)}) {
    Tensors leaves;
    for (const at::Tensor& input : inputs) leaves.push_back(input.detach().to(device).requires_grad_());
    const at::Tensor result = device.is_cpu() ? reference(leaves) : function(leaves);
    found.push_back(torch::autograd::grad({result}, leaves, {Pattern("gradient", result.sizes()).to(device)}));
    found.back().push_back(result.detach());
  }
  for (size_t i = 0; i < found[0].size(); ++i) EXPECT_TRUE(Close(found[0][i].cpu(), found[1][i], 1e-5)) << i;
}

TEST(GpuFormTest, PixelShuffleIsPyTorchsAndStaysChannelsLast) {
  const at::Tensor x = Pattern("x", {2, 12, 4, 6}).contiguous(at::MemoryFormat::ChannelsLast);
  ExpectSameOnDevice([](const Tensors& in) { return PixelShuffle(in[0]); },
                     [](const Tensors& in) { return at::pixel_shuffle(in[0], 2); }, {x});
  ExpectSameOnDevice([](const Tensors& in) { return PixelUnshuffle(in[0]); },
                     [](const Tensors& in) { return at::pixel_unshuffle(in[0], 2); }, {x});
  EXPECT_TRUE(PixelShuffle(x.to(MockAccelerator())).is_contiguous(at::MemoryFormat::ChannelsLast));
  EXPECT_TRUE(PixelUnshuffle(x.to(MockAccelerator())).is_contiguous(at::MemoryFormat::ChannelsLast));
}

TEST(GpuFormTest, AttentionWithOneKeyHead) {
  ExpectSameOnDevice(
      [](const Tensors& in) { return Attention(in[0], in[1], in[2], 0.3); },
      [](const Tensors& in) { return at::matmul((at::matmul(in[0], in[1].mT()) * 0.3).softmax(3), in[2]); },
      {Pattern("q", {2, 3, 5, 4}), Pattern("k", {2, 1, 6, 4}), Pattern("v", {2, 1, 6, 4})});
}

TEST(GpuFormTest, AttentionToProjectedKeys) {
  const auto head_by_head = [](const Tensors& in) {
    const auto heads = [](const at::Tensor& x) { return x.unflatten(1, {3, -1}); };
    return at::matmul(at::matmul(in[0].unsqueeze(1), heads(in[1]).mT()).softmax(3), heads(in[2])).sum(1);
  };
  ExpectSameOnDevice([](const Tensors& in) { return AttendToProjected(in[0], in[1], in[2], 3); }, head_by_head,
                     {Pattern("x", {2, 7, 4}), Pattern("keys", {2, 15, 4}), Pattern("values", {2, 15, 4})});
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
  ASSERT_OK(ApplyOverrides({"checkpoint.every_steps=6"}, config));
  const Job job = {.device = MockAccelerator()};
  std::vector<int64_t> stalls;  // Before each step, and after the last.
  const auto count_stalls = [&] {
    stalls.push_back(MockAcceleratorStalls());
    return false;
  };
  ASSERT_OK(
      Train(MakeTask(config, job.device).value(), job, {.folder = root / "mock", .stop_requested = count_stalls}));
  ASSERT_GE(stalls.size(), 7);
  if (config.parallel().offload() == ParallelConfig::none) {
    EXPECT_EQ(stalls[4] - stalls[1], 0) << "steps 2, 3 and 4";
    EXPECT_EQ(stalls[5] - stalls[4], 1) << "step 5, and logging it";
  } else {
    const auto blocks = std::ssize(MakeTask(config, job.device)->network.blocks());
    EXPECT_LE(stalls[2] - stalls[1], 1 + blocks) << "the decision, and each bucket's gradients";
  }

  CopyRun(root / "mock", root / "resumed", 6);
  ASSERT_OK(ApplyOverrides({"grid.pictures=0"}, config));
  ASSERT_OK(Train(MakeTask(config, job.device).value(), job, {.folder = root / "resumed"}));
  EXPECT_TRUE(SameBits(SavedState(root / "resumed"), SavedState(root / "mock")));

  // The CPU repeats the first step, and the last.
  ASSERT_OK(ApplyOverrides({"log.every_steps=1"}, config));
  ASSERT_OK(Train(MakeTask(config, at::kCPU).value(), Job(), {.folder = root / "cpu_first", .max_steps = 1}));
  ASSERT_OK(Train(MakeTask(config, job.device).value(), job, {.folder = root / "mock_first", .max_steps = 1}));
  for (const char* name : {"loss", "grad_norm"}) {
    const double expected = Metric(root / "cpu_first", name).at(1);
    EXPECT_NEAR(Metric(root / "mock_first", name).at(1), expected, 1e-4 * expected) << name;
  }
  CopyRun(root / "mock", root / "cpu", 6);
  ASSERT_OK(Train(MakeTask(config, at::kCPU).value(), Job(), {.folder = root / "cpu"}));
  EXPECT_TRUE(SameStep(root / "mock", root / "cpu", 7, /*metric_tolerance=*/1e-4));
}

TEST_P(AcceleratorTest, InfersLikeTheCpuWithNoStall) {
  std::vector<TensorMap> results;
  Tensors cpu_calls;
  Tensors mock_calls;
  for (const at::Device device : {at::Device(at::kCPU), MockAccelerator()}) {
    // The reference is the plain form of each layer.
    const IsaLimit limit(device.is_cpu() ? simd::Isa::kNone : simd::Isa::kAvx512);
    const Task task = MakeTask(config, device).value();
    for (const auto& [name, parameter] : task.network.Parameters())
      parameter->value = PatternWeight(name, parameter->shape).to(device);
    const TrainingData training_data = task.open_data(task.config.data(), "", *GroupOfOne()).value();
    const TensorMap host = training_data.data->Open({.global_batch = 2}).value()->Next()->tensors;
    const Rng rng = Rng(1, device).ForSamples(0, 2);
    // A step of Heun's method multiplies a rounding error by up to 900. So each call of the network is compared alone,
    // and the accelerator's sampler goes on with the CPU's prediction.
    const InferFn infer = [&](const TensorMap& in) {
      TensorMap outputs = Infer(task.network, in, rng, {device});
      if (!outputs.contains("output")) return outputs;
      Tensors& calls = device.is_cpu() ? cpu_calls : mock_calls;
      calls.push_back(outputs["output"].clone());
      outputs["output"] = ToDevice(cpu_calls.at(calls.size() - 1).clone(), device);
      return outputs;
    };
    const int64_t before = MockAcceleratorStalls();
    TensorMap batch = training_data.encode(ToModelInput(host, device), {device});
    TensorMap& result = results.emplace_back(
        task.predict ? task.predict(batch, rng, infer) : infer(task.objective->Prepare(batch, rng, 1, infer).inputs));
    if (task.generate) {
      result["drawn"] = training_data.decode(task.generate(batch, rng, infer));
    }
    if (task.generate && !config.encoder().has_vae()) {
      batch.insert({{keys::kInpaintImage, batch["image"]},
                    {"inpaint_keep", ToDevice(Pattern("keep", {2, 1, 8, 8}) > 0, device)}});
      result["inpainted"] = task.generate(batch, rng, infer);
    }
    EXPECT_EQ(MockAcceleratorStalls(), before);
    for (const auto& [name, value] : result) EXPECT_EQ(value.device(), device);
  }
  ASSERT_EQ(mock_calls.size(), cpu_calls.size());
  for (size_t i = 0; i < cpu_calls.size(); ++i) EXPECT_TRUE(Close(mock_calls[i], cpu_calls[i], 1e-4)) << "call " << i;
  for (const auto& [name, value] : results[0]) EXPECT_TRUE(Close(results[1].at(name), value, 1e-4)) << name;
}

TEST_P(AcceleratorTest, RunsOnTheMetaGpuWhereMemoryDoesNotGrowWithTheMicroBatches) {
  std::vector<int64_t> reserved;
  for (const int micro_batches : {2, 8}) {
    ASSERT_OK(
        ApplyOverrides({"train.micro_batch_size=256", absl::StrCat("train.global_batch_size=", 256 * micro_batches),
                        "train.bitwise=false", "parallel.offload=none"},
                       config));
    const MetaMemory memory;
    const Job job = {.device = MetaGpu(), .precision = at::kBFloat16};
    const Task task = MakeTask(config, job.device).value();
    const std::unique_ptr<Stepper> stepper = Stepper::Create(task, job, TrainingData().encode, "").value();
    stepper->Initialize();
    stepper->Step(1, task.blank_batch(config.train().global_batch_size()), 1);
    reserved.push_back(memory.allocator().reserved_bytes());
    if (task.objective->couples_samples()) break;  // Its loss has a logit for each pair of samples.
  }
  EXPECT_LE(reserved.back(), reserved.front() + (2 << 20));
  // That also validates and samples, and in a pipeline.
  ASSERT_OK(ApplyOverrides({"parallel.pipeline_stages=2", "parallel.zero_stage=1"}, config));
  const Task task = MakeTask(config, at::kCPU).value();
  const GpuMemoryEstimator estimator(task, 4, BlankEncoders::Of(task.config, {}).make);
  EXPECT_GT(estimator.Of(task.config).activations, 0);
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
        std::pair{"aligned", Arguments{}}, std::pair{"upsampler", Arguments{}}, std::pair{"prior", Arguments{}},
        std::pair{"prior",
                  Arguments{"prior.condition_on_text_encodings=false", "prior.net.attn_dropout=0",
                            "prior.net.ff_dropout=0", "prior.net.num_timesteps=50", "parallel.recompute=true"}},
        // The options of DALLE2-pytorch's old versions.
        std::pair{"upsampler",
                  Arguments{"decoder.upsampler.cubic=true", "decoder.unet.strided_downsample=true",
                            "decoder.unet.transposed_upsample=true", "decoder.unet.pixel_shuffle_upsample=false",
                            "decoder.unet.lowres_to_last_layer=false", "decoder.unet.linear_attn_values=unscaled",
                            "decoder.unet.stable_norms=true", "decoder.sampler.ddim_previous_alphas=true",
                            "decoder.sampler.ddim_unclipped_noise=true"}},
        std::pair{"prior",
                  Arguments{"prior.net.mask_text=true", "prior.image_cond_drop_prob=0", "prior.net.cosine_sim=false",
                            "prior.net.position_bias_scale=128", "prior.net.stable_norms=all",
                            "prior.net.self_cond_token=as_query", "parallel.recompute=true"}},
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
        std::pair{"dit", Arguments{}},
        std::pair{"dit",
                  Arguments{"dit.diffusion={learned_variance: true min_snr_gamma: 5}", "parallel.recompute=true"}},
        std::pair{"latent", Arguments{"decoder.upsampler={from_size: 4}", "decoder.unet.lowres_noise_cond=true"}}));

}  // namespace
}  // namespace dalle2
