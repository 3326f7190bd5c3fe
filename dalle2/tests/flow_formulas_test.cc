// Flow matching, min-SNR and logit-normal times in the decoder, the prior and Imagen, against their formulas. Closed
// forms stand in for the networks.

#include "dalle2/config/fields.h"
#include "dalle2/families/make_task.h"
#include "dalle2/families/python_format.h"
#include "dalle2/families/registry.h"
#include "dalle2/testing/recording.h"
#include "dalle2/testing/status.h"

namespace dalle2 {
namespace {

using ::testing::HasSubstr;

constexpr double kDeviation = 0.2;

// With `diffusion` as its section of that name. Flow matching is "FLOW".
Config ConfigOf(const std::string& family, std::string diffusion, const std::string& sampler = "") {
  const std::string flow = family == "imagen" ? "pred_objective: flow min_snr_loss_weight: false" : "prediction: flow";
  if (diffusion.starts_with("FLOW")) diffusion.replace(0, 4, flow);
  std::string model = "unet {dim: 8 dim_mults: 1}";
  std::string sampling = sampler;
  if (family == "imagen") {
    model = "unet {dim: 8 dim_mults: 1 cond_on_text: false}";
    sampling += " dynamic_thresholding: false";
  }
  if (family == "prior") {
    model = "net {dim: 192 depth: 1} image_embed_scale: 1 normalize_embeds: false condition_on_text_encodings: false";
    sampling += " best_of: 1";
  }
  Config config;
  const std::string text = absl::StrCat(family, " {", model, " diffusion {", diffusion, "} sampler {", sampling, "}} ",
                                        "data {url: 'none' image_size: 8} train {global_batch_size: 1 steps: 1}");
  CHECK_EQ(ParseText(text, "", config), absl::OkStatus());
  return config;
}

class FlowFormulaTest : public testing::TestWithParam<std::string> {
 protected:
  bool IsPrior() const { return GetParam() == "prior"; }

  // What the model diffuses, as [samples, 192].
  at::Tensor Data(const at::Tensor& result) const { return IsPrior() ? result : result.flatten(1) * 2 - 1; }

  TensorMap BatchOf(const at::Tensor& x0) const {
    if (IsPrior()) return {{"image_embed", x0}, {"text_embed", at::ones_like(x0)}};
    return {{"image", (x0.view({-1, 3, 8, 8}) + 1) / 2}};
  }

  // The noise's share that the network is told, without a shift: by a timestep, or for Imagen by the log of the SNR.
  at::Tensor SigmaOf(const TensorMap& inputs) const {
    const at::Tensor time = inputs.at("time").to(at::kFloat).unsqueeze(1);
    return GetParam() == "imagen" ? (-time / 2).sigmoid() : (time + 1) / 1000;
  }

  // E[noise - x_0 | x_t] for Gaussian data.
  at::Tensor Velocity(const at::Tensor& x, const at::Tensor& sigma) const {
    const at::Tensor signal = (1 - sigma) * kDeviation * kDeviation;
    return (sigma - signal) / ((1 - sigma) * signal + sigma.square()) * x;
  }

