#include "dalle2/model/unet/conditioning.h"

namespace dalle2 {

// DALLE2-pytorch also stores null embeddings and norms that it never uses. They are left out here.
Conditioning::Conditioning(const UnetConfig& resolved)
    : dim_(resolved.dim()),
      cond_dim_(resolved.cond_dim()),
      time_hidden_(Add<Linear>("to_time_hiddens.1", dim_, 4 * dim_)),
      time_tokens_(Add<Linear>("to_time_tokens.0", 4 * dim_, cond_dim_ * resolved.num_time_tokens())),
      time_out_(Add<Linear>("to_time_cond.0", 4 * dim_, 4 * dim_)),
      mid_norm_(Add<LayerNorm>("norm_mid_cond", cond_dim_)) {
  if (resolved.dim_mults_size() > 1) norm_ = Add<LayerNorm>("norm_cond", cond_dim_);
  if (resolved.lowres_noise_cond()) {
    noise_hidden_ = Add<Linear>("to_lowres_noise_cond.1", dim_, 4 * dim_);
    noise_out_ = Add<Linear>("to_lowres_noise_cond.3", 4 * dim_, 4 * dim_);
  }
  if (const int64_t embed_dim = resolved.image_embed_dim(); embed_dim > 0) {
    null_image_tokens_ = AddParameter("null_image_embed", {1, resolved.num_image_tokens(), cond_dim_}, Init::Normal());
    if (embed_dim != cond_dim_) {
      image_tokens_ = Add<Linear>("image_to_tokens.0", embed_dim, cond_dim_ * resolved.num_image_tokens());
    }
    if (resolved.add_image_embeds_to_time()) {
      image_hidden_ = Add<Linear>("to_image_hiddens.0", embed_dim, 4 * dim_);
      null_image_hidden_ = AddParameter("null_image_hiddens", {1, 4 * dim_}, Init::Normal());
    }
  }
  if (resolved.cond_on_text_encodings()) {
    text_tokens_ = Add<Linear>("text_to_cond", resolved.text_embed_dim(), cond_dim_);
    null_text_tokens_ = AddParameter("null_text_embed", {1, resolved.max_text_len(), cond_dim_}, Init::Normal());
  }
}

at::Tensor Conditioning::ImageTokens(const Inputs& in) const {
  // An embedding as wide as a token is itself each of the tokens.
  const at::Tensor flat = image_tokens_ == nullptr ? in.image_embed : image_tokens_->Forward(in.image_embed);
  return at::where(in.keep_image.view({-1, 1, 1}), flat.unflatten(1, {-1, cond_dim_}), *null_image_tokens_);
}

at::Tensor Conditioning::TextTokens(const Inputs& in) const {
  // Padding by a negative amount cuts.
  const int64_t missing = null_text_tokens_->size(1) - in.text_encodings.size(1);
  const at::Tensor text = at::constant_pad_nd(in.text_encodings, {0, 0, 0, missing});
  const at::Tensor keep = (text != 0).any(2, /*keepdim=*/true) & in.keep_text.view({-1, 1, 1});
  return at::where(keep, text_tokens_->Forward(text), *null_text_tokens_);
}

Conditioning::Outputs Conditioning::Forward(const Inputs& in) const {
  const at::Tensor hidden = at::gelu(time_hidden_->Forward(Sinusoid(in.time, dim_)));
  Outputs out = {.time = time_out_->Forward(hidden)};
  if (noise_out_ != nullptr) {
    out.time = out.time + noise_out_->Forward(at::gelu(noise_hidden_->Forward(Sinusoid(in.lowres_noise_level, dim_))));
  }
  if (image_hidden_ != nullptr) {
    const at::Tensor image = at::gelu(image_hidden_->Forward(in.image_embed));
    out.time = out.time + at::where(in.keep_image.view({-1, 1}), image, *null_image_hidden_);
  }

  at::Tensor tokens = time_tokens_->Forward(hidden).unflatten(1, {-1, cond_dim_});
  if (null_image_tokens_ != nullptr) tokens = at::cat({tokens, ImageTokens(in)}, 1);
  if (norm_ != nullptr) out.tokens = norm_->Forward(tokens);
  if (text_tokens_ != nullptr) tokens = at::cat({tokens, TextTokens(in)}, 1);
  out.mid_tokens = mid_norm_->Forward(tokens);
  return out;
}

}  // namespace dalle2
