#include "dalle2/model/vae/vqgan.h"

#include "absl/strings/str_cat.h"
#include "dalle2/model/vae/resnet.h"
#include "dalle2/nn/layers.h"

namespace dalle2 {
namespace {

constexpr int64_t kGroups = 32;
constexpr double kEpsilon = VaeResnet::kEpsilon;
constexpr const char* kShortcut = "nin_shortcut";
constexpr ConvOptions kThree = {.kernel = 3};

class OneHeadAttention : public Module {
 public:
  explicit OneHeadAttention(int64_t dim) : norm_(Add<GroupNorm>("norm", kGroups, dim, kEpsilon)) {
    for (const char* name : {"q", "k", "v", "proj_out"}) projections_.push_back(Add<Conv2d>(name, dim, dim));
  }

  at::Tensor Forward(const at::Tensor& x) const {
    const at::Tensor tokens = ToTokens(norm_->Forward(x)).unsqueeze(1);
    const auto project = [&](int which) { return projections_[which]->ForwardTokens(tokens); };
    const at::Tensor out = at::scaled_dot_product_attention(project(0), project(1), project(2)).squeeze(1);
    return x + ToMap(projections_[3]->ForwardTokens(out), x);
  }

 private:
  const GroupNorm* norm_;
  std::vector<const Conv2d*> projections_;
};

}  // namespace

Vqgan::Vqgan(const VqganConfig& config)
    : Vae({config.n_embed(), config.embed_dim(), int64_t{1} << (config.ch_mult_size() - 1), 3}),
      gumbel_(config.gumbel()),
      codebook_(AddParameter(gumbel_ ? "quantize.embed.weight" : "quantize.embedding.weight",
                             {config.n_embed(), config.embed_dim()}, Init::Normal())) {
  const int levels = config.ch_mult_size();
  int64_t channels = config.ch();
  encoder_.push_back({"map", [](const at::Tensor& x) { return x * 2 - 1; }});
  Append<Conv2d>(encoder_, "encoder.conv_in", 3, channels, kThree);
  for (int level = 0; level < levels; ++level) {
    const std::string name = absl::StrCat("encoder.down.", level);
    channels = AddLevel(encoder_, name, config, level, config.num_res_blocks(), channels);
    if (level + 1 == levels) break;
    Then(encoder_, [](const at::Tensor& x) { return at::constant_pad_nd(x, {0, 1, 0, 1}); });
    Append<Conv2d>(encoder_, name + ".downsample.conv", channels, channels, ConvOptions{.kernel = 3, .stride = 2});
  }
  AddMiddle(encoder_, "encoder", channels);
  AddEnd(encoder_, "encoder", channels, config.z_channels());
  Append<Conv2d>(encoder_, "quant_conv", config.z_channels(), config.embed_dim());
  if (gumbel_) Append<Conv2d>(encoder_, "quantize.proj", config.embed_dim(), config.n_embed());

  Append<Conv2d>(decoder_, "post_quant_conv", config.embed_dim(), config.z_channels());
  Append<Conv2d>(decoder_, "decoder.conv_in", config.z_channels(), channels, kThree);
  AddMiddle(decoder_, "decoder", channels);
  for (int level = levels - 1; level >= 0; --level) {
    const std::string name = absl::StrCat("decoder.up.", level);
    channels = AddLevel(decoder_, name, config, level, config.num_res_blocks() + 1, channels);
    if (level == 0) break;
    Then(decoder_, Doubled);
    Append<Conv2d>(decoder_, name + ".upsample.conv", channels, channels, kThree);
  }
  AddEnd(decoder_, "decoder", channels, 3);
  Then(decoder_, [](const at::Tensor& x) { return (x + 1) / 2; });
}

int64_t Vqgan::AddLevel(Steps& steps, const std::string& name, const VqganConfig& config, int level, int blocks,
                        int64_t in) {
  const int64_t out = int64_t{config.ch()} * config.ch_mult(level);
  const bool attends = std::ranges::count(config.attn_resolutions(), config.resolution() >> level) > 0;
  for (int i = 0; i < blocks; ++i) {
    Append<VaeResnet>(steps, absl::StrCat(name, ".block.", i), i == 0 ? in : out, out, kGroups, kShortcut);
    if (attends) Append<OneHeadAttention>(steps, absl::StrCat(name, ".attn.", i), out);
  }
  return out;
}

void Vqgan::AddMiddle(Steps& steps, const std::string& half, int64_t channels) {
  Append<VaeResnet>(steps, half + ".mid.block_1", channels, channels, kGroups, kShortcut);
  Append<OneHeadAttention>(steps, half + ".mid.attn_1", channels);
  Append<VaeResnet>(steps, half + ".mid.block_2", channels, channels, kGroups, kShortcut);
}

void Vqgan::AddEnd(Steps& steps, const std::string& half, int64_t in, int64_t out) {
  Append<GroupNorm>(steps, half + ".norm_out", kGroups, in, kEpsilon);
  Then(steps, at::silu);
  Append<Conv2d>(steps, half + ".conv_out", in, out, kThree);
}

}  // namespace dalle2
