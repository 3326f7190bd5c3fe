#include "dalle2/metrics/dinov2.h"

#include "absl/strings/str_cat.h"

namespace dalle2 {

class Dinov2::Layer : public Module {
 public:
  explicit Layer(const Dinov2Shape& shape)
      : heads_(shape.heads),
        out_(Add<Linear>("attention.output.dense", shape.dim, shape.dim)),
        up_(Add<Linear>("mlp.fc1", shape.dim, shape.ff_dim)),
        down_(Add<Linear>("mlp.fc2", shape.ff_dim, shape.dim)) {
    for (const std::string name : {"query", "key", "value"})
      qkv_.push_back(Add<Linear>("attention.attention." + name, shape.dim, shape.dim));
    for (const int number : {1, 2}) {
      norms_.push_back(Add<LayerNorm>(absl::StrCat("norm", number), shape.dim, shape.epsilon));
      scales_.push_back(AddParameter(absl::StrCat("layer_scale", number, ".lambda1"), {shape.dim}, Init::Constant(1)));
    }
  }

  at::Tensor Forward(at::Tensor x) const {
    const at::Tensor normed = norms_[0]->Forward(x);
    const auto project = [&](int which) { return SplitHeads(qkv_[which]->Forward(normed), heads_); };
    x = x +
        *scales_[0] * out_->Forward(MergeHeads(at::scaled_dot_product_attention(project(0), project(1), project(2))));
    return x + *scales_[1] * down_->Forward(at::gelu(up_->Forward(norms_[1]->Forward(x))));
  }

 private:
  int64_t heads_;
  const Linear* out_;
  const Linear* up_;
  const Linear* down_;
  std::vector<const Linear*> qkv_;
  std::vector<const LayerNorm*> norms_;
  std::vector<const at::Tensor*> scales_;
};

Dinov2::Dinov2(const Dinov2Shape& shape)
    : shape_(shape),
      class_token_(AddParameter("embeddings.cls_token", {1, 1, shape.dim}, Init::Normal())),
      positions_(AddParameter(
          "embeddings.position_embeddings",
          {1, 1 + (shape.trained_size / shape.patch) * (shape.trained_size / shape.patch), shape.dim}, Init::Normal())),
      patches_(Add<Conv2d>("embeddings.patch_embeddings.projection", 3, shape.dim,
                           ConvOptions{.kernel = shape.patch, .stride = shape.patch})),
      norm_(Add<LayerNorm>("layernorm", shape.dim, shape.epsilon)) {
  for (int64_t i = 0; i < shape.layers; ++i) layers_.push_back(Add<Layer>(absl::StrCat("encoder.layer.", i), shape));
}

at::Tensor Dinov2::Features(const at::Tensor& pictures) const {
  return norm_->Forward(Tokens(pictures, 224, 224).select(1, 0));
}

at::Tensor Dinov2::PatchFeatures(const at::Tensor& pictures, int64_t rows, int64_t columns) const {
  const at::Tensor tokens = norm_->Forward(Tokens(pictures, rows * shape_.patch, columns * shape_.patch));
  return tokens.slice(1, 1).unflatten(1, {rows, columns}).permute({0, 3, 1, 2});
}

at::Tensor Dinov2::Tokens(const at::Tensor& pictures, int64_t height, int64_t width) const {
  const auto channels = [&](at::ArrayRef<float> values) {
    return ToDevice(at::tensor(values).view({3, 1, 1}), pictures.device());
  };
  const at::Tensor resized = at::_upsample_bicubic2d_aa(pictures, {height, width}, /*align_corners=*/false).clamp(0, 1);
  const at::Tensor map =
      patches_->Forward((resized - channels({0.485, 0.456, 0.406})) / channels({0.229, 0.224, 0.225}));
  const at::Tensor grid = positions_->slice(1, 1).mT().unflatten(2, {shape_.trained_size / shape_.patch, -1});
  at::Tensor x = at::cat({(*class_token_ + positions_->slice(1, 0, 1)).expand({map.size(0), -1, -1}),
                          ToTokens(map + at::upsample_bicubic2d(grid, map.sizes().slice(2), /*align_corners=*/false))},
                         1);
  for (const Layer* layer : layers_) x = layer->Forward(x);
  return x;
}

}  // namespace dalle2
