#include "dalle2/model/unet/layers.h"

#include <cmath>

#include "absl/strings/str_cat.h"
#include "dalle2/kernels/pixel_shuffle.h"
#include "dalle2/model/unet/options.h"

namespace dalle2 {

ConvNormAct::ConvNormAct(int64_t in, int64_t out, int64_t groups, bool standardize)
    : project_(Add<Conv2d>("project", in, out,
                           ConvOptions{.kernel = 3, .standardize = standardize, .before_group_norm = true})),
      norm_(Add<GroupNorm>("norm", groups, out)) {}

at::Tensor ConvNormAct::Forward(const at::Tensor& x, const at::Tensor& scale_shift, const at::Tensor& residual) const {
  return norm_->ConvolveAndForwardSilu(*project_, x, scale_shift, residual);
}

ResnetBlock::ResnetBlock(const ResnetOptions& options)
    : time_mlp_(Add<Linear>("time_mlp.1", options.time_dim, 2 * options.out)),
      block1_(Add<ConvNormAct>("block1", options.in, options.out, options.groups, options.standardize)),
      block2_(Add<ConvNormAct>("block2", options.out, options.out, options.groups, options.standardize)) {
  if (options.context_dim > 0) {
    const AttentionOptions attention = {.heads = 8,
                                        .head_dim = 64,
                                        .cosine = options.cosine_attention,
                                        .scale = options.cosine_attention ? 16 : 0.125,
                                        .stable_norms = options.stable_norms};
    cross_attention_ = Add<CrossAttention>("cross_attn", options.out, options.context_dim, attention);
  }
  if (options.in != options.out) shortcut_ = Add<Conv2d>("res_conv", options.in, options.out);
}

at::Tensor ResnetBlock::Forward(const at::Tensor& x, const at::Tensor& time, const at::Tensor& context) const {
  at::Tensor h = block1_->Forward(x, time_mlp_->Forward(at::silu(time)));
  if (cross_attention_ != nullptr) h = ToMap(cross_attention_->Forward(ToTokens(h), context), h);
  return block2_->Forward(h, {}, shortcut_ == nullptr ? x : shortcut_->Forward(x));
}

CrossEmbed::CrossEmbed(int64_t in, int64_t out, std::span<const int32_t> ascending_kernels, int64_t stride) {
  const std::vector<int64_t> widths = CrossEmbedWidths(out, static_cast<int>(ascending_kernels.size()));
  for (size_t i = 0; i < widths.size(); ++i) {
    const ConvOptions options = {.kernel = ascending_kernels[i], .stride = stride};
    convolutions_.push_back(Add<Conv2d>(absl::StrCat("convs.", i), in, widths[i], options));
  }
}

at::Tensor CrossEmbed::Forward(const at::Tensor& x) const {
  Tensors maps;
  for (const Conv2d* convolution : convolutions_) maps.push_back(convolution->Forward(x));
  return at::cat(maps, 1).contiguous(at::MemoryFormat::ChannelsLast);
}

Downsample::Downsample(int64_t in, int64_t out) : project_(Add<Conv2d>("1", 4 * in, out)) {}

at::Tensor Downsample::Forward(const at::Tensor& x) const { return project_->Forward(PixelUnshuffle(x)); }

Upsample::Upsample(int64_t in, int64_t out, bool pixel_shuffle) : pixel_shuffle_(pixel_shuffle) {
  // The four pixels of a square start out equal, so there is no checkerboard (Aitken et al., 2017).
  Init init = Init::Uniform(std::sqrt(6.0 / static_cast<double>(in)));
  init.equal_rows = 4;
  project_ = pixel_shuffle ? Add<Conv2d>("net.0", in, 4 * out, ConvOptions{.init = init})
                           : Add<Conv2d>("1", in, out, ConvOptions{.kernel = 3});
}

at::Tensor Upsample::Forward(const at::Tensor& x) const {
  if (pixel_shuffle_) return PixelShuffle(at::silu(project_->Forward(x)));
  return project_->Forward(at::upsample_nearest2d(x, {2 * x.size(2), 2 * x.size(3)}));
}

TransposedUpsample::TransposedUpsample(int64_t in, int64_t out)
    : weight_(AddProductParameter("weight", {in, out, 4, 4}, ByFanIn(16 * out))),
      bias_(AddProductParameter("bias", {out}, ByFanIn(16 * out))) {}

at::Tensor TransposedUpsample::Forward(const at::Tensor& x) const {
  return at::conv_transpose2d(x, *weight_, *bias_, /*stride=*/2, /*padding=*/1)
      .contiguous(at::MemoryFormat::ChannelsLast);
}

}  // namespace dalle2
