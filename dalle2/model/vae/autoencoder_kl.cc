#include "dalle2/model/vae/autoencoder_kl.h"

#include "absl/strings/str_cat.h"
#include "dalle2/model/vae/resnet.h"
#include "dalle2/nn/layers.h"

namespace dalle2 {
namespace {

constexpr ConvOptions kThree = {.kernel = 3};
constexpr const char* kShortcut = "conv_shortcut";

class OneHeadAttention : public Module {
 public:
  OneHeadAttention(int64_t dim, int64_t groups)
      : norm_(Add<GroupNorm>("group_norm", groups, dim, VaeResnet::kEpsilon)),
        query_(Add<Linear>("to_q", dim, dim)),
        key_(Add<Linear>("to_k", dim, dim)),
        value_(Add<Linear>("to_v", dim, dim)),
        out_(Add<Linear>("to_out.0", dim, dim)) {}

  at::Tensor Forward(const at::Tensor& x) const {
    const at::Tensor tokens = ToTokens(norm_->Forward(x)).unsqueeze(1);
    const at::Tensor attended =
        at::scaled_dot_product_attention(query_->Forward(tokens), key_->Forward(tokens), value_->Forward(tokens));
    return x + ToMap(out_->Forward(attended.squeeze(1)), x);
  }

 private:
  const GroupNorm* norm_;
  const Linear* query_;
  const Linear* key_;
  const Linear* value_;
  const Linear* out_;
};

}  // namespace

AutoencoderKl::AutoencoderKl(const AutoencoderKlConfig& config)
    : Vae({.tokens = 0,
           .latent_dim = config.latent_channels,
           .stride = int64_t{1} << (config.block_out_channels.size() - 1),
           .channels = config.in_channels}),
      config_(config) {
  const std::vector<int64_t>& widths = config.block_out_channels;
  const int64_t levels = std::ssize(widths);
  const int64_t latents = config.latent_channels;
  int64_t channels = widths[0];
  encoder_.push_back({"map", [](const at::Tensor& x) { return x * 2 - 1; }});
  Append<Conv2d>(encoder_, "encoder.conv_in", config.in_channels, channels, kThree);
  for (int64_t level = 0; level < levels; ++level) {
    const std::string block = absl::StrCat("encoder.down_blocks.", level);
    AddResnets(encoder_, block, config.layers_per_block, channels, widths[level]);
    channels = widths[level];
    if (level + 1 == levels) break;
    Then(encoder_, [](const at::Tensor& x) { return at::constant_pad_nd(x, {0, 1, 0, 1}); });
    Append<Conv2d>(encoder_, block + ".downsamplers.0.conv", channels, channels, ConvOptions{.kernel = 3, .stride = 2});
  }
  AddMiddle(encoder_, "encoder", channels);
  AddEnd(encoder_, "encoder", channels, 2 * latents);
  if (config.use_quant_conv) Append<Conv2d>(encoder_, "quant_conv", 2 * latents, 2 * latents);

  if (config.use_post_quant_conv) Append<Conv2d>(decoder_, "post_quant_conv", latents, latents);
  Append<Conv2d>(decoder_, "decoder.conv_in", latents, channels, kThree);
  AddMiddle(decoder_, "decoder", channels);
  for (int64_t index = 0; index < levels; ++index) {
    const std::string block = absl::StrCat("decoder.up_blocks.", index);
    const int64_t width = widths[levels - 1 - index];
    AddResnets(decoder_, block, config.layers_per_block + 1, channels, width);
    channels = width;
    if (index + 1 == levels) break;
    Then(decoder_, Doubled);
    Append<Conv2d>(decoder_, block + ".upsamplers.0.conv", channels, channels, kThree);
  }
  AddEnd(decoder_, "decoder", channels, config.in_channels);
  Then(decoder_, [](const at::Tensor& x) { return (x + 1) / 2; });
}

Vae::Posterior AutoencoderKl::PosteriorOf(const at::Tensor& pictures) const {
  const Tensors moments = Encode(pictures).chunk(2, 1);
  const at::Tensor log_variance = moments[1].clamp(-30, 20);
  return {.mean = (moments[0] - config_.shift_factor) * config_.scaling_factor,
          .deviation = (log_variance / 2).exp() * config_.scaling_factor};
}

at::Tensor AutoencoderKl::DecodeLatent(const at::Tensor& latent) const {
  const at::Tensor z = latent.to(at::kFloat) / config_.scaling_factor + config_.shift_factor;
  return Run(decoder_, z.contiguous(at::MemoryFormat::ChannelsLast)).clamp(0, 1);
}

at::Tensor AutoencoderKl::Codebook() const { LOG(FATAL) << "A continuous VAE was asked for tokens."; }

void AutoencoderKl::AddResnets(Steps& steps, const std::string& block, int64_t count, int64_t in, int64_t out) {
  for (int64_t i = 0; i < count; ++i)
    Append<VaeResnet>(steps, absl::StrCat(block, ".resnets.", i), i == 0 ? in : out, out, config_.norm_num_groups,
                      kShortcut);
}

void AutoencoderKl::AddMiddle(Steps& steps, const std::string& half, int64_t channels) {
  const int64_t groups = config_.norm_num_groups;
  Append<VaeResnet>(steps, half + ".mid_block.resnets.0", channels, channels, groups, kShortcut);
  if (config_.mid_block_add_attention)
    Append<OneHeadAttention>(steps, half + ".mid_block.attentions.0", channels, groups);
  Append<VaeResnet>(steps, half + ".mid_block.resnets.1", channels, channels, groups, kShortcut);
}

void AutoencoderKl::AddEnd(Steps& steps, const std::string& half, int64_t in, int64_t out) {
  Append<GroupNorm>(steps, half + ".conv_norm_out", config_.norm_num_groups, in, VaeResnet::kEpsilon);
  Then(steps, at::silu);
  Append<Conv2d>(steps, half + ".conv_out", in, out, kThree);
}

}  // namespace dalle2
