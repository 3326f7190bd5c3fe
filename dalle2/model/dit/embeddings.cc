#include "dalle2/model/dit/embeddings.h"

#include <cmath>

namespace dalle2 {
namespace {

constexpr int64_t kFrequencies = 128;
constexpr double kLongestPeriod = 10000;
constexpr double kDeviation = 0.02;  // Of the embeddings' first weights.
constexpr double kMasked = -10000;   // As in diffusers.

}  // namespace

PatchEmbedding::PatchEmbedding(const DitTransformerConfig& resolved) : config_(resolved) {
  const int64_t dim = WidthOf(resolved);
  const int64_t patch = resolved.patch_size();
  const int64_t channels = resolved.in_channels();
  weight_ = AddProductParameter("proj.weight", {dim, channels, patch, patch}, Xavier(channels * patch * patch, dim));
  bias_ = AddProductParameter("proj.bias", {dim}, Init::Constant(0));
}

at::Tensor PatchEmbedding::Positions(int64_t rows, int64_t columns) const {
  const int64_t quarter = WidthOf(config_) / 4;
  const at::Tensor frequencies = at::pow(kLongestPeriod, -at::arange(quarter, at::kDouble) / quarter);
  const int64_t span = config_.sample_size() / config_.patch_size();
  const auto waves = [&](int64_t count) {
    const at::Tensor places = at::arange(count, at::kDouble) * span / count / config_.interpolation_scale();
    const at::Tensor angles = at::outer(places, frequencies);
    return at::cat({angles.sin(), angles.cos()}, 1).to(at::kFloat);
  };
  return at::cat({waves(columns).repeat({rows, 1}), waves(rows).repeat_interleave(columns, 0)}, 1);
}

at::Tensor PatchEmbedding::Forward(const at::Tensor& image) const {
  const int64_t patch = config_.patch_size();
  const int64_t rows = image.size(2) / patch;
  const int64_t columns = image.size(3) / patch;
  const auto [place, is_new] = positions_.try_emplace({rows, columns});
  Constant& positions = place->second;
  if (is_new) positions = Constant(Positions(rows, columns));
  // The convolution's stride is its size, so it is one matrix product.
  const at::Tensor patches = image.reshape({image.size(0), -1, rows, patch, columns, patch})
                                 .permute({0, 2, 4, 3, 5, 1})
                                 .reshape({image.size(0), rows * columns, -1});
  return at::linear(patches, weight_->permute({0, 2, 3, 1}).flatten(1), *bias_) + positions.On(image.device());
}

NumberEmbedding::NumberEmbedding(int64_t dim)
    : frequencies_((-std::log(kLongestPeriod) * at::arange(kFrequencies, at::kFloat) / kFrequencies).exp()),
      first_(Add<Linear>("linear_1", 2 * kFrequencies, dim, Init::Normal(kDeviation))),
      second_(Add<Linear>("linear_2", dim, dim, Init::Normal(kDeviation))) {}

at::Tensor NumberEmbedding::Forward(const at::Tensor& numbers) const {
  const at::Tensor angles = numbers.to(at::kFloat).unsqueeze(1) * frequencies_.On(numbers.device());
  return second_->Forward(at::silu(first_->Forward(at::cat({angles.cos(), angles.sin()}, 1))));
}

TimeEmbedding::TimeEmbedding(const DitTransformerConfig& config) {
  const int64_t dim = WidthOf(config);
  time_ = Add<NumberEmbedding>("emb.timestep_embedder", dim);
  if (config.use_additional_conditions()) {
    resolution_ = Add<NumberEmbedding>("emb.resolution_embedder", dim / 3);
    aspect_ratio_ = Add<NumberEmbedding>("emb.aspect_ratio_embedder", dim / 3);
  }
  to_modulation_ = Add<Linear>("linear", dim, 6 * dim, Init::Normal(kDeviation));
}

Tensors TimeEmbedding::Forward(const at::Tensor& time, int64_t height, int64_t width) const {
  at::Tensor embedding = time_->Forward(time).to(at::kFloat);
  if (resolution_ != nullptr) {
    // All samples have one size, so it is embedded once.
    const auto rows = static_cast<double>(height);
    const auto columns = static_cast<double>(width);
    const at::Tensor size = ToDevice(at::tensor({rows, columns, rows / columns}).to(at::kFloat), time.device());
    const at::Tensor of_sides = resolution_->Forward(size.narrow(0, 0, 2));
    embedding = embedding + at::cat({of_sides, aspect_ratio_->Forward(size.narrow(0, 2, 1))}).flatten();
  }
  return {to_modulation_->Forward(at::silu(embedding)).to(at::kFloat).unflatten(1, {6, -1}), embedding.unsqueeze(1)};
}

CaptionProjection::CaptionProjection(const DitTransformerConfig& config)
    : first_(Add<GeluLayer>("linear_1", config.caption_channels(), WidthOf(config), Init::Normal(kDeviation))),
      second_(Add<Linear>("linear_2", WidthOf(config), WidthOf(config), Init::Normal(kDeviation))) {}

Tensors CaptionProjection::Forward(at::Tensor encodings) const {
  // A GPU's fused attention would otherwise pad the bias in each layer.
  const int64_t padding = encodings.is_cpu() ? 0 : -encodings.size(1) & 7;
  if (padding > 0) encodings = at::constant_pad_nd(encodings, {0, 0, 0, padding});
  const at::Tensor context = second_->Forward(first_->Forward(encodings));
  return {context, (~encodings.any(2)).to(context.scalar_type()) * kMasked};
}

}  // namespace dalle2
