#include "dalle2/diffusion/samplers.h"

#include <cmath>

#include "dalle2/config/fields.h"
#include "dalle2/diffusion/solvers.h"
#include "dalle2/model/dit/sampler.h"
#include "dalle2/testing/status.h"

namespace dalle2 {
namespace {

// For Gaussian data the ideal denoiser is linear, and the probability flow from noise to data only scales x, by the
// ratio of the levels' standard deviations.
constexpr double kVariance = 0.25;

double Deviation(const Scales& scales) {
  return std::sqrt(scales.alpha * scales.alpha * kVariance + scales.sigma * scales.sigma);
}

struct Errors {
  double halfway;
  double end;
};

// Samples with the ideal denoiser, which answers as the schedule's parameterization asks.
Errors ErrorsOnGaussian(const Sampler& sampler) {
  const at::Tensor start = at::ones({1, 1, 1, 1});
  const double per_deviation = sampler.start_scale / Deviation(sampler.grid[0].scales);
  Errors errors = {};
  size_t call = 0;
  const Denoiser ideal = [&](const at::Tensor& input, const at::Tensor& time, const at::Tensor&) {
    const GridPoint& point = sampler.grid.at(call);
    const NoiseLevel level = sampler.level(point.time, start);
    EXPECT_TRUE(at::equal(time, level.condition));
    const at::Tensor x = input / level.NetworkInput(start);
    if (call++ == sampler.grid.size() / 2)
      errors.halfway = std::abs(x.item<double>() - per_deviation * Deviation(point.scales));
    const double variance = std::pow(Deviation(point.scales), 2);
    return level.Target(x * point.scales.alpha * kVariance / variance, x * point.scales.sigma / variance);
  };
  errors.end = std::abs(SampleLoop(sampler, ideal, start, nullptr).item<double>() - per_deviation * Deviation({}));
  return errors;
}

template <typename Message>
Message Parsed(const std::string& text) {
  Message message;
  EXPECT_OK(ParseText(text, "", message));
  return message;
}

TEST(SamplerTest, DpmSolverIsOfSecondOrderOnTimesteps) {
  const auto diffusion = Parsed<DiffusionConfig>("prediction: x_start learned_variance: false beta_schedule: linear");
  const DiffusionProcess process = DiffusionProcess::Create(diffusion, at::kCPU).value();
  for (const bool prior : {false, true}) {
    const auto errors = [&](int steps, bool second_order) {
      const std::string text = absl::StrCat("solver: dpm_solver steps: ", steps);
      Sampler sampler = prior ? PriorSampler(Parsed<PriorSamplerConfig>(text), process, 1)
                              : DecoderSampler(Parsed<SamplerConfig>(text), process);
      if (!second_order) sampler.solver = std::bind_front(Ddim, 0);
      return ErrorsOnGaussian(sampler);
    };
    EXPECT_NEAR(errors(10, false).halfway / errors(20, false).halfway, 2, 0.5);
    EXPECT_NEAR(errors(10, true).halfway / errors(20, true).halfway, 4, 1);
    EXPECT_LT(errors(25, true).end, errors(50, false).end);
  }
}

TEST(FlowTest, EverySolverFollowsTheProbabilityFlow) {
  const DiffusionProcess process =
      DiffusionProcess::Create(Parsed<DiffusionConfig>("prediction: flow flow_shift: 2"), at::kCPU).value();
  const auto schedule = Parsed<ContinuousConfig>("pred_objective: flow flow_shift: 2");
  for (const char* solver : {"ddim", "dpm_solver"}) {
    const std::string text = absl::StrCat("steps: 200 solver: ", solver);
    EXPECT_LT(ErrorsOnGaussian(DecoderSampler(Parsed<SamplerConfig>(text), process)).end, 0.01) << solver;
    EXPECT_LT(ErrorsOnGaussian(ImagenSampler(Parsed<ImagenSamplerConfig>(text), schedule)).end, 0.01) << solver;
    EXPECT_LT(ErrorsOnGaussian(DitSampler(Parsed<DitSamplerConfig>(text), process, false)).end, 0.01) << solver;
  }
}

TEST(FlowTest, ThePosteriorGivesTheLevelBefore) {
  const DiffusionProcess process =
      DiffusionProcess::Create(Parsed<DiffusionConfig>("prediction: flow timesteps: 10"), at::kCPU).value();
  const at::Tensor t = at::arange(10);
  const at::Tensor one = at::ones({10, 1});
  const at::Tensor sigma = (t.unsqueeze(1) + 1) / 10.0;
  // The mean is linear in x_0 and in the noise, so each is followed alone.
  EXPECT_TRUE(at::allclose(process.Posterior(one, 1 - sigma, t).mean, 1.1 - sigma, 1e-5, 1e-6));
  const auto [kept, log_variance] = process.Posterior(0 * one, sigma, t);
  EXPECT_TRUE(at::allclose(kept.square() + log_variance.exp(), (sigma - 0.1).square(), 1e-5, 1e-6));
}

TEST(RecipeTest, MinSnrWeightsTheErrorOfTheImageAlikeForEachPrediction) {
  for (const char* prediction : {"noise", "x_start", "v", "flow"}) {
    const auto config = Parsed<DiffusionConfig>(absl::StrCat("min_snr_gamma: 5 prediction: ", prediction));
    const DiffusionProcess process = DiffusionProcess::Create(config, at::kCPU).value();
    const at::Tensor t = at::arange(20, 990, 97);
    const at::Tensor zero = at::zeros({t.size(0), 1});
    const NoiseLevel level = process.Level(t, zero);
    const at::Tensor error_of_x0 = level.EstimateX0(zero, zero + 1).square().flatten();
    const at::Tensor snr = (level.alpha / level.sigma).square().flatten();
    EXPECT_TRUE(at::allclose(process.LossWeight(t), snr.clamp_max(5) * error_of_x0, 1e-4)) << prediction;
  }
}

TEST(RecipeTest, TheLogitsOfLogitNormalTimestepsAreNormal) {
  const auto config = Parsed<DiffusionConfig>("logit_normal {mean: 0.5 std: 0.8}");
  const at::Tensor t = DiffusionProcess::Create(config, at::kCPU)->SampleTimesteps(Rng(1).ForSamples(0, 20000));
  const at::Tensor logits = ((t + 0.5) / 1000).logit();
  EXPECT_NEAR(logits.mean().item<double>(), 0.5, 0.02);
  EXPECT_NEAR(logits.std().item<double>(), 0.8, 0.02);
}

// The ends of Stable Diffusion's sigmas, as k-diffusion lists them.
TEST(ScheduleTest, QuadraticBetweenGivenEndsIsStableDiffusions) {
  const auto config = Parsed<DiffusionConfig>("beta_schedule: quadratic beta_start: 0.00085 beta_end: 0.012");
  const at::Tensor ends = at::tensor({0, 999}, at::kLong);
  const NoiseLevel level = DiffusionProcess::Create(config, at::kCPU)->Level(ends, at::zeros({2, 1}));
  EXPECT_TRUE(at::allclose((level.sigma / level.alpha).flatten(), at::tensor({0.0292F, 14.6146F}), 0, 1e-4));
}

TEST(RecipeTest, RefusesKeysThatWouldHaveNoEffect) {
  for (const char* text : {"prediction: flow beta_schedule: linear", "prediction: flow learned_variance: true",
                           "flow_shift: 3", "beta_end: 0.01"})
    EXPECT_FALSE(DiffusionProcess::Create(Parsed<DiffusionConfig>(text), at::kCPU).ok()) << text;
}

TEST(SamplerTest, ImagensDdimAndDpmSolverFollowTheProbabilityFlow) {
  for (const bool elucidated : {false, true}) {
    const auto error = [&](const char* solver, int steps) {
      const auto config = Parsed<ImagenSamplerConfig>(absl::StrCat("solver: ", solver, " steps: ", steps));
      return ErrorsOnGaussian(elucidated ? ImagenSampler(config, ElucidatedConfig())
                                         : ImagenSampler(config, Parsed<ContinuousConfig>("pred_objective: v")))
          .end;
    };
    // The result should be 0.5. DDIM is of first order.
    EXPECT_NEAR(error("ddim", 40) / error("ddim", 80), 2, 0.2) << elucidated;
    EXPECT_LT(error("ddim", 80), 0.02) << elucidated;
    EXPECT_LT(error("dpm_solver", 40), error("ddim", 80) / 2) << elucidated;
  }
}

// Kingma et al.'s ancestral step is DDIM with eta = 1, written in another way.
TEST(SamplerTest, ImagensDdimWithEtaOneIsItsAncestralSampler) {
  const auto schedule = Parsed<ContinuousConfig>("pred_objective: x_start noise_schedule: linear");
  const at::Tensor start = at::linspace(-1, 1, 4).view({1, 1, 2, 2});
  const Denoiser denoiser = [](const at::Tensor& x, const at::Tensor&, const at::Tensor&) { return x.sin() / 2; };
  const NoiseSource noise = [&](std::string_view, int64_t index) { return (start + index).cos(); };
  const auto sample = [&](const char* text) {
    return SampleLoop(ImagenSampler(Parsed<ImagenSamplerConfig>(text), schedule), denoiser, start, noise);
  };
  // The ancestral sampler ends at time 0, where sigma is 0.01, and DDIM at the data.
  EXPECT_TRUE(at::allclose(sample("solver: ddim ddim_eta: 1 steps: 5"), sample("steps: 5"), 0, 1e-3));
  EXPECT_FALSE(at::allclose(sample("solver: ddim steps: 5"), sample("steps: 5"), 0, 1e-2));
}

}  // namespace

}  // namespace dalle2
