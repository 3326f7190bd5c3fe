// What one call of a diffusion model's sampler may set, beside its config.
#pragma once

#include <cstdint>
#include <optional>

namespace dalle2 {

struct ImageSize {
  int64_t width = 0;
  int64_t height = 0;

  bool operator==(const ImageSize&) const = default;
};

struct SampleOptions {
  int inpaint_repeats = 1;  // RePaint's number of passes over each step.
  // If set, the sampler starts from the batch's start_image, and takes only this share of its steps.
  std::optional<double> strength;
  std::optional<ImageSize> size;  // In pixels. The default is the size that the model was trained on.
};

// How many of its `steps` a sampler takes from a start image. It rounds as diffusers' img2img pipelines do.
inline int64_t StepsAtStrength(int64_t steps, double strength) {
  return static_cast<int64_t>(static_cast<double>(steps) * strength);
}

}  // namespace dalle2
