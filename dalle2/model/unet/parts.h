// What the U-Nets of DALL-E 2 and of Imagen build alike.
#pragma once

#include <numbers>
#include <string>
#include <vector>

#include "dalle2/model/unet/layers.h"
#include "dalle2/nn/builder.h"

namespace dalle2 {

template <typename Options>
class UnetParts : protected MapBuilder {
 protected:
  explicit UnetParts(const Options& config) : config_(config), levels_(config.dim_mults_size()) {}

  int64_t Width(int level) const { return int64_t{config_.dim()} * config_.dim_mults(level); }
  double SkipScale() const { return config_.scale_skip_connection() ? 1 / std::numbers::sqrt2 : 1; }

  Map Stem(bool with_lowres) {
    Names reads = {"noisy"};
    if (config_.self_cond()) reads.emplace_back("self_cond");
    if (with_lowres) reads.emplace_back("lowres");
    const int64_t in = config_.channels() * std::ssize(reads);
    const int64_t out = config_.init_dim();
    if (config_.init_cross_embed()) {
      return Layer<CrossEmbed>("init_conv", reads, out, in, out, config_.init_cross_embed_kernel_sizes(), 1);
    }
    return Layer<Conv2d>("init_conv", reads, out, in, out, ConvOptions{.kernel = config_.init_conv_kernel_size()});
  }

  Map Halve(const std::string& name, const Map& x, int64_t out) {
    if (!config_.cross_embed_downsample()) return Layer<Downsample>(name, {x.name}, out, x.channels, out);
    return Layer<CrossEmbed>(name, {x.name}, out, x.channels, out, config_.cross_embed_downsample_kernel_sizes(), 2);
  }

  // Whether a level of the way up is followed by a larger one, and that one's channels.
  bool Doubles(int level) const { return level > 0 || config_.memory_efficient(); }
  int64_t WidthAbove(int level) const { return level == 0 ? config_.init_dim() : Width(level - 1); }

  Map Double(const std::string& name, const Map& x, int level) {
    if (!Doubles(level)) return x;
    const int64_t out = WidthAbove(level);
    return Layer<Upsample>(name, {x.name}, out, x.channels, out, config_.pixel_shuffle_upsample());
  }

  // It starts at zero.
  void Head(const std::string& name, std::vector<Map> parts, bool with_lowres, int64_t out) {
    if (with_lowres) parts.push_back({"lowres", config_.channels()});
    const auto [reads, in] = Joined(parts);
    LastLayer<Conv2d>(name, reads, in, out,
                      ConvOptions{.kernel = config_.final_conv_kernel_size(), .init = Init::Constant(0)});
  }

  const Options& config_;
  int levels_;
  std::vector<Map> skips_;
  std::vector<Map> up_maps_;
};

}  // namespace dalle2
