// The T5 that encoder.t5 names, for inference.
#pragma once

#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/config/checkpoint.pb.h"
#include "dalle2/data/layout.h"
#include "dalle2/distributed/parallel/executor.h"
#include "dalle2/model/t5/t5.h"

namespace dalle2 {

class FrozenT5 {
 public:
  struct Files {
    Path model;      // The folder with config.json and the weights.
    Path tokenizer;  // A spiece.model, or else a tokenizer.json.
  };

  static absl::StatusOr<std::shared_ptr<const FrozenT5>> Load(const EncoderConfig& encoder);
  // Only downloads it, if it is on the hub. Returns where it is.
  static absl::StatusOr<Path> Fetch(const EncoderConfig& encoder);
  // Without its weights or a network: from its name if that is one of Google's, or else from its folder or the cache.
  static absl::StatusOr<T5Shape> ShapeOf(EncoderConfig encoder);

  const std::vector<FrozenModel>& identity() const { return identity_; }
  int64_t dim() const { return dim_; }
  const Files& files() const { return files_; }
  // Under the names of `transformers`.
  TensorMap weights() const;

  // Returns `spec` with this T5's tokenizer. If `spec` asks for encodings of another length, the error names `dim_key`.
  absl::StatusOr<SampleSpec> WithOwnInputs(SampleSpec spec, std::string_view dim_key) const;

  // Replaces `tokens` by `text_encodings`, which are only as many as the longest of `token_counts`. T5 overflows in
  // fp16, and then runs in fp32.
  TensorMap Encode(TensorMap batch, Executor::Options options) const;

  // [1, dim], in fp32 on the host. Call it before Encode, which may lower the weights' precision.
  at::Tensor EncodeEmptyCaption() const;

 private:
  FrozenT5() = default;

  Files files_;
  int64_t dim_ = 0;
  std::unique_ptr<Tokenizer> tokenizer_;
  Network network_;
  std::vector<FrozenModel> identity_;
};

}  // namespace dalle2
