// DALL-E 2's diffusion prior (Ramesh et al., 2022), which generates a CLIP image embedding from a caption.
#pragma once

#include "dalle2/families/family.h"

namespace dalle2 {

class PriorFamily : public Family {
 public:
  using Family::Family;

  ModelInputs Inputs() const override;
  absl::StatusOr<Task> MakeModel(at::Device device) const override;
  SamplingTraits Traits() const override;
  absl::StatusOr<Generator> MakeGenerator(at::Device device, int inpaint_repeats) const override;
  std::vector<int64_t> NoiseShape() const override;
  const PythonFormat& Python() const override;
};

}  // namespace dalle2
