#include "dalle2/diffusion/sampler.h"

#include <cmath>

#include "dalle2/config/fields.h"
#include "dalle2/testing/recording.h"
#include "dalle2/testing/status.h"

namespace dalle2 {
namespace {

// For Gaussian data the ideal denoiser is linear, and the flow from noise to data only scales.
TEST(SamplerTest, DpmSolverIsOfSecondOrder) {
  constexpr double kVariance = 0.25;
  DiffusionConfig diffusion;
  ASSERT_OK(ParseText("prediction: x_start learned_variance: false beta_schedule: linear", "", diffusion));
  const DiffusionProcess process = DiffusionProcess::Create(diffusion, at::kCPU).value();
  const auto spread = [&](int64_t t) { return process.alpha_bar(t) * kVariance + 1 - process.alpha_bar(t); };
  double halfway = 0;
  const Denoiser ideal = [&](const at::Tensor& x, const at::Tensor& time, const at::Tensor&) {
    const auto t = time[0].item<int64_t>();
    if (t == 499) halfway = x.item<double>();
    return x * std::sqrt(process.alpha_bar(t)) * kVariance / spread(t);
  };
  const auto error = [&](int steps, bool second_order) {
    SamplerConfig config;
    config.set_solver(SamplerConfig::dpm_solver);
    config.set_steps(steps);
    Sampler sampler = PictureSampler(config, 1000);
    sampler.second_order = second_order;
    const auto end = Denoise(process, sampler, ideal, at::ones({1, 1}), nullptr).item<double>();
    return std::pair(std::abs(halfway - std::sqrt(spread(499) / spread(999))),
                     std::abs(end - std::sqrt(kVariance / spread(999))));
  };
  EXPECT_NEAR(error(10, false).first / error(20, false).first, 2, 0.5);
  EXPECT_NEAR(error(10, true).first / error(20, true).first, 4, 1);
  EXPECT_LT(error(25, true).second, error(50, false).second);
}

}  // namespace
}  // namespace dalle2
