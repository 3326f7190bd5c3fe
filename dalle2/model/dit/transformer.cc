#include "dalle2/model/dit/transformer.h"

#include <cmath>

#include "absl/strings/str_cat.h"
#include "dalle2/kernels/modulation.h"
#include "dalle2/model/dit/embeddings.h"
#include "dalle2/model/dit/layers.h"

namespace dalle2 {
namespace {

// From tokens back to their patches.
class Head : public Module {
 public:
  explicit Head(const DitConfig& config) : patch_(config.transformer().patch_size()) {
    const int64_t dim = WidthOf(config.transformer());
    table_ = AddParameter("scale_shift_table", {2, dim}, Init::Normal(1 / std::sqrt(static_cast<double>(dim))));
    projection_ = Add<Linear>("proj_out", dim, patch_ * patch_ * OutputChannelsOf(config), Init::Constant(0));
  }

  at::Tensor Forward(const at::Tensor& x, const at::Tensor& modulation, const at::Tensor& like) const {
    // The table has the shift first. diffusers does not give this norm the config's epsilon.
    const at::Tensor scale_shift = (modulation + table_->flip(0)).flatten(1);
    const at::Tensor patches = projection_->Forward(ModulatedLayerNorm(x, scale_shift, /*epsilon=*/1e-6));
    return patches.view({x.size(0), like.size(2) / patch_, like.size(3) / patch_, patch_, patch_, -1})
        .permute({0, 5, 1, 3, 2, 4})
        .reshape({x.size(0), -1, like.size(2), like.size(3)});
  }

 private:
  int64_t patch_;
  const at::Tensor* table_;
  const Linear* projection_;
};

}  // namespace

std::string DitLayerName(int64_t index) { return absl::StrCat("transformer_blocks.", index); }

Network BuildDitTransformer(const DitConfig& resolved) {
  const DitTransformerConfig& config = resolved.transformer();
  Network network;

  const auto time = std::make_shared<TimeEmbedding>(config);
  const auto embed_time = [time, stride = StrideOf(resolved)](const Tensors& in, const Rng&) {
    return time->Forward(in[0], in[1].size(2) * stride, in[1].size(3) * stride);
  };
  network.Add({"adaln_single",
               {"time", "noisy"},
               {"modulation", "last_modulation"},
               embed_time,
               time->Parameters("adaln_single"),
               time});

  const auto caption = std::make_shared<CaptionProjection>(config);
  const auto embed_caption = [caption](const Tensors& in, const Rng&) { return caption->Forward(in[0]); };
  network.Add({"caption_projection",
               {"text_encodings"},
               {"context", "context_bias"},
               embed_caption,
               caption->Parameters("caption_projection"),
               caption});

  std::string tokens = "pos_embed";
  const auto patches = std::make_shared<PatchEmbedding>(config);
  const auto embed_patches = [patches](const Tensors& in, const Rng&) { return Tensors{patches->Forward(in[0])}; };
  network.Add({tokens, {"noisy"}, {tokens}, embed_patches, patches->Parameters(tokens), patches});

  for (int64_t i = 0; i < config.num_layers(); ++i) {
    const std::string name = DitLayerName(i);
    const auto layer = std::make_shared<DitLayer>(config);
    const auto forward = [layer](const Tensors& in, const Rng&) {
      return Tensors{layer->Forward(in[0], in[1], in[2], in[3])};
    };
    network.Add(
        {name, {tokens, "modulation", "context", "context_bias"}, {name}, forward, layer->Parameters(name), layer});
    tokens = name;
  }

  const auto head = std::make_shared<Head>(resolved);
  const auto to_image = [head](const Tensors& in, const Rng&) { return Tensors{head->Forward(in[0], in[1], in[2])}; };
  network.Add({"proj_out", {tokens, "last_modulation", "noisy"}, {"output"}, to_image, head->Parameters(), head});
  return network;
}

}  // namespace dalle2
