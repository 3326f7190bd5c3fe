// The frozen models of one config, together.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/encoders/frozen_clip.h"
#include "dalle2/encoders/frozen_t5.h"
#include "dalle2/encoders/frozen_vae.h"
#include "dalle2/families/family.h"

namespace dalle2 {

// The models that an encoder section names.
std::vector<std::string> EncoderNames(const EncoderConfig& encoder);

struct Encoders {
  // Loads all that `encoder` names, for a model that wants `wanted`. It is an error if they do not fit that model.
  static absl::StatusOr<Encoders> Load(const Family& family, const EncoderConfig& encoder, const Path& run_folder,
                                       const SampleSpec& wanted);

  // Replaces what the loader gave for them by what the family's model reads.
  TensorMap Encode(const Family& family, TensorMap batch, const Executor::Options& options) const;
  // From what that model generates to images.
  at::Tensor Decode(const Family& family, const at::Tensor& generated) const;

  std::shared_ptr<const FrozenClip> clip;
  std::shared_ptr<const FrozenT5> t5;
  std::shared_ptr<const FrozenVae> vae;
  std::shared_ptr<const Tokenizer> tokenizer;  // If encoder.tokenizer names one.
  at::Tensor empty_text_encoding;              // [1, width] on the host, if the model wants it.
  std::vector<FrozenModel> identity;
  SampleSpec spec;  // What the model wants, with the inputs that these encoders take.
};

}  // namespace dalle2
