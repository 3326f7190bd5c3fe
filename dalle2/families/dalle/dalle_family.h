// DALL-E 1 (Ramesh et al., 2021): a transformer over a caption's tokens and then a frozen VAE's image tokens.
#pragma once

#include "dalle2/families/family.h"

namespace dalle2 {

class DalleFamily : public Family {
 public:
  using Family::Family;

  ModelInputs Inputs() const override;
  absl::StatusOr<Task> MakeModel(at::Device device) const override;
  absl::Status CheckVae(const Vae::Shape& shape) const override;
  absl::Status CheckTokenizer(const Tokenizer& tokenizer) const override;
  void Encode(const Vae& vae, TensorMap& batch) const override;
  SamplingTraits Traits() const override;
  absl::StatusOr<Generator> MakeGenerator(at::Device device, const SampleOptions& options) const override;
  const PythonFormat& Python() const override;
};

}  // namespace dalle2
