#include "dalle2/model/imagen/conditioning.h"

#include <numbers>

#include "absl/strings/str_cat.h"
#include "dalle2/model/imagen/layers.h"

namespace dalle2 {
namespace {

// Returns a vector and some tokens.
class LevelEmbedding : public Module {
 public:
  LevelEmbedding(const std::string& name, const ImagenUnetConfig& unet, int64_t time_dim)
      : cond_dim_(unet.cond_dim()),
        frequencies_(AddParameter(name + "hiddens.0.weights", {unet.learned_sinu_pos_emb_dim() / 2}, Init::Normal())),
        hidden_(Add<Linear>(name + "hiddens.1", unet.learned_sinu_pos_emb_dim() + 1, time_dim)),
        vector_(Add<Linear>(name + "cond.0", time_dim, time_dim)),
        tokens_(Add<Linear>(name + "tokens.0", time_dim, cond_dim_ * unet.num_time_tokens())) {}

  Tensors Forward(const Tensors& in) const {
    const at::Tensor level = in[0].unsqueeze(1);
    const at::Tensor angle = level * *frequencies_ * 2 * std::numbers::pi;
    const at::Tensor hidden = at::silu(hidden_->Forward(at::cat({level, angle.sin(), angle.cos()}, 1)));
    return {vector_->Forward(hidden), tokens_->Forward(hidden).unflatten(1, {-1, cond_dim_})};
  }

 private:
  int64_t cond_dim_;
  const at::Tensor* frequencies_;
  const Linear* hidden_;
  const Linear* vector_;
  const Linear* tokens_;
};

class PerceiverAttention : public AttentionCore {
 public:
  PerceiverAttention(int64_t dim, const AttentionOptions& options)
      : AttentionCore(options),
        norm_(Add<LayerNorm>("norm", dim)),
        latent_norm_(Add<LayerNorm>("norm_latents", dim)),
        to_q_(Add<Linear>("to_q", dim, options.heads * options.head_dim, Bias::kNo)),
        to_kv_(Add<Linear>("to_kv", dim, 2 * options.heads * options.head_dim, Bias::kNo)),
        to_out_(Add<Linear>("to_out.0", options.heads * options.head_dim, dim, Bias::kNo)),
        out_norm_(Add<LayerNorm>("to_out.1", dim)) {}

  at::Tensor Forward(const at::Tensor& text, const at::Tensor& latents) const {
    const at::Tensor normed = latent_norm_->Forward(latents);
    const Tensors kv =
        SplitHeads(to_kv_->Forward(at::cat({norm_->Forward(text), normed}, 1)), 2 * options_.heads).chunk(2, 1);
    return out_norm_->Forward(
        to_out_->Forward(MergeHeads(Attend(SplitHeads(to_q_->Forward(normed), options_.heads), kv[0], kv[1]))));
  }

 private:
  const LayerNorm* norm_;
  const LayerNorm* latent_norm_;
  const Linear* to_q_;
  const Linear* to_kv_;
  const Linear* to_out_;
  const LayerNorm* out_norm_;
};

// Learned tokens, and four that are made of the text's mean, attend to the text (Alayrac et al., 2022).
class AttentionPool : public Module {
 public:
  explicit AttentionPool(const ImagenUnetConfig& unet)
      : positions_(AddParameter("pos_emb.weight", {512, unet.cond_dim()}, Init::Normal())),
        latents_(AddParameter("latents", {unet.attn_pool_num_latents(), unet.cond_dim()}, Init::Normal())),
        mean_norm_(Add<GainNorm>("to_latents_from_mean_pooled_seq.0", unet.cond_dim())),
        from_mean_(Add<Linear>("to_latents_from_mean_pooled_seq.1", unet.cond_dim(), 4 * unet.cond_dim())) {
    for (const std::string name : {"layers.0", "layers.1"}) {
      const auto* attention = Add<PerceiverAttention>(name + ".0", unet.cond_dim(),
                                                      ImagenAttention(unet.attn_heads(), unet.attn_dim_head()));
      layers_.emplace_back(attention, Add<FeedForward>(name + ".1", unet.cond_dim(), 4));
    }
  }

