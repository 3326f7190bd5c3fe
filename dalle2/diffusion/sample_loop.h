// The one sampling loop of all diffusion models. It walks down a grid of noise levels, and a solver takes each step.
//
//   const Denoiser denoiser = GuidedDenoiser(network, conditions, dropped_conditions, cond_scale, self_cond);
//   x0 = SampleLoop(DecoderSampler(config, process), denoiser, start, noise);
//
// samplers.h makes the Sampler that a config asks for, and solvers.h has the solvers.
#pragma once

#include <functional>
#include <string_view>
#include <vector>

#include "dalle2/base/torch.h"
#include "dalle2/diffusion/noise_level.h"
#include "dalle2/diffusion/sample_options.h"

namespace dalle2 {

// The network's output for its input at the level that `time` names. `last_x0` is the previous estimate of x_0, and
// zeros at first.
using Denoiser = std::function<at::Tensor(const at::Tensor& input, const at::Tensor& time, const at::Tensor& last_x0)>;

// Fresh noise. Each purpose and index is asked for once at most.
using NoiseSource = std::function<at::Tensor(std::string_view purpose, int64_t index)>;

struct GridPoint {
  double time = 0;  // What Sampler::level takes: a timestep, a time in [0, 1], or EDM's sigma.
  Scales scales;
  // Those that DDIM moves between. They differ from `scales` only where a sampler follows DALLE2-pytorch.
  Scales ddim_scales = scales;
  int64_t noise_index = 0;  // Of the noise that is drawn in the step from this point.
  bool noiseless = false;   // The step to this point adds no fresh noise.
};

struct Estimate {
  at::Tensor output;  // The network's.
  at::Tensor x0;      // Within what the data can be.
  at::Tensor unclipped_x0;
};

// What a solver is given.
struct SolverStep {
  const GridPoint* before;  // Null in the first step.
  const GridPoint& now;
  const GridPoint& next;
  at::Tensor x;          // At `now`.
  at::Tensor before_x0;  // The estimate of the step before.
  std::function<Estimate(const at::Tensor& x, double time)> denoise;
  std::function<NoiseLevel(double time)> level;
  std::function<at::Tensor()> noise;
};

// Returns x at the next point.
using Solver = std::function<at::Tensor(const SolverStep&)>;

struct Sampler {
  int64_t steps() const { return std::ssize(grid) - 1; }

  std::vector<GridPoint> grid;  // From the noisiest level to the end: one point more than there are steps.
  // The schedule: the level at a time, for each sample of `like`.
  std::function<NoiseLevel(double time, const at::Tensor& like)> level;
  Solver solver;
  std::function<at::Tensor(const at::Tensor&)> bound =
      std::identity();        // Keeps an estimate of x_0 within the data's range.
  double start_scale = 1;     // Multiplies the standard noise that it starts from.
  bool clips_result = false;  // To [-1, 1].

  // Inpainting. Each further pass over a step takes its noise this many indexes later.
  int64_t repeat_stride = 0;
  // As DALLE2-pytorch does, repeat the last step too, and go back a step with less noise than the process would add.
  bool repaints_as_dalle2_pytorch = false;
};

// The part of an image that is given, for inpainting by RePaint (Lugmayr et al., 2022).
struct InpaintCondition {
  // From the batch's inpaint_image and inpaint_keep, if it has them.
  static InpaintCondition Of(const TensorMap& batch, at::IntArrayRef size, int repeats);

  at::Tensor values;
  at::Tensor mask;  // bool. True where the values are kept.
  int repeats = 1;  // Passes over each step.
};

// What the loop starts from in place of pure noise, as in SDEdit (Meng et al., 2022). It is noised to the level of the
// first step that is taken.
struct StartImage {
  at::Tensor values;
  double strength = 1;  // The share of the steps that are taken: the last ones.
};

// Denoises `start`, which is standard noise, or else `image` with that noise added.
at::Tensor SampleLoop(const Sampler& sampler, const Denoiser& denoiser, const at::Tensor& start,
                      const NoiseSource& noise, const InpaintCondition& inpaint = {}, const StartImage& image = {});

// Classifier-free guidance (Ho and Salimans, 2022), with both passes in one batch. `network` gets `kept`, followed by
// `dropped` unless `scale` is 1, and with them `noisy`, `time` and, if it is asked for, `self_cond`. Of the guidance
// that lies along the kept output, the share `keep_parallel` is used (Sadat et al., 2024). With a negative prompt,
// `dropped` holds that prompt's conditions.
Denoiser GuidedDenoiser(std::function<TensorMap(const TensorMap&)> network, const TensorMap& kept,
                        const TensorMap& dropped, double scale, bool self_cond, double keep_parallel = 1);

}  // namespace dalle2
