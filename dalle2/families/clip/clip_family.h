// CLIP (Radford et al., 2021), trained from scratch. encoder.clip can then name its run.
#pragma once

#include "dalle2/families/family.h"

namespace dalle2 {

class ClipFamily : public Family {
 public:
  using Family::Family;

  ModelInputs Inputs() const override;
  absl::StatusOr<Task> MakeModel(at::Device device) const override;
  SamplingTraits Traits() const override;
  const PythonFormat& Python() const override;
};

}  // namespace dalle2
