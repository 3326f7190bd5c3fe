// The CLIP that encoder.clip names, for inference. See docs/encoders.md.
#pragma once

#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/config/checkpoint.pb.h"
#include "dalle2/data/layout.h"
#include "dalle2/distributed/parallel/executor.h"
#include "dalle2/text/clip_tokenizer.h"

namespace dalle2 {

class FrozenClip {
 public:
  // `run_folder` is that of the run whose config this is.
  static absl::StatusOr<std::shared_ptr<const FrozenClip>> Load(const EncoderConfig& encoder, const Path& run_folder);
  // Only downloads it, if it is on the hub. Returns where it is.
  static absl::StatusOr<Path> Fetch(const EncoderConfig& encoder, const Path& run_folder);
  // The type that the matrix of this name is kept in. It is what autocast would cast it to at every call.
  static at::ScalarType TypeOf(std::string_view matrix, at::ScalarType precision);

  const ClipConfig& config() const { return config_; }
  const std::vector<FrozenModel>& identity() const { return identity_; }
  const Tokenizer& tokenizer() const { return *tokenizer_; }
  // Under OpenCLIP's names.
  const TensorMap& weights() const { return weights_; }

  // Returns `spec` with this CLIP's tokenizer and image size. It fails if `spec` asks for embeddings of another length.
  absl::StatusOr<SampleSpec> WithOwnInputs(SampleSpec spec) const;
  // An error if a CLIP of these sizes cannot give what `spec` asks for.
  static absl::Status CheckFits(const ClipConfig& clip, const SampleSpec& spec);

  // Replaces `clip_image` by `image_embed`, and `tokens` by `text_embed` and `text_encodings`. A tower moves to the
  // device and takes its precision when it is first used, so all calls must have the same options.
  TensorMap Encode(TensorMap batch, const Executor::Options& options) const;

  // The cosine of each square image, in [0, 1], and its caption.
  at::Tensor Similarity(const at::Tensor& pictures, const at::Tensor& tokens, const Executor::Options& options) const;

 private:
  FrozenClip() = default;

  ClipConfig config_;
  int image_size_ = 0;
  std::optional<ClipTokenizer> own_tokenizer_;
  const ClipTokenizer* tokenizer_ = nullptr;
  Network image_tower_;
  Network text_tower_;
  TensorMap weights_;
  std::vector<FrozenModel> identity_;
};

}  // namespace dalle2
