#include "dalle2/diffusion/samplers.h"

#include <cmath>

#include "dalle2/config/fields.h"
#include "dalle2/diffusion/solvers.h"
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
