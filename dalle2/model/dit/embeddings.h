// What turns the transformer's inputs into vectors of its width, with diffusers' parameter names.
#pragma once

#include <map>
#include <utility>

#include "dalle2/base/constant.h"
#include "dalle2/config/config.pb.h"
#include "dalle2/model/dit/layers.h"
#include "dalle2/nn/layers.h"

namespace dalle2 {

// A token for each patch, row by row, with a fixed sinusoid of its place.
class PatchEmbedding : public Module {
 public:
  explicit PatchEmbedding(const DitTransformerConfig& resolved);
  at::Tensor Forward(const at::Tensor& image) const;

 private:
  // [rows * columns, dim], on the host.
  at::Tensor Positions(int64_t rows, int64_t columns) const;

  DitTransformerConfig config_;
  const at::Tensor* weight_;
  const at::Tensor* bias_;
  mutable std::map<std::pair<int64_t, int64_t>, Constant> positions_;  // For each shape so far.
};

// From numbers, [count], through a sinusoid and an MLP to [count, dim].
class NumberEmbedding : public Module {
 public:
  explicit NumberEmbedding(int64_t dim);
  at::Tensor Forward(const at::Tensor& numbers) const;

 private:
  Constant frequencies_;
  const Linear* first_;
  const Linear* second_;
};

// PixArt's adaLN-single: one MLP of the noise level for all layers.
class TimeEmbedding : public Module {
 public:
  explicit TimeEmbedding(const DitTransformerConfig& config);
  // Returns the layers' modulation, [batch, 6, dim], and the last norm's, [batch, 1, dim]. The size is in pixels.
  Tensors Forward(const at::Tensor& time, int64_t height, int64_t width) const;

 private:
  const NumberEmbedding* time_;
  const NumberEmbedding* resolution_ = nullptr;
  const NumberEmbedding* aspect_ratio_ = nullptr;
  const Linear* to_modulation_;
};

class CaptionProjection : public Module {
 public:
  explicit CaptionProjection(const DitTransformerConfig& config);
  // Returns the context, and what is added to the logits of its tokens. An encoding of zeros is padding.
  Tensors Forward(at::Tensor encodings) const;

 private:
  const GeluLayer* first_;
  const Linear* second_;
};

}  // namespace dalle2
