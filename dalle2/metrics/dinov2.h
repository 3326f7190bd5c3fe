// DINOv2's vision transformer (Oquab et al., 2023), under the names that `transformers` gives it.
#pragma once

#include <vector>

#include "dalle2/nn/layers.h"

namespace dalle2 {

struct Dinov2Shape {
  int64_t dim;
  int64_t layers;
  int64_t heads;
  int64_t ff_dim;
  int64_t patch;
  int64_t trained_size;
  double epsilon;
};

class Dinov2 : public Module {
 public:
  explicit Dinov2(const Dinov2Shape& shape);

  // The class token of RGB images in [0, 1], which are first resized to 224 pixels.
  at::Tensor Features(const at::Tensor& pictures) const;
  // [batch, dim, rows, columns]: the tokens of the patches, of images that are first resized to that many patches.
  at::Tensor PatchFeatures(const at::Tensor& pictures, int64_t rows, int64_t columns) const;

 private:
  class Layer;

  // The class token and then the patches, before the last norm.
  at::Tensor Tokens(const at::Tensor& pictures, int64_t height, int64_t width) const;

  Dinov2Shape shape_;
  const at::Tensor* class_token_;
  const at::Tensor* positions_;
  const Conv2d* patches_;
  const LayerNorm* norm_;
  std::vector<const Layer*> layers_;
};

}  // namespace dalle2
