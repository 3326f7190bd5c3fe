#include "dalle2/model/unet/unet.h"

#include <numbers>

#include "absl/strings/str_cat.h"
#include "dalle2/model/unet/conditioning.h"
#include "dalle2/model/unet/layers.h"

namespace dalle2 {
namespace {

using Names = std::vector<std::string>;

// A feature map: the name of its value, which is that of the block that writes it, and its channels.
struct Map {
  std::string name;
  int64_t channels;
};

at::Tensor ConcatChannels(const Tensors& maps) {
  return (maps.size() == 1 ? maps[0] : at::cat(maps, 1)).contiguous(at::MemoryFormat::ChannelsLast);
}

class UnetBuilder {
 public:
  explicit UnetBuilder(const UnetConfig& config) : config_(config), levels_(config.dim_mults_size()) {}

  Network Build() && {
    AddConditioning();
    const Map stem = Stem();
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
    Head(Resnet("final_resnet_block", parts, config_.dim(), 0));
    return std::move(network_);
  }

 private:
  Map Down(int level, Map x) {
    const std::string name = absl::StrCat("downs.", level);
    if (config_.memory_efficient()) x = Halve(name + ".0", x, Width(level));
    x = Resnet(name + ".1", {x}, x.channels, level);
    for (int i = 0; i < config_.num_resnet_blocks(level); ++i) {
      x = Resnet(absl::StrCat(name, ".2.", i), {x}, x.channels, level, Context(level));
      skips_.push_back(x);
    }
    x = LevelAttention(name + ".3", x, level);
    skips_.push_back(x);
    if (!config_.memory_efficient() && level + 1 < levels_) return Halve(name + ".4", x, Width(level));
    return Layer<Conv2d>(name + ".4", {x.name}, Width(level), x.channels, Width(level));
  }

  Map Up(int level, Map x) {
    const std::string name = absl::StrCat("ups.", levels_ - 1 - level);
    const double skip_scale = config_.scale_skip_connection() ? 1 / std::numbers::sqrt2 : 1;
    for (int i = -1; i < config_.num_resnet_blocks(level); ++i) {
      const std::string block = i < 0 ? name + ".0" : absl::StrCat(name, ".1.", i);
      x = Resnet(block, {x, skips_.back()}, Width(level), level, Context(level), skip_scale);
      skips_.pop_back();
    }
    x = LevelAttention(name + ".2", x, level);
    up_maps_.push_back(x);
    if (level == 0 && !config_.memory_efficient()) return x;
    const int64_t out = level == 0 ? config_.init_dim() : Width(level - 1);
    return Layer<Upsample>(name + ".3", {x.name}, out, x.channels, out, config_.pixel_shuffle_upsample());
  }

  int64_t Width(int level) const { return int64_t{config_.dim()} * config_.dim_mults(level); }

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

  Map Stem() {
    Names reads = {"noisy"};
    if (config_.self_cond()) reads.emplace_back("self_cond");
    if (config_.lowres_cond()) reads.emplace_back("lowres");
    const int64_t in = config_.channels() * std::ssize(reads);
    const int64_t out = config_.init_dim();
    if (config_.init_cross_embed()) {
      return Layer<CrossEmbed>("init_conv", reads, out, in, out, config_.init_cross_embed_kernel_sizes(), 1);
    }
    return Layer<Conv2d>("init_conv", reads, out, in, out, ConvOptions{.kernel = config_.init_conv_kernel_size()});
  }

  // Starts at zero.
  void Head(const Map& x) {
    Names reads = {x.name};
    if (config_.lowres_cond()) reads.emplace_back("lowres");
    const auto module =
        std::make_shared<Conv2d>(x.channels + (config_.lowres_cond() ? config_.channels() : 0), config_.channels_out(),
                                 ConvOptions{.kernel = config_.final_conv_kernel_size(), .init = Init::Constant(0)});
    const auto forward = [module](const Tensors& in, const Rng&) {
      return Tensors{module->Forward(ConcatChannels(in))};
    };
    network_.Add({"to_out", reads, {"output"}, forward, module->Parameters("to_out"), module});
  }