  at::Tensor Generate(const std::string& sampler, const TensorMap& batch, const SampleOptions& options = {}) const {
    const Generator generator =
        MakeFamily(ConfigOf(GetParam(), "FLOW", sampler))->MakeGenerator(at::kCPU, options).value();
    const InferFn ideal = [&](const TensorMap& inputs) {
      const at::Tensor& noisy = inputs.at("noisy");
      return TensorMap{{"output", Velocity(noisy.flatten(1), SigmaOf(inputs)).view_as(noisy)}};
    };
    return Data(generator.generate(batch, Rng(2).ForSamples(0, batch.begin()->second.size(0)), ideal));
  }
};

TEST_P(FlowFormulaTest, TheLossIsTheErrorOfTheVelocityAtLogitNormalTimes) {
  ASSERT_OK_AND_ASSIGN(const Task task, MakeTask(ConfigOf(GetParam(), "FLOW logit_normal {mean: 0.5}"), at::kCPU));
  const at::Tensor x0 = Pattern("x0", {2000, 192}) * 0.5;
  const Objective::Example example = task.objective->Prepare(BatchOf(x0), Rng(1).ForSamples(0, 2000), 1, nullptr);
  const at::Tensor sigma = SigmaOf(example.inputs);
  EXPECT_NEAR(sigma.logit(1e-4).mean().item<double>(), 0.5, 0.08);
  EXPECT_NEAR(sigma.logit(1e-4).std().item<double>(), 1, 0.08);
  const at::Tensor& noisy = example.inputs.at("noisy");
  const at::Tensor noise = (noisy.flatten(1) - (1 - sigma) * x0) / sigma;
  EXPECT_NEAR(noise.std().item<double>(), 1, 0.01);
  const at::Tensor off_by_two = (noise - x0 + 2).view_as(noisy);
  EXPECT_TRUE(Close(task.objective->Loss({{"output", off_by_two}}, example.targets), at::full({2000}, 4.0), 1e-4));
}

// Imagen's weights are compared with imagen-pytorch's.
class MinSnrTest : public FlowFormulaTest {};

TEST_P(MinSnrTest, WeightsTheNoisesErrorAsDiffusersDoes) {
  const Config config =
      ConfigOf(GetParam(), "prediction: noise learned_variance: false beta_schedule: linear min_snr_gamma: 5");
  ASSERT_OK_AND_ASSIGN(const Task task, MakeTask(config, at::kCPU));
  const Objective::Example example =
      task.objective->Prepare(BatchOf(at::zeros({64, 192})), Rng(1).ForSamples(0, 64), 1, nullptr);
  const at::Tensor alpha_bar =
      (1 - at::linspace(1e-4, 0.02, 1000, at::kDouble)).cumprod(0).index_select(0, example.inputs.at("time"));
  const at::Tensor snr = alpha_bar / (1 - alpha_bar);
  const at::Tensor loss = task.objective->Loss({{"output", example.targets.at("noise") + 1}}, example.targets);
  EXPECT_TRUE(Close(loss, (snr.clamp_max(5) / snr).to(at::kFloat), 1e-5));
}

TEST_P(FlowFormulaTest, DdimIsEulersMethodFromPureNoise) {
  at::Tensor x = Pattern("start", {2, 192});
  TensorMap batch = BatchOf(x);
  batch["init_noise"] = IsPrior() ? x.unsqueeze(1) : x.view({2, 3, 8, 8});
  for (int step = 5; step > 0; --step) x = x - Velocity(x, at::full({2, 1}, step / 5.0)) / 5;
  // Imagen starts 1e-4 short of pure noise.
  EXPECT_TRUE(Close(Generate("solver: ddim steps: 5 ddim_eta: 0", batch), x, GetParam() == "imagen" ? 1e-3 : 1e-5));
}

TEST_P(FlowFormulaTest, EverySamplerGivesTheDatasDeviation) {
  const TensorMap batch = BatchOf(at::zeros({32, 192}));
  for (const char* sampler : {"", "solver: dpm_solver steps: 50", "solver: ddim steps: 500 ddim_eta: 1"})
    EXPECT_NEAR(Generate(sampler, batch).std().item<double>(), kDeviation, 0.01) << sampler;
}

class FlowInpaintingTest : public FlowFormulaTest {};

TEST_P(FlowInpaintingTest, KeepsWhatIsKnownAndTheNoiseOfTheRest) {
  TensorMap batch = BatchOf(at::zeros({64, 192}));
  batch["inpaint_image"] = at::full({64, 3, 8, 8}, 0.75);
  batch["inpaint_keep"] = (at::arange(8) < 4).expand({64, 1, 8, 8});
  const at::Tensor images = Generate("solver: ddim steps: 250", batch, {.inpaint_repeats = 3}).view({64, 3, 8, 8});
  EXPECT_TRUE(Close(images.slice(3, 0, 4), at::full({64, 3, 8, 4}, 0.5), 1e-6));
  // The pixels are independent, so going back and forth must leave the others' distribution as it is.
  EXPECT_NEAR(images.slice(3, 4).std().item<double>(), kDeviation, 0.015);
}

TEST_P(FlowFormulaTest, AnExportRefusesFlowAndWarnsOfItsTimes) {
  ASSERT_OK_AND_ASSIGN(const Task task, MakeTask(ConfigOf(GetParam(), "FLOW logit_normal {}"), at::kCPU));
  ASSERT_OK_AND_ASSIGN(const ExportPlan plan, MakeFamily(task.config)->Python().PlanExport({.stages = {task.config}}));
  EXPECT_THAT(plan.obstacles, testing::Contains(HasSubstr("Python has no flow matching")));
  EXPECT_THAT(plan.warnings, testing::Contains(HasSubstr("logit_normal")));
}

INSTANTIATE_TEST_SUITE_P(Families, FlowFormulaTest, testing::Values("decoder", "prior", "imagen"));
INSTANTIATE_TEST_SUITE_P(Families, MinSnrTest, testing::Values("decoder", "prior"));
INSTANTIATE_TEST_SUITE_P(Families, FlowInpaintingTest, testing::Values("decoder", "imagen"));

}  // namespace
}  // namespace dalle2
