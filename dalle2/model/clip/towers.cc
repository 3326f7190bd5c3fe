#include "dalle2/model/clip/towers.h"

#include <array>
#include <cmath>

#include "dalle2/base/status.h"
#include "dalle2/nn/layers.h"

namespace dalle2 {
namespace {

struct TowerShape {
  int64_t width;
  int64_t layers;
  int64_t heads;
  int64_t mlp_width;
  bool causal;
  bool quick_gelu;

  Init Usual(double factor = 1) const { return Init::Normal(1 / std::sqrt(factor * static_cast<double>(width))); }
};

class ResidualBlock : public Module {
 public:
  explicit ResidualBlock(const TowerShape& shape)
      : shape_(shape),
        qkv_weight_(AddProductParameter("attn.in_proj_weight", {3 * shape.width, shape.width}, shape.Usual())),
        qkv_bias_(AddProductParameter("attn.in_proj_bias", {3 * shape.width}, Init::Constant(0))),
        attention_norm_(Add<LayerNorm>("ln_1", shape.width)),
        attention_out_(Add<Linear>("attn.out_proj", shape.width, shape.width, shape.Usual(2.0 * shape.layers))),
        mlp_norm_(Add<LayerNorm>("ln_2", shape.width)),
        mlp_in_(Add<Linear>("mlp.c_fc", shape.width, shape.mlp_width, shape.Usual(2))),
        mlp_out_(Add<Linear>("mlp.c_proj", shape.mlp_width, shape.width, shape.Usual(2.0 * shape.layers))) {}

  at::Tensor Forward(at::Tensor x) const {
    const Tensors qkv =
        SplitHeads(at::linear(attention_norm_->Forward(x), *qkv_weight_, *qkv_bias_), 3 * shape_.heads).chunk(3, 1);
    x = x + attention_out_->Forward(
                MergeHeads(at::scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], {}, 0, shape_.causal)));
    const at::Tensor hidden = mlp_in_->Forward(mlp_norm_->Forward(x));
    return x + mlp_out_->Forward(shape_.quick_gelu ? hidden * (1.702 * hidden).sigmoid() : at::gelu(hidden));
  }

 private:
  TowerShape shape_;
  const at::Tensor* qkv_weight_;
  const at::Tensor* qkv_bias_;
  const LayerNorm* attention_norm_;
  const Linear* attention_out_;
  const LayerNorm* mlp_norm_;
  const Linear* mlp_in_;
  const Linear* mlp_out_;
};

class ImageStem : public Module {
 public:
  ImageStem(const ClipConfig::Vision& config, const TowerShape& shape, int64_t patches)
      : config_(config),
        class_token_(AddParameter("class_embedding", {shape.width}, shape.Usual())),
        positions_(AddParameter("positional_embedding", {patches + 1, shape.width}, shape.Usual())),
        patches_(
            Add<Conv2d>("conv1", 3, shape.width,
                        ConvOptions{.kernel = config.patch_size(), .stride = config.patch_size(), .bias = Bias::kNo})),
        norm_(Add<LayerNorm>("ln_pre", shape.width)) {}

  at::Tensor Forward(const at::Tensor& image) const {
    Tensors channels;
    for (int c = 0; c < 3; ++c) channels.push_back((image.select(1, c) - config_.mean(c)) / config_.std(c));
    const at::Tensor tokens = ToTokens(patches_->Forward(at::stack(channels, 1))).to(at::kFloat);
    return norm_->Forward(at::cat({class_token_->expand({image.size(0), 1, -1}), tokens}, 1) + *positions_)
        .to(at::kFloat);
  }

 private:
  ClipConfig::Vision config_;
  const at::Tensor* class_token_;
  const at::Tensor* positions_;
  const Conv2d* patches_;
  const LayerNorm* norm_;
};

class TextStem : public Module {
 public:
  explicit TextStem(const ClipConfig::Text& config)
      : table_(AddParameter("token_embedding.weight", {config.vocab_size(), config.width()}, Init::Normal(0.02))),
        positions_(
            AddParameter("positional_embedding", {config.context_length(), config.width()}, Init::Normal(0.01))) {}

  at::Tensor Forward(const at::Tensor& tokens) const { return at::embedding(*table_, tokens) + *positions_; }

 private:
  const at::Tensor* table_;
  const at::Tensor* positions_;
};

class Head : public Module {
 public:
  Head(const std::string& norm, const std::string& projection, const TowerShape& shape, int64_t embed_dim)
      : projection_(AddParameter(projection, {shape.width, embed_dim}, shape.Usual())),
        norm_(Add<LayerNorm>(norm, shape.width)) {}

  at::Tensor Norm(const at::Tensor& x) const { return norm_->Forward(x).to(at::kFloat); }
  at::Tensor Embed(const at::Tensor& token) const {
    return L2Normalize(at::matmul(Norm(token), *projection_).to(at::kFloat));
  }

 private:
  const at::Tensor* projection_;
  const LayerNorm* norm_;
};