  at::Tensor Forward(const at::Tensor& text) const {
    const at::Tensor placed = text + positions_->narrow(0, 0, text.size(1));
    at::Tensor x = at::cat({from_mean_->Forward(mean_norm_->Forward(text.mean(1))).unflatten(1, {4, -1}),
                            latents_->expand({text.size(0), -1, -1})},
                           1);
    for (const auto& [attention, feed_forward] : layers_) {
      x = x + attention->Forward(placed, x);
      x = x + feed_forward->Forward(x);
    }
    return x;
  }

 private:
  const at::Tensor* positions_;
  const at::Tensor* latents_;
  const GainNorm* mean_norm_;
  const Linear* from_mean_;
  std::vector<std::pair<const PerceiverAttention*, const FeedForward*>> layers_;
};

// From the encodings and whether to keep them, to a vector and some tokens.
class TextEmbedding : public Module {
 public:
  TextEmbedding(const ImagenUnetConfig& unet, int64_t time_dim)
      : null_tokens_(AddParameter("null_text_embed", {1, unet.max_text_len(), unet.cond_dim()}, Init::Normal())),
        null_vector_(AddParameter("null_text_hidden", {1, time_dim}, Init::Normal())),
        project_(Add<Linear>("text_to_cond", unet.text_embed_dim(), unet.cond_dim())),
        pool_(unet.attn_pool_text() ? Add<AttentionPool>("attn_pool", unet) : nullptr),
        norm_(Add<LayerNorm>("to_text_non_attn_cond.0", unet.cond_dim())),
        hidden_(Add<Linear>("to_text_non_attn_cond.1", unet.cond_dim(), time_dim)),
        out_(Add<Linear>("to_text_non_attn_cond.3", time_dim, time_dim)) {}

  Tensors Forward(const Tensors& in) const {
    const at::Tensor text = in[0].slice(1, 0, null_tokens_->size(1));
    const auto padded = [&](const at::Tensor& x) {
      return at::constant_pad_nd(x, {0, 0, 0, null_tokens_->size(1) - text.size(1)});
    };
    const at::Tensor keep = padded((text != 0).any(2, /*keepdim=*/true) & in[1].view({-1, 1, 1}));
    at::Tensor tokens = at::where(keep, padded(project_->Forward(text)), *null_tokens_);
    if (pool_ != nullptr) tokens = pool_->Forward(tokens);
    const at::Tensor vector = out_->Forward(at::silu(hidden_->Forward(norm_->Forward(tokens.mean(1)))));
    return {at::where(in[1].view({-1, 1}), vector, *null_vector_), tokens};
  }

 private:
  const at::Tensor* null_tokens_;
  const at::Tensor* null_vector_;
  const Linear* project_;
  const AttentionPool* pool_;
  const LayerNorm* norm_;
  const Linear* hidden_;
  const Linear* out_;
};

}  // namespace

void AddImagenConditioning(const ImagenConfig& resolved, Network& network) {
  const ImagenUnetConfig& unet = resolved.unet();
  const int64_t time_dim = TimeDim(resolved);
  std::vector<std::string> parts;
  const auto add = [&](const std::string& name, const std::vector<std::string>& reads, const auto& module) {
    const std::vector<std::string> writes = {name + ".vector", name + ".tokens"};
    network.Add({name, reads, writes, [module](const Tensors& in, const Rng&) { return module->Forward(in); },
                 module->Parameters(), module});
    parts.insert(parts.end(), writes.begin(), writes.end());
  };
  add("to_time", {"time"}, std::make_shared<LevelEmbedding>("to_time_", unet, time_dim));
  if (resolved.has_upsampler())
    add("to_lowres_time", {"lowres_noise_level"}, std::make_shared<LevelEmbedding>("to_lowres_time_", unet, time_dim));
  if (unet.cond_on_text())
    add("text", {"text_encodings", "keep_text"}, std::make_shared<TextEmbedding>(unet, time_dim));

  const auto norm = std::make_shared<LayerNorm>(unet.cond_dim());
  const auto join = [norm](const Tensors& in, const Rng&) {
    at::Tensor vector = in[0];
    Tensors tokens = {in[1]};
    for (size_t i = 2; i < in.size(); i += 2) {
      vector = vector + in[i];
      tokens.push_back(in[i + 1]);
    }
    return Tensors{vector, norm->Forward(at::cat(tokens, 1))};
  };
  network.Add({"norm_cond", parts, {"time_cond", "tokens"}, join, norm->Parameters("norm_cond"), norm});
}

}  // namespace dalle2
