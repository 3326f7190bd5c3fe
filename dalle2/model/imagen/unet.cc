#include "dalle2/model/imagen/unet.h"

#include "dalle2/base/status.h"
#include "dalle2/model/imagen/conditioning.h"
#include "dalle2/model/imagen/layers.h"
#include "dalle2/model/unet/options.h"
#include "dalle2/model/unet/parts.h"

namespace dalle2 {
namespace {

class ImagenBuilder : UnetParts<ImagenUnetConfig> {
 public:
  explicit ImagenBuilder(const ImagenConfig& model)
      : UnetParts(model.unet()), model_(model), gated_{.gated = config_.use_global_context_attn()} {}

  Network Build() && {
    AddImagenConditioning(model_, network_);
    const Map stem = Stem(model_.has_upsampler());
    Map x = config_.memory_efficient() ? Resnet("init_resnet_block", {stem}, stem.channels, gated_) : stem;
    for (int level = 0; level < levels_; ++level) x = Down(level, x);

    x = Resnet("mid_block1", {x}, x.channels, {.context_dim = config_.cond_dim()});
    if (config_.attend_at_middle())
      x = Transformer("mid_attn", x, config_.layer_mid_attns_depth(), /*linear=*/false, 2, 0);
    x = Resnet("mid_block2", {x}, x.channels, {.context_dim = config_.cond_dim()});

    for (int level = levels_ - 1; level >= 0; --level) x = Up(level, x);
    std::vector<Map> parts = {x};
    for (size_t i = 0; i < up_maps_.size() && config_.combine_upsample_fmaps(); ++i) parts.push_back(Enlarged(i, x));
    if (config_.init_conv_to_final_conv_residual()) parts.push_back(stem);
    if (config_.final_resnet_block()) parts = {Resnet("final_res_block", parts, config_.dim(), {.gated = true})};
    Head("final_conv", parts, model_.has_upsampler(), config_.channels());
    return std::move(network_);
  }

 private:
  Map Down(int level, Map x) {
    const std::string name = absl::StrCat("downs.", level);
    if (config_.memory_efficient()) x = Halve(name + ".0", x, Width(level));
    x = Resnet(name + ".1", {x}, x.channels, FirstOf(level));
    for (int i = 0; i < config_.num_resnet_blocks(level); ++i)
      x = skips_.emplace_back(Resnet(absl::StrCat(name, ".2.", i), {x}, x.channels, gated_));
    x = skips_.emplace_back(LevelAttention(name + ".3", x, level));
    if (config_.memory_efficient()) return x;
    if (level + 1 < levels_) return Halve(name + ".4", x, Width(level));
    return Layer<TwoConvolutions>(name + ".4", {x.name}, Width(level), x.channels, Width(level));
  }

  Map Up(int level, Map x) {
    const std::string name = absl::StrCat("ups.", levels_ - 1 - level);
    for (int i = -1; i < config_.num_resnet_blocks(level); ++i, skips_.pop_back())
      x = Resnet(i < 0 ? name + ".0" : absl::StrCat(name, ".1.", i), {x, skips_.back()}, Width(level),
                 i < 0 ? FirstOf(level) : gated_, SkipScale());
    return Double(name + ".3", up_maps_.emplace_back(LevelAttention(name + ".2", x, level)), level);
  }

  // Only a level's first block has cross-attention.
  ImagenResnet::Options FirstOf(int level) const {
    const bool linear = config_.use_linear_cross_attn(level);
    return {.context_dim = linear || config_.layer_cross_attns(level) ? config_.cond_dim() : 0,
            .linear = linear,
            .heads = config_.attn_heads(),
            .head_dim = config_.attn_dim_head()};
  }

  Map Resnet(const std::string& name, const std::vector<Map>& parts, int64_t out, const ImagenResnet::Options& options,
             double skip_scale = 1) {
    auto [reads, in] = Joined(parts);
    reads.emplace_back("time_cond");
    if (options.context_dim > 0) reads.emplace_back("tokens");
    const auto module = std::make_shared<ImagenResnet>(in, out, TimeDim(model_), options);
    return AddBlock(name, name, module, reads, out, [module, count = parts.size(), skip_scale](const Tensors& values) {
      return module->Forward(ConcatSkips(values, count, skip_scale), values[count], values.back());
    });
  }

  Map LevelAttention(const std::string& name, const Map& x, int level) {
    if (!config_.layer_attns(level) && !config_.use_linear_attn(level)) return x;
    return Transformer(name, x, config_.layer_attns_depth(level), !config_.layer_attns(level), config_.ff_mult(),
                       config_.cond_dim());
  }

  Map Transformer(const std::string& stem, Map x, int depth, bool linear, double ff_mult, int64_t context_dim) {
    for (int i = 0; i < depth; ++i) {
      const std::string name = absl::StrCat(stem, ".layers.", i);
      const auto module = std::make_shared<TransformerLayer>(
          x.channels, ImagenAttention(config_.attn_heads(), config_.attn_dim_head()), linear, ff_mult, context_dim);
      const auto forward = [module](const Tensors& in, const Rng& rng) {
        return Tensors{module->Forward(in[0], in[1], rng)};
      };
      network_.Add({name, {std::exchange(x.name, name), "tokens"}, {name}, forward, module->Parameters(name), module});
    }
    return x;
  }

  // The output of the `index`th level of the way up, at the size of `like`.
  Map Enlarged(size_t index, const Map& like) {
    const std::string name = absl::StrCat("upsample_combiner.fmap_convs.", index);
    const auto module = std::make_shared<NormActConv>(up_maps_[index].channels, config_.dim());
    return AddBlock(name, name, module, {up_maps_[index].name, like.name}, config_.dim(), [module](const Tensors& in) {
      return module->Forward(at::upsample_nearest2d(in[0], in[1].sizes().slice(2)));
    });
  }

  const ImagenConfig& model_;
  ImagenResnet::Options gated_;
};

}  // namespace

absl::Status ResolveImagenUnet(ImagenUnetConfig& unet) {
  if (!unet.has_dim()) return BadInput("dim must be set, to the channels of the first level.");
  if (unet.learned_sinu_pos_emb_dim() % 2 != 0) return BadInput("learned_sinu_pos_emb_dim must be even.");
  RETURN_IF_ERROR(ResolveConvolutions(unet));
  const int levels = unet.dim_mults_size();
  RETURN_IF_ERROR(ForEachLevel("num_resnet_blocks", *unet.mutable_num_resnet_blocks(), 1, levels));
  RETURN_IF_ERROR(ForEachLevel("layer_attns", *unet.mutable_layer_attns(), true, levels));
  RETURN_IF_ERROR(ForEachLevel("layer_attns_depth", *unet.mutable_layer_attns_depth(), 1, levels));
  RETURN_IF_ERROR(ForEachLevel("use_linear_attn", *unet.mutable_use_linear_attn(), false, levels));
  RETURN_IF_ERROR(ForEachLevel("layer_cross_attns", *unet.mutable_layer_cross_attns(), true, levels));
  return ForEachLevel("use_linear_cross_attn", *unet.mutable_use_linear_cross_attn(), false, levels);
}

Network BuildImagenUnet(const ImagenConfig& resolved) { return ImagenBuilder(resolved).Build(); }

}  // namespace dalle2
