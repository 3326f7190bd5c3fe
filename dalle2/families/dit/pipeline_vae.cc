#include "dalle2/families/dit/pipeline_vae.h"

#include <string>
#include <vector>

namespace dalle2 {
namespace {

// diffusers passes over a key that begins with an underscore.
constexpr const char* kIdentityMark = "_is_identity";

// A convolution that gives gain * x + bias.
void AddAffine(const std::string& name, int64_t channels, int64_t kernel, double gain, double bias,
               TensorMap& weights) {
  const int64_t margin = kernel / 2;
  const at::Tensor centre = (at::eye(channels) * gain).view({channels, channels, 1, 1});
  weights[name + ".weight"] = at::constant_pad_nd(centre, {margin, margin, margin, margin});
  weights[name + ".bias"] = at::full({channels}, bias);
}

}  // namespace

DiffusersModel IdentityVae(int64_t channels) {
  // The pipeline divides by the scaling factor. The decoder begins with a tanh, which leaves such small numbers as they
  // are, has a ReLU between its two layers, and ends with 2 x - 1. The encoder begins with (x + 1) / 2.
  constexpr double kScalingFactor = 1024;
  const Json one_level = Json::array({channels});
  const Json no_blocks = Json::array({0});
  DiffusersModel vae = {.config = {{"_class_name", "AutoencoderTiny"},
                                   {kIdentityMark, true},
                                   {"in_channels", channels},
                                   {"out_channels", channels},
                                   {"latent_channels", channels},
                                   {"encoder_block_out_channels", one_level},
                                   {"decoder_block_out_channels", one_level},
                                   {"num_encoder_blocks", no_blocks},
                                   {"num_decoder_blocks", no_blocks},
                                   {"scaling_factor", kScalingFactor}}};
  AddAffine("encoder.layers.0", channels, 3, 2, -1, vae.weights);
  AddAffine("encoder.layers.1", channels, 3, 1 / kScalingFactor, 0, vae.weights);
  AddAffine("decoder.layers.0", channels, 3, kScalingFactor, 1, vae.weights);
  AddAffine("decoder.layers.2", channels, 3, 0.5, 0, vae.weights);
  return vae;
}

bool IsIdentityVae(const Json& config) { return config.contains(kIdentityMark); }

DiffusersModel UnshiftedVae(const FrozenVae& vae, double scale) {
  CHECK(vae.diffusers_config().has_value());
  AutoencoderKlConfig config = vae.diffusers_config().value_or(AutoencoderKlConfig());
  TensorMap weights = vae.weights();
  if (const double shift = config.shift_factor; shift != 0) {
    // The shift moves into the 1x1 convolutions on both sides of the latent.
    const int64_t channels = config.latent_channels;
    if (!config.use_quant_conv) AddAffine("quant_conv", 2 * channels, 1, 1, 0, weights);
    if (!config.use_post_quant_conv) AddAffine("post_quant_conv", channels, 1, 1, 0, weights);
    config.use_quant_conv = config.use_post_quant_conv = true;
    weights["quant_conv.bias"] = weights["quant_conv.bias"] - shift * (at::arange(2 * channels) < channels);
    weights["post_quant_conv.bias"] =
        weights["post_quant_conv.bias"] + shift * weights["post_quant_conv.weight"].flatten(1).sum(1);
  }
  const size_t levels = config.block_out_channels.size();
  return {{{"_class_name", "AutoencoderKL"},
           {"in_channels", config.in_channels},
           {"out_channels", config.in_channels},
           {"latent_channels", config.latent_channels},
           {"down_block_types", std::vector<std::string>(levels, "DownEncoderBlock2D")},
           {"up_block_types", std::vector<std::string>(levels, "UpDecoderBlock2D")},
           {"block_out_channels", config.block_out_channels},
           {"layers_per_block", config.layers_per_block},
           {"norm_num_groups", config.norm_num_groups},
           {"sample_size", 64 * vae.shape().stride},  // Only the size of its tiles, if the user asks for those.
           {"scaling_factor", config.scaling_factor * scale},
           {"use_quant_conv", config.use_quant_conv},
           {"use_post_quant_conv", config.use_post_quant_conv},
           {"mid_block_add_attention", config.mid_block_add_attention}},
          weights};
}

}  // namespace dalle2
