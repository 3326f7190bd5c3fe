// DALL-E 1's discrete VAE. Only vae.discrete can be trained, and OpenAI's and the VQGAN are imported.
#pragma once

#include "dalle2/families/family.h"

namespace dalle2 {

class VaeFamily : public Family {
 public:
  using Family::Family;

  ModelInputs Inputs() const override;
  absl::StatusOr<Task> MakeModel(at::Device device) const override;
  SamplingTraits Traits() const override;
  const PythonFormat& Python() const override;
};

}  // namespace dalle2
