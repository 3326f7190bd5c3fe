#include "dalle2/model/prior/network.h"

#include <array>

#include "dalle2/model/prior/layers.h"

namespace dalle2 {
namespace {

// Makes the tokens: the text's encodings, its embedding, the timestep, the noised embedding, and a query.
class Stem : public Module {
 public:
  explicit Stem(const PriorNetworkConfig& config)
      : config_(config),
        query_(QueriesBySelfCond(config) ? nullptr : AddParameter("learned_query", {config.dim()}, Init::Normal())) {
    const int64_t dim = config.dim();
    const bool has_nulls = !config.mask_text();
    if (has_nulls && config.drop_text_embed())
      null_text_ = AddParameter("null_text_embeds", {1, config.num_text_embeds(), dim}, Init::Normal());
    if (has_nulls) null_image_ = AddParameter("null_image_embed", {1, dim}, Init::Normal());
    bias_ = Add<CausalBias>("causal_transformer.rel_pos_bias", config.heads(), config.position_bias_scale());
    if (has_nulls && config.max_text_len() > 0)
      null_encodings_ = AddParameter("null_text_encodings", {1, config.max_text_len(), dim}, Init::Normal());
    if (config.num_text_embeds() > 1) to_text_ = Add<Linear>("to_text_embeds.0", dim, dim * config.num_text_embeds());
    if (config.num_image_embeds() > 1)
      to_image_ = Add<Linear>("to_image_embeds.0", dim, dim * config.num_image_embeds());
    if (config.norm_in())
      norm_ = Add<GainNorm>("causal_transformer.init_norm", dim, config.stable_norms() == PriorNetworkConfig::all);
    const int64_t width = dim * config.num_time_embeds();
    if (config.has_num_timesteps()) {
      time_table_ = AddParameter("to_time_embeds.0.weight", {config.num_timesteps(), width}, Init::Normal());
    } else {
      time_mlp_ = {Add<Linear>("to_time_embeds.0.1.net.0.0", dim, 2 * width),
                   Add<Linear>("to_time_embeds.0.1.net.1.0", 2 * width, 2 * width),
                   Add<Linear>("to_time_embeds.0.1.net.2", 2 * width, width)};
    }
  }

  // The prefix, the samples' own tokens, attention's bias, and its mask if text is masked.
  Tensors Forward(const TensorMap& in, const Rng& rng) const {
    const at::Tensor& noisy = in.at("noisy");
    const int64_t batch = noisy.size(0);
    const at::Tensor keep_text = in.at("keep_text").view({-1, 1, 1});
    at::Tensor prefix = at::empty({1, 0, config_.dim()}, noisy.options());
    Tensors own;
    if (config_.mask_text() && in.contains("text_encodings")) {
      own.push_back(in.at("text_encodings").slice(1, 0, config_.max_text_len()));
    } else if (null_encodings_ != nullptr && in.contains("text_encodings")) {
      // Padding by a negative amount cuts.
      const at::Tensor text = at::constant_pad_nd(in.at("text_encodings"),
                                                  {0, 0, 0, config_.max_text_len() - in.at("text_encodings").size(1)});
      own.push_back(at::where((text != 0).any(2, /*keepdim=*/true) & keep_text, text, *null_encodings_));
    } else if (null_encodings_ != nullptr && rng.drops() && config_.attn_dropout() + config_.ff_dropout() > 0) {
      own.push_back(null_encodings_->expand({batch, -1, -1}));  // Dropout makes them differ between samples.
    } else if (null_encodings_ != nullptr) {
      prefix = Normed(*null_encodings_);
    }
    own.push_back(OrNull(keep_text, AsTokens(to_text_, in.at("text_embed")), null_text_));
    own.push_back(AsTokens(nullptr, Time(in.at("time"))));
    const at::Tensor image = OrNull(in.at("keep_image").view({-1, 1, 1}), AsTokens(to_image_, noisy), null_image_);
    own.push_back(image);
    if (QueriesBySelfCond(config_)) own.push_back(image);
    if (config_.self_cond()) {
      const at::Tensor estimate = in.at("self_cond").unsqueeze(1);
      const bool is_ignored = config_.self_cond_token() == PriorNetworkConfig::zeros_as_query;
      own.push_back(is_ignored ? at::zeros_like(estimate) : estimate);
    }
    if (query_ != nullptr) own.push_back(query_->expand({batch, 1, -1}));
    const at::Tensor tokens = Normed(at::cat(own, 1));
    Tensors out = {prefix, tokens, bias_->Forward(prefix.size(1) + tokens.size(1))};
    if (config_.mask_text()) out.push_back(Mask(in, tokens.size(1)));
    return out;
  }

 private:
  static at::Tensor OrNull(const at::Tensor& keep, const at::Tensor& tokens, const at::Tensor* null) {
    return null == nullptr ? tokens : at::where(keep, tokens, *null);
  }

