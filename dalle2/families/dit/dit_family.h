// A diffusion transformer with PixArt's architecture. See docs/dit.md.
#pragma once

#include "dalle2/families/family.h"

namespace dalle2 {

class DitFamily : public Family {
 public:
  using Family::Family;

  ModelInputs Inputs() const override;
  absl::StatusOr<Task> MakeModel(at::Device device) const override;
  absl::Status CheckVae(const Vae::Shape& shape) const override;

  SamplingTraits Traits() const override;
  absl::StatusOr<Generator> MakeGenerator(at::Device device, const SampleOptions& options) const override;
  std::vector<int64_t> NoiseShape(const SampleOptions& options) const override;
  absl::StatusOr<int64_t> SideMultiple() const override;

  const PythonFormat& Python() const override;
};

}  // namespace dalle2