  // A ResNet block on the concatenation of `parts`, of which all but the first are multiplied by `skip_scale`.
  Map Resnet(const std::string& name, const std::vector<Map>& parts, int64_t out, int level,
             const std::string& context = "", double skip_scale = 1) {
    Names reads;
    int64_t in = 0;
    for (const Map& part : parts) {
      reads.push_back(part.name);
      in += part.channels;
    }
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
    });
    return AddBlock(name, name, module, reads, out, [module, count = parts.size(), skip_scale](const Tensors& in) {
      Tensors maps = {in[0]};
      for (size_t i = 1; i < count; ++i) maps.push_back(skip_scale == 1 ? in[i] : in[i] * skip_scale);
      return module->Forward(ConcatChannels(maps), in[count], in.size() > count + 1 ? in.back() : at::Tensor());
    });
  }

  Map LevelAttention(const std::string& name, const Map& x, int level) {
    if (config_.self_attn(level)) return FullAttention(name, x);
    if (!config_.sparse_attn()) return x;
    return Residual(name, name + ".fn", x,
                    std::make_shared<LinearAttention>(x.channels, config_.attn_heads(), config_.attn_dim_head()));
  }

  Map FullAttention(const std::string& name, const Map& x) {
    const AttentionOptions options = {config_.attn_heads(), config_.attn_dim_head(), config_.cosine_sim_self_attn(),
                                      config_.self_attn_scale()};
    return Residual(name, name + ".fn.fn", x, std::make_shared<SelfAttention>(x.channels, options));
  }

  Map Halve(const std::string& name, const Map& x, int64_t out) {
    if (!config_.cross_embed_downsample()) return Layer<Downsample>(name, {x.name}, out, x.channels, out);
    return Layer<CrossEmbed>(name, {x.name}, out, x.channels, out, config_.cross_embed_downsample_kernel_sizes(), 2);
  }

  // The output of the `index`th level of the way up, at the size of `like`.
  Map Enlarged(size_t index, const Map& like) {
    const std::string name = absl::StrCat("upsample_combiner.fmap_convs.", index);
    const auto module = std::make_shared<ConvNormAct>(up_maps_[index].channels, config_.dim(), 8, false);
    return AddBlock(name, name, module, {up_maps_[index].name, like.name}, config_.dim(),
                    [module](const Tensors& in) { return module->Forward(EnlargeCubic(in[0], in[1].size(3))); });
  }

  template <typename Attention>
  Map Residual(const std::string& name, const std::string& prefix, const Map& x,
               const std::shared_ptr<Attention>& module) {
    return AddBlock(name, prefix, module, {x.name}, x.channels,
                    [module](const Tensors& in) { return in[0] + ToMap(module->Forward(ToTokens(in[0])), in[0]); });
  }

  // A module from one map to another, on the concatenation of `reads`.
  template <typename M, typename... Arguments>
  Map Layer(const std::string& name, const Names& reads, int64_t channels, const Arguments&... arguments) {
    const auto module = std::make_shared<M>(arguments...);
    return AddBlock(name, name, module, reads, channels,
                    [module](const Tensors& in) { return module->Forward(ConcatChannels(in)); });
  }

  Map AddBlock(const std::string& name, const std::string& prefix, const std::shared_ptr<Module>& module,
               const Names& reads, int64_t channels, std::function<at::Tensor(const Tensors&)> function) {
    const auto forward = [function = std::move(function)](const Tensors& in, const Rng&) {
      return Tensors{function(in)};
    };
    network_.Add({name, reads, {name}, forward, module->Parameters(prefix), module});
    return {name, channels};
  }

  const UnetConfig& config_;
  int levels_;
  Network network_;
  std::vector<Map> skips_;
  std::vector<Map> up_maps_;
};

}  // namespace

Network BuildUnet(const UnetConfig& resolved) { return UnetBuilder(resolved).Build(); }

}  // namespace dalle2
