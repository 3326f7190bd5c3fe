#include "dalle2/model/unet/options.h"

#include <algorithm>

#include "dalle2/base/status.h"

namespace dalle2 {
namespace {

absl::Status CheckGroups(const UnetConfig& config) {
  const auto check = [](int groups, int64_t channels) {
    if (channels % groups == 0) return absl::OkStatus();
    return BadInput("resnet_groups is ", groups, ", which does not divide a level's ", channels,
                    " channels. Change it, dim or init_dim.");
  };
  int64_t channels = config.init_dim();
  for (int level = 0; level < config.dim_mults_size(); ++level) {
    if (level == 0 || !config.memory_efficient()) RETURN_IF_ERROR(check(config.resnet_groups(level), channels));
    channels = int64_t{config.dim()} * config.dim_mults(level);
    RETURN_IF_ERROR(check(config.resnet_groups(level), channels));
  }
  if (config.combine_upsample_fmaps() && config.dim() % 8 != 0) {
    return BadInput("combine_upsample_fmaps needs dim to be a multiple of 8.");
  }
  return check(config.resnet_groups(0), config.dim());
}

}  // namespace

absl::Status CheckKernels(std::string_view name, const google::protobuf::RepeatedField<int32_t>& kernels, int stride,
                          int64_t channels) {
  for (const int kernel : kernels) {
    if (kernel % 2 != stride % 2)
      return BadInput(name, " has ", kernel, ". Sizes must be ", stride == 1 ? "odd." : "even.");
  }
  if (std::ranges::min(CrossEmbedWidths(channels, kernels.size())) < 1) {
    return BadInput(name, " has more kernels than ", channels, " channels can be shared among. Give fewer.");
  }
  return absl::OkStatus();
}

absl::StatusOr<UnetConfig> ResolveUnet(UnetConfig config) {
  if (!config.has_dim() || config.dim() % 2 != 0) return BadInput("dim must be set, to an even number of channels.");
  RETURN_IF_ERROR(ResolveConvolutions(config));
  if (!config.has_channels_out()) config.set_channels_out(config.channels());
  if (!config.has_self_attn_scale()) {
    config.set_self_attn_scale(config.cosine_sim_self_attn() ? 16 : 1.0 / config.attn_dim_head());
  }

  const int levels = config.dim_mults_size();
  RETURN_IF_ERROR(ForEachLevel("num_resnet_blocks", *config.mutable_num_resnet_blocks(), 2, levels));
  RETURN_IF_ERROR(ForEachLevel("resnet_groups", *config.mutable_resnet_groups(), 8, levels));
  RETURN_IF_ERROR(ForEachLevel("self_attn", *config.mutable_self_attn(), false, levels));
  if (config.cond_on_text_encodings() && !config.has_text_embed_dim()) {
    return BadInput("text_embed_dim must be set, since cond_on_text_encodings is true.");
  }

  if (config.transposed_upsample() && config.pixel_shuffle_upsample())
    return BadInput("transposed_upsample is another way to upsample than pixel_shuffle_upsample. Set one to false.");
  if (config.strided_downsample() && config.cross_embed_downsample())
    return BadInput("strided_downsample is another way to downsample than cross_embed_downsample. Set one to false.");

  RETURN_IF_ERROR(CheckGroups(config));
  return config;
}

std::vector<int64_t> CrossEmbedWidths(int64_t channels, int kernels) {
  std::vector<int64_t> widths;
  int64_t rest = channels;
  for (int i = 1; i < kernels; ++i) {
    widths.push_back(channels >> std::min(i, 62));
    rest -= widths.back();
  }
  widths.push_back(rest);
  return widths;
}

}  // namespace dalle2
