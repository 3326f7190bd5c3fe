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
  absl::StatusOr<Generator> MakeGenerator(at::Device device, const SampleOptions& options) const override;
  std::vector<int64_t> NoiseShape(const SampleOptions& options) const override;
  const PythonFormat& Python() const override;
};

}  // namespace dalle2
