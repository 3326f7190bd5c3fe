// The frozen models of one config, together.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/tasks/frozen_clip.h"
#include "dalle2/tasks/frozen_t5.h"
#include "dalle2/tasks/frozen_vae.h"

namespace dalle2 {

// The encoder section, less what the config's model has no use for.
EncoderConfig EncodersInUse(const Config& config);

// The names in it.
std::vector<std::string> EncoderNames(const EncoderConfig& encoder);

struct Encoders {
  // Loads all that `encoder` names, and tells `spec` what they take. It is an error if they do not fit the config's
  // model.
  static absl::StatusOr<Encoders> Load(const Config& config, const EncoderConfig& encoder, const Path& run_folder,
                                       SampleSpec& spec);

  // Replaces what the loader gave for them by what the config's model reads.
  TensorMap Encode(const Config& config, TensorMap batch, const Executor::Options& options) const;
  // From what that model draws to pictures.
  at::Tensor Decode(const Config& config, const at::Tensor& drawn) const;

  std::shared_ptr<const FrozenClip> clip;
  std::shared_ptr<const FrozenT5> t5;
  std::shared_ptr<const FrozenVae> vae;
  std::shared_ptr<const Tokenizer> tokenizer;  // DALL-E 1's own.
  std::vector<FrozenModel> identity;
};

}  // namespace dalle2