  // Hides the text's padding, and all of a text that is dropped.
  at::Tensor Mask(const TensorMap& in, int64_t tokens) const {
    const at::Tensor keep_text = in.at("keep_text").unsqueeze(1);
    Tensors seen;
    if (in.contains("text_encodings")) {
      const at::Tensor is_text = (in.at("text_encodings").slice(1, 0, config_.max_text_len()) != 0).any(2);
      seen.push_back(keep_text & is_text);
    }
    seen.push_back(keep_text.expand({-1, config_.num_text_embeds()}));
    const at::Tensor text = at::cat(seen, 1).to(at::kFloat);
    // The null key comes before the text. It and the tokens after the text are always seen.
    return at::constant_pad_nd(text, {1, tokens - text.size(1)}, 1).log().view({-1, 1, 1, 1 + tokens});
  }

  // The residual stream stays in fp32.
  at::Tensor Normed(const at::Tensor& x) const { return norm_ == nullptr ? x : norm_->Forward(x).to(at::kFloat); }

  at::Tensor AsTokens(const Linear* projection, const at::Tensor& x) const {
    return (projection == nullptr ? x : projection->Forward(x)).to(at::kFloat).unflatten(1, {-1, config_.dim()});
  }

  at::Tensor Time(const at::Tensor& t) const {
    if (time_table_ != nullptr) return at::embedding(*time_table_, t);
    return time_mlp_[2]->Forward(
        at::silu(time_mlp_[1]->Forward(at::silu(time_mlp_[0]->Forward(Sinusoid(t, config_.dim()))))));
  }

  PriorNetworkConfig config_;
  const at::Tensor* query_;
  const at::Tensor* null_text_ = nullptr;
  const at::Tensor* null_image_ = nullptr;
  const CausalBias* bias_ = nullptr;
  const at::Tensor* null_encodings_ = nullptr;
  const Linear* to_text_ = nullptr;
  const Linear* to_image_ = nullptr;
  const GainNorm* norm_ = nullptr;
  const at::Tensor* time_table_ = nullptr;
  std::array<const Linear*, 3> time_mlp_{};
};

class Head : public Module {
 public:
  explicit Head(const PriorNetworkConfig& config)
      : norm_(config.norm_out() ? Add<GainNorm>("norm", config.dim(), config.stable_norms() != PriorNetworkConfig::none)
                                : nullptr),
        projection_(config.final_proj() ? Add<Linear>("project_out", config.dim(), config.dim(), Bias::kNo) : nullptr) {
  }

  at::Tensor Forward(at::Tensor x) const {
    if (norm_ != nullptr) x = norm_->Forward(x);
    return projection_ == nullptr ? x : projection_->Forward(x);
  }

 private:
  const GainNorm* norm_;
  const Linear* projection_;
};

}  // namespace

Network BuildPriorNetwork(const PriorConfig& config) {
  const PriorNetworkConfig& net = config.net();
  Network network;
  std::vector<std::string> reads = {"noisy", "time", "text_embed", "keep_text", "keep_image"};
  if (config.condition_on_text_encodings()) reads.emplace_back("text_encodings");
  if (net.self_cond()) reads.emplace_back("self_cond");
  const auto stem = std::make_shared<Stem>(net);
  const auto begin = [stem, reads](const Tensors& in, const Rng& rng) {
    TensorMap named;
    for (size_t i = 0; i < in.size(); ++i) named[reads[i]] = in[i];
    return stem->Forward(named, rng);
  };
  // What a layer reads, and so what the stem writes for the first.
  const auto inputs_of = [&](int layer) {
    std::vector<std::string> names = {absl::StrCat("prefix.", layer), absl::StrCat("tokens.", layer), "bias"};
    if (net.mask_text()) names.emplace_back("mask");
    return names;
  };
  network.Add({"stem", reads, inputs_of(0), begin, stem->Parameters(), stem});

  for (int i = 0; i < net.depth(); ++i) {
    const std::string name = absl::StrCat("causal_transformer.layers.", i);
    const bool last = i + 1 == net.depth();
    std::vector<std::string> writes = {absl::StrCat("tokens.", i + 1)};
    if (!last) writes.push_back(absl::StrCat("prefix.", i + 1));
    const auto layer = std::make_shared<PriorLayer>(net);
    const auto forward = [layer, last](const Tensors& in, const Rng& rng) {
      const Tokens out = layer->Forward({in[0], in[1]}, {in[2], in.size() > 3 ? in[3] : at::Tensor()}, last, rng);
      return last ? Tensors{out.own} : Tensors{out.own, out.prefix};
    };
    network.Add({name, inputs_of(i), writes, forward, layer->Parameters(name), layer});
  }

  const auto head = std::make_shared<Head>(net);
  const auto end = [head](const Tensors& in, const Rng&) { return Tensors{head->Forward(in[0].squeeze(1))}; };
  network.Add(
      {"head", {absl::StrCat("tokens.", net.depth())}, {"output"}, end, head->Parameters("causal_transformer"), head});
  return network;
}

}  // namespace dalle2
