#include "dalle2/model/unet/unet.h"

#include "absl/strings/str_cat.h"
#include "dalle2/model/unet/conditioning.h"
#include "dalle2/model/unet/layers.h"
#include "dalle2/model/unet/parts.h"
#include "dalle2/model/unet/resize.h"

namespace dalle2 {
namespace {

class UnetBuilder : UnetParts<UnetConfig> {
 public:
  explicit UnetBuilder(const UnetConfig& config) : UnetParts(config) {}

  Network Build() && {
    AddConditioning();
    const Map stem = Stem(config_.lowres_cond());
    Map x = config_.memory_efficient() ? Resnet("init_resnet_block", {stem}, stem.channels, 0) : stem;
    for (int level = 0; level < levels_; ++level) x = Down(level, x);

    x = Resnet("mid_block1", {x}, x.channels, levels_ - 1, "mid_tokens");
    x = FullAttention("mid_attn", x);
    x = Resnet("mid_block2", {x}, x.channels, levels_ - 1, "mid_tokens");

    for (int level = levels_ - 1; level >= 0; --level) x = Up(level, x);
    std::vector<Map> parts = {x};
    if (config_.combine_upsample_fmaps()) {
      for (size_t i = 0; i < up_maps_.size(); ++i) parts.push_back(Enlarged(i, x));
    }
    parts.push_back(stem);
    Head("to_out", {Resnet("final_resnet_block", parts, config_.dim(), 0)},
         config_.lowres_cond() && config_.lowres_to_last_layer(), config_.channels_out());
    return std::move(network_);
  }

 private:
  Map Down(int level, Map x) {
    const std::string name = absl::StrCat("downs.", level);
    if (config_.memory_efficient()) x = Shrink(name + ".0", x, Width(level));
    x = Resnet(name + ".1", {x}, x.channels, level);
    for (int i = 0; i < config_.num_resnet_blocks(level); ++i) {
      x = Resnet(absl::StrCat(name, ".2.", i), {x}, x.channels, level, Context(level));
      skips_.push_back(x);
    }
    x = LevelAttention(name + ".3", x, level);
    skips_.push_back(x);
    if (!config_.memory_efficient() && level + 1 < levels_) return Shrink(name + ".4", x, Width(level));
    return Layer<Conv2d>(name + ".4", {x.name}, Width(level), x.channels, Width(level));
  }

  Map Up(int level, Map x) {
    const std::string name = absl::StrCat("ups.", levels_ - 1 - level);
    for (int i = -1; i < config_.num_resnet_blocks(level); ++i) {
      const std::string block = i < 0 ? name + ".0" : absl::StrCat(name, ".1.", i);
      x = Resnet(block, {x, skips_.back()}, Width(level), level, Context(level), SkipScale());
      skips_.pop_back();
    }
    x = LevelAttention(name + ".2", x, level);
    up_maps_.push_back(x);
    return Grow(name + ".3", x, level);
  }

  Map Shrink(const std::string& name, const Map& x, int64_t out) {
    if (!config_.strided_downsample()) return Halve(name, x, out);
    return Layer<Conv2d>(name, {x.name}, out, x.channels, out, ConvOptions{.kernel = 4, .stride = 2});
  }

  Map Grow(const std::string& name, const Map& x, int level) {
    if (!config_.transposed_upsample() || !Doubles(level)) return Double(name, x, level);
    return Layer<TransposedUpsample>(name, {x.name}, WidthAbove(level), x.channels, WidthAbove(level));
  }

  // The first level is too large for cross-attention.
  static std::string Context(int level) { return level == 0 ? "" : "tokens"; }

