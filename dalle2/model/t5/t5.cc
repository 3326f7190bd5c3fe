#include "dalle2/model/t5/t5.h"

#include <cmath>

#include "absl/strings/str_cat.h"
#include "dalle2/nn/layers.h"

namespace dalle2 {
namespace {

class RmsNorm : public Module {
 public:
  explicit RmsNorm(const T5Shape& shape)
      : epsilon_(shape.epsilon), weight_(AddParameter("weight", {shape.dim}, Init::Constant(1))) {}
  at::Tensor Forward(const at::Tensor& x) const {
    return x * (x.square().mean(2, /*keepdim=*/true) + epsilon_).rsqrt() * *weight_;
  }

 private:
  double epsilon_;
  const at::Tensor* weight_;
};

// [queries, keys]. Half of the buckets are for each direction: one for each near key, and ever wider ones beyond.
at::Tensor Buckets(const T5Shape& shape, int64_t tokens) {
  const int64_t half = shape.buckets / 2;
  const int64_t exact = half / 2;
  const at::Tensor offset = at::arange(tokens) - at::arange(tokens).unsqueeze(1);
  const at::Tensor distance = offset.abs();
  const double range = std::log(static_cast<double>(shape.max_distance) / static_cast<double>(exact));
  const at::Tensor wide =
      ((distance.clamp_min(1).to(at::kFloat) / exact).log() / range * (half - exact)).to(at::kLong) + exact;
  return (offset > 0) * half + at::where(distance < exact, distance, wide.clamp_max(half - 1));
}

class Stem : public Module {
 public:
  explicit Stem(const T5Shape& shape)
      : shape_(shape),
        table_(AddParameter("shared.weight", {shape.vocab_size, shape.dim}, Init::Normal())),
        bias_(AddParameter("encoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight",
                           {shape.buckets, shape.heads}, Init::Normal())) {}

  // The embeddings, and what every layer adds to its logits.
  Tensors Forward(const at::Tensor& tokens) const {
    const at::Tensor bias =
        at::embedding(*bias_, ToDevice(Buckets(shape_, tokens.size(1)), tokens.device())).permute({2, 0, 1});
    return {at::embedding(*table_, tokens).to(at::kFloat),
            at::where((tokens != 0).view({tokens.size(0), 1, 1, -1}), bias, -1e30).contiguous()};
  }

 private:
  T5Shape shape_;
  const at::Tensor* table_;
  const at::Tensor* bias_;
};

class Layer : public Module {
 public:
  explicit Layer(const T5Shape& shape)
      : heads_(shape.heads),
        attention_norm_(Add<RmsNorm>("0.layer_norm", shape)),
        out_(Add<Linear>("0.SelfAttention.o", shape.heads * shape.head_dim, shape.dim, Bias::kNo)),
        ff_norm_(Add<RmsNorm>("1.layer_norm", shape)),
        up_(Add<Linear>(shape.gated ? "1.DenseReluDense.wi_1" : "1.DenseReluDense.wi", shape.dim, shape.ff_dim,
                        Bias::kNo)),
        gate_(shape.gated ? Add<Linear>("1.DenseReluDense.wi_0", shape.dim, shape.ff_dim, Bias::kNo) : nullptr),
        down_(Add<Linear>("1.DenseReluDense.wo", shape.ff_dim, shape.dim, Bias::kNo)) {
    for (const std::string name : {"q", "k", "v"})
      qkv_.push_back(Add<Linear>("0.SelfAttention." + name, shape.dim, shape.heads * shape.head_dim, Bias::kNo));
  }

  at::Tensor Forward(at::Tensor x, const at::Tensor& bias) const {
    at::Tensor h = attention_norm_->Forward(x);
    const auto project = [&](int which) { return SplitHeads(qkv_[which]->Forward(h), heads_); };
    x = x + out_->Forward(MergeHeads(at::scaled_dot_product_attention(project(0), project(1), project(2), bias, 0,
                                                                      /*is_causal=*/false, /*scale=*/1.0)));
    h = ff_norm_->Forward(x);
    return x + down_->Forward(gate_ == nullptr ? up_->Forward(h).relu()
                                               : up_->Forward(h) * at::gelu(gate_->Forward(h), "tanh"));
  }

 private:
  int64_t heads_;
  const RmsNorm* attention_norm_;
  std::vector<const Linear*> qkv_;
  const Linear* out_;
  const RmsNorm* ff_norm_;
  const Linear* up_;
  const Linear* gate_;
  const Linear* down_;
};

}  // namespace

Network BuildT5(const T5Shape& shape) {
  Network network;
  std::string value = "stem";
  const auto stem = std::make_shared<Stem>(shape);
  network.Add({value,
               {"tokens"},
               {value, "bias"},
               [stem](const Tensors& in, const Rng&) { return stem->Forward(in[0]); },
               stem->Parameters(),
               stem});
  for (int64_t i = 0; i < shape.layers; ++i) {
    const std::string name = absl::StrCat("encoder.block.", i, ".layer");
    const auto layer = std::make_shared<Layer>(shape);
    const auto forward = [layer](const Tensors& in, const Rng&) { return Tensors{layer->Forward(in[0], in[1])}; };
    network.Add({name, {std::exchange(value, name), "bias"}, {name}, forward, layer->Parameters(name), layer});
  }
  const auto norm = std::make_shared<RmsNorm>(shape);
  const auto forward = [norm](const Tensors& in, const Rng&) {
    return Tensors{norm->Forward(in[0]) * (in[1] != 0).unsqueeze(2)};
  };
  network.Add(
      {"norm", {value, "tokens"}, {"text_encodings"}, forward, norm->Parameters("encoder.final_layer_norm"), norm});
  return network;
}

}  // namespace dalle2
