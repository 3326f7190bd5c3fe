#include "absl/strings/str_cat.h"
#include "dalle2/optim/adamw.h"
#include "dalle2/optim/ema.h"
#include "dalle2/optim/loss_scaler.h"
#include "dalle2/testing/recording.h"
#include "gtest/gtest.h"

namespace dalle2 {
namespace {

at::Tensor Scalar(double value) { return at::full({}, value); }
at::Tensor Padded(const at::Tensor& values) {
  return at::constant_pad_nd(values.flatten(), {0, 1024 - values.numel()});
}
at::Tensor Joined(const Tensors& buffers) { return at::cat({buffers[0].slice(0, 0, 20), buffers[1].slice(0, 0, 4)}); }

// Between the recorded steps come steps that are not finite. They must leave no trace.
TEST(OptimTest, FollowsTheOriginalTrainerAndSkipsWhatIsNotFinite) {
  Config config;
  const TensorMap expected = LoadRecording("dalle2/optim/testdata/adamw_ema.safetensors", config).tensors;
  const Tensors weights = {Padded(PatternWeight("weight", {4, 5})), Padded(PatternWeight("bias", {4}))};
  const Tensors gradients = {at::zeros({1024}), at::zeros({1024})};
  const Tensors averages = {weights[0].clone(), weights[1].clone()};
  const std::vector<AdamW::Slice> slices = {{weights[0], gradients[0], at::zeros({1024}), at::zeros({1024}), true},
                                            {weights[1], gradients[1], at::zeros({1024}), at::zeros({1024}), false}};
  AdamW optimizer(config.optimizer(), at::kCPU);
  const at::Tensor scale = Scalar(256);
  for (int64_t step = 1; step <= 40; ++step) {
    const double lr = LearningRate(config.optimizer(), step);
    const auto take_step = [&](double loss) {
      AdamW::Decision decision = optimizer.Decide(at::cat(gradients).norm(), Scalar(loss), scale);
      optimizer.Update(slices, lr, decision);
      for (int i = 0; i < 2 && EmaMovesAt(config.ema(), step); ++i)
        UpdateEma(config.ema(), step, decision.skipped, weights[i], averages[i]);
      return decision;
    };
    gradients[0].fill_(step % 2 == 0 ? INFINITY : 1);
    ASSERT_EQ(take_step(step % 2 == 0 ? 1 : NAN).skipped.item<float>(), 1);

    gradients[0].copy_(Padded(Pattern(absl::StrCat("weight.", step), {20})) * (0.5 + step % 3) * scale);
    gradients[1].copy_(Padded(Pattern(absl::StrCat("bias.", step), {4})) * (0.5 + step % 3) * scale);
    const AdamW::Decision outcome = take_step(1);
    ASSERT_TRUE(Close(Scalar(lr), expected.at("lr")[step - 1], 1e-6)) << step;
    ASSERT_TRUE(Close(outcome.grad_norm, expected.at("grad_norm")[step - 1], 1e-6)) << step;
    ASSERT_TRUE(Close(Joined(weights), expected.at("weights")[step - 1], 1e-6)) << step;
    ASSERT_TRUE(Close(Joined(averages), expected.at("ema")[step - 1], 1e-6)) << step;
  }
}

TEST(OptimTest, TheRateStaysAtItsFloor) {
  OptimizerConfig config;
  config.set_cosine_decay_steps(10);
  config.set_min_lr(1e-5);
  EXPECT_DOUBLE_EQ(LearningRate(config, 6), 5.5e-5);
  EXPECT_DOUBLE_EQ(LearningRate(config, 16), 1e-5);
}

TEST(OptimTest, TheLossScaleFollowsLibTorchsOwn) {
  LossScaler scaler(true, at::kCPU);
  at::Tensor scale = Scalar(65536);
  at::Tensor tracker = at::zeros({}, at::kInt);
  for (int step = 0; step < 4500; ++step) {
    const at::Tensor skipped = Scalar(step == 3 || step == 4 || step == 2100 ? 1 : 0);
    scaler.Update(skipped);
    at::_amp_update_scale_(scale, tracker, skipped, 2, 0.5, 2000);
    ASSERT_EQ(scaler.scale().item<float>(), scale.item<float>()) << step;
    if (step == 4 || step == 5) EXPECT_EQ(scaler.skipped_in_a_row().item<float>(), step == 4 ? 2 : 0);
  }
}

}  // namespace
}  // namespace dalle2