  void AddConditioning() {
    using Inputs = Conditioning::Inputs;
    Names reads;
    std::vector<at::Tensor Inputs::*> fields;
    const auto read_if = [&](bool used, const char* name, at::Tensor Inputs::* field) {
      if (!used) return;
      reads.emplace_back(name);
      fields.push_back(field);
    };
    read_if(true, "time", &Inputs::time);
    read_if(config_.lowres_noise_cond(), "lowres_noise_level", &Inputs::lowres_noise_level);
    read_if(config_.image_embed_dim() > 0, "image_embed", &Inputs::image_embed);
    read_if(config_.image_embed_dim() > 0, "keep_image", &Inputs::keep_image);
    read_if(config_.cond_on_text_encodings(), "text_encodings", &Inputs::text_encodings);
    read_if(config_.cond_on_text_encodings(), "keep_text", &Inputs::keep_text);
    Names writes = {"time_cond", "mid_tokens"};
    if (levels_ > 1) writes.emplace_back("tokens");

    const auto module = std::make_shared<Conditioning>(config_);
    const auto forward = [module, fields](const Tensors& in, const Rng&) {
      Inputs inputs;
      for (size_t i = 0; i < fields.size(); ++i) inputs.*fields[i] = in[i];
      const Conditioning::Outputs out = module->Forward(inputs);
      return out.tokens.defined() ? Tensors{out.time, out.mid_tokens, out.tokens} : Tensors{out.time, out.mid_tokens};
    };
    network_.Add({"conditioning", reads, writes, forward, module->Parameters(), module});
  }

  // A ResNet block on the concatenation of `parts`, of which all but the first are multiplied by `skip_scale`.
  Map Resnet(const std::string& name, const std::vector<Map>& parts, int64_t out, int level,
             const std::string& context = "", double skip_scale = 1) {
    auto [reads, in] = Joined(parts);
    reads.emplace_back("time_cond");
    if (!context.empty()) reads.push_back(context);
    const auto module = std::make_shared<ResnetBlock>(ResnetOptions{
        .in = in,
        .out = out,
        .time_dim = 4 * config_.dim(),
        .context_dim = context.empty() ? 0 : config_.cond_dim(),
        .groups = config_.resnet_groups(level),
        .standardize = config_.resnet_weight_standardization(),
        .cosine_attention = config_.cosine_sim_cross_attn(),
        .stable_norms = config_.stable_norms(),
    });
    return AddBlock(name, name, module, reads, out, [module, count = parts.size(), skip_scale](const Tensors& in) {
      return module->Forward(ConcatSkips(in, count, skip_scale), in[count],
                             in.size() > count + 1 ? in.back() : at::Tensor());
    });
  }

  Map LevelAttention(const std::string& name, const Map& x, int level) {
    if (config_.self_attn(level)) return FullAttention(name, x);
    if (!config_.sparse_attn()) return x;
    const LinearAttentionOptions options = {.heads = config_.attn_heads(),
                                            .head_dim = config_.attn_dim_head(),
                                            .unit_values = config_.linear_attn_values() == UnetConfig::unit_length,
                                            .divide_values = config_.linear_attn_values() != UnetConfig::unscaled,
                                            .stable_norms = config_.stable_norms()};
    return Residual(name, name + ".fn", x, std::make_shared<LinearAttention>(x.channels, options));
  }

  Map FullAttention(const std::string& name, const Map& x) {
    const AttentionOptions options = {.heads = config_.attn_heads(),
                                      .head_dim = config_.attn_dim_head(),
                                      .cosine = config_.cosine_sim_self_attn(),
                                      .scale = config_.self_attn_scale(),
                                      .stable_norms = config_.stable_norms()};
    return Residual(name, name + ".fn.fn", x, std::make_shared<SelfAttention>(x.channels, options));
  }

  // The output of the `index`th level of the way up, at the size of `like`.
  Map Enlarged(size_t index, const Map& like) {
    const std::string name = absl::StrCat("upsample_combiner.fmap_convs.", index);
    const auto module = std::make_shared<ConvNormAct>(up_maps_[index].channels, config_.dim(), 8, false);
    return AddBlock(name, name, module, {up_maps_[index].name, like.name}, config_.dim(), [module](const Tensors& in) {
      return module->Forward(ResizeCubic(in[0], in[1].sizes().slice(2)));
    });
  }

  template <typename Attention>
  Map Residual(const std::string& name, const std::string& prefix, const Map& x,
               const std::shared_ptr<Attention>& module) {
    return AddBlock(name, prefix, module, {x.name}, x.channels,
                    [module](const Tensors& in) { return ToMap(module->Forward(ToTokens(in[0])), in[0]); });
  }
};

}  // namespace

Network BuildUnet(const UnetConfig& resolved) { return UnetBuilder(resolved).Build(); }

}  // namespace dalle2