// Returns the name of the last block's value.
std::string AddLayers(const std::string& prefix, std::string value, const TowerShape& shape, Network& network) {
  for (int64_t i = 0; i < shape.layers; ++i) {
    const std::string name = absl::StrCat(prefix, "transformer.resblocks.", i);
    const auto block = std::make_shared<ResidualBlock>(shape);
    network.Add({name,
                 {value},
                 {name},
                 [block](const Tensors& in, const Rng&) { return Tensors{block->Forward(in[0])}; },
                 block->Parameters(name),
                 block});
    value = name;
  }
  return value;
}

template <typename Tower>
absl::Status ResolveTower(std::string_view name, Tower& tower) {
  if (!tower.has_heads()) tower.set_heads(std::max(tower.width() / 64, 1));
  if (!tower.has_mlp_width()) tower.set_mlp_width(4 * tower.width());
  if (tower.width() % tower.heads() == 0) return absl::OkStatus();
  return BadInput("clip.", name, ".heads is ", tower.heads(), ", which does not divide its width, ", tower.width(),
                  ".");
}

template <typename Tower>
TowerShape ShapeOf(const Tower& tower, bool causal, const ClipConfig& config) {
  return {tower.width(), tower.layers(), tower.heads(), tower.mlp_width(), causal, config.quick_gelu()};
}

}  // namespace

absl::StatusOr<ClipConfig> ResolveClip(ClipConfig config, int64_t image_size) {
  ClipConfig::Vision& vision = *config.mutable_vision();
  RETURN_IF_ERROR(ResolveTower("vision", vision));
  RETURN_IF_ERROR(ResolveTower("text", *config.mutable_text()));
  constexpr std::array kMean = {0.48145466, 0.4578275, 0.40821073};
  constexpr std::array kDeviation = {0.26862954, 0.26130258, 0.27577711};
  if (vision.mean().empty()) vision.mutable_mean()->Assign(kMean.begin(), kMean.end());
  if (vision.std().empty()) vision.mutable_std()->Assign(kDeviation.begin(), kDeviation.end());
  if (vision.mean_size() != 3 || vision.std_size() != 3)
    return BadInput("clip.vision.mean and std take three values each.");
  if (image_size < 1 || image_size % vision.patch_size() != 0) {
    return BadInput("data.image_size is ", image_size, ". Set it to a multiple of clip.vision.patch_size, ",
                    vision.patch_size(), ".");
  }
  return config;
}

void AddImageTower(const ClipConfig& resolved, int64_t image_size, Network& network) {
  const TowerShape shape = ShapeOf(resolved.vision(), /*causal=*/false, resolved);
  const int64_t side = image_size / resolved.vision().patch_size();
  const auto stem = std::make_shared<ImageStem>(resolved.vision(), shape, side * side);
  network.Add({"visual.stem",
               {"image"},
               {"visual.stem"},
               [stem](const Tensors& in, const Rng&) { return Tensors{stem->Forward(in[0])}; },
               stem->Parameters("visual"),
               stem});
  const std::string last = AddLayers("visual.", "visual.stem", shape, network);
  const auto head = std::make_shared<Head>("ln_post", "proj", shape, resolved.embed_dim());
  network.Add({"visual.head",
               {last},
               {"image_embed"},
               [head](const Tensors& in, const Rng&) { return Tensors{head->Embed(in[0].select(1, 0))}; },
               head->Parameters("visual"),
               head});
}

void AddTextTower(const ClipConfig& resolved, bool with_encodings, Network& network) {
  const TowerShape shape = ShapeOf(resolved.text(), /*causal=*/true, resolved);
  const auto stem = std::make_shared<TextStem>(resolved.text());
  network.Add({"text.stem",
               {"tokens"},
               {"text.stem"},
               [stem](const Tensors& in, const Rng&) { return Tensors{stem->Forward(in[0])}; },
               stem->Parameters(),
               stem});
  const std::string last = AddLayers("", "text.stem", shape, network);
  const auto head = std::make_shared<Head>("ln_final", "text_projection", shape, resolved.embed_dim());
  const auto forward = [head, with_encodings](const Tensors& in, const Rng&) {
    const at::Tensor& tokens = in[1];
    const at::Tensor end = tokens.argmax(1, /*keepdim=*/true);  // The end token has the highest id.
    Tensors out = {head->Embed(in[0].gather(1, end.unsqueeze(2).expand({-1, 1, in[0].size(2)})).squeeze(1))};
    // Id 0 pads. It is also a "!" that does not end its word, which DALLE2-pytorch zeroes too.
    if (with_encodings) out.push_back(head->Norm(in[0]) * (tokens != 0).unsqueeze(2));
    return out;
  };
  std::vector<std::string> writes = {"text_embed"};
  if (with_encodings) writes.emplace_back("text_encodings");
  network.Add({"text.head", {last, "tokens"}, writes, forward, head->Parameters(), head});
}

}  // namespace dalle2
