#include "dalle2/model/vae/discrete.h"

#include <cmath>

#include "absl/strings/str_cat.h"
#include "dalle2/data/batch.h"
#include "dalle2/nn/layers.h"

namespace dalle2 {
namespace {

class ResBlock : public Module {
 public:
  explicit ResBlock(int64_t dim)
      : first_(Add<Conv2d>("net.0", dim, dim, ConvOptions{.kernel = 3})),
        second_(Add<Conv2d>("net.2", dim, dim, ConvOptions{.kernel = 3})),
        third_(Add<Conv2d>("net.4", dim, dim)) {}
  at::Tensor Forward(const at::Tensor& x) const {
    return third_->Forward(second_->Forward(first_->Forward(x).relu()).relu()) + x;
  }

 private:
  const Conv2d* first_;
  const Conv2d* second_;
  const Conv2d* third_;
};

class TransposedConv : public Module {
 public:
  TransposedConv(int64_t in, int64_t out)
      : weight_(AddParameter("weight", {in, out, 4, 4}, ByFanIn(16 * out))),
        bias_(AddParameter("bias", {out}, ByFanIn(16 * out))) {}
  at::Tensor Forward(const at::Tensor& x) const { return at::conv_transpose2d(x, *weight_, *bias_, 2, 1).relu(); }

 private:
  const at::Tensor* weight_;
  const at::Tensor* bias_;
};

// Colours go to [-1, 1], and opacity stays as it is.
at::Tensor Normalized(const at::Tensor& image) {
  return at::cat({image.slice(1, 0, 3) * 2 - 1, image.slice(1, 3)}, 1).contiguous(at::MemoryFormat::ChannelsLast);
}
at::Tensor Restored(const at::Tensor& output) {
  const at::Tensor wide = output.to(at::kFloat);
  return at::cat({(wide.slice(1, 0, 3) + 1) / 2, wide.slice(1, 3)}, 1);
}

// It is 0, with the gradient of `x`.
at::Tensor GradientOf(const at::Tensor& x) { return x - x.detach(); }

}  // namespace

DiscreteVae::DiscreteVae(const DiscreteVaeConfig& config)
    : Vae({config.num_tokens(), config.codebook_dim(), int64_t{1} << config.num_layers(), config.channels()}),
      config_(config),
      codebook_(AddParameter("codebook.weight", {config.num_tokens(), config.codebook_dim()}, Init::Normal())) {
  const int64_t hidden = config.hidden_dim();
  const auto next_in = [this] { return absl::StrCat("encoder.", encoder_.size() - 1); };
  const auto next_out = [this] { return absl::StrCat("decoder.", decoder_.size()); };
  encoder_.push_back({"normalize", Normalized});
  for (int i = 0; i < config.num_layers(); ++i) {
    Append<Conv2d>(encoder_, next_in() + ".0", i == 0 ? config.channels() : hidden, hidden,
                   ConvOptions{.kernel = 4, .stride = 2});
    Then(encoder_, at::relu);
  }
  if (config.num_resnet_blocks() > 0) Append<Conv2d>(decoder_, next_out(), config.codebook_dim(), hidden);
  for (int i = 0; i < config.num_resnet_blocks(); ++i) {
    Append<ResBlock>(encoder_, next_in(), hidden);
    Append<ResBlock>(decoder_, next_out(), hidden);
  }
  Append<Conv2d>(encoder_, next_in(), hidden, config.num_tokens());
  for (int i = 0; i < config.num_layers(); ++i)
    Append<TransposedConv>(decoder_, next_out() + ".0", decoder_.empty() ? config.codebook_dim() : hidden, hidden);
  Append<Conv2d>(decoder_, next_out(), hidden, config.channels());
  Then(decoder_, Restored);
}

Tensors DiscreteVae::Choose(const at::Tensor& encoded, const at::Tensor& gumbel, const at::Tensor& temperature) const {
  const at::Tensor logits = ToTokens(encoded).to(at::kFloat);
  const at::Tensor tau = PerSample(temperature, logits);
  at::Tensor choice = ((logits + gumbel) / tau).softmax(2);
  if (config_.straight_through()) {
    const at::Tensor hard = at::zeros_like(choice).scatter_(2, choice.argmax(2, /*keepdim=*/true), 1);
    if (config_.reinmax()) {  // Liu et al. (2023), algorithm 2.
      const at::Tensor middle = ((hard + (logits.detach() / tau).softmax(2)) / 2).clamp_min(1e-20).log();
      choice = 2 * (middle + GradientOf(logits)).softmax(2) - 0.5 * logits.softmax(2);
    }
    choice = hard + GradientOf(choice);
  }
  at::Tensor divergence = at::zeros_like(temperature);
  if (config_.kl_div_loss_weight() > 0) {
    const at::Tensor log_q = logits.log_softmax(2);
    divergence = (log_q.exp() * (log_q + std::log(config_.num_tokens()))).sum({1, 2});
  }
  return {ToMap(at::matmul(choice, *codebook_), encoded), logits.argmax(2), divergence};
}

Network DiscreteVae::BuildNetwork(const DiscreteVaeConfig& config) {
  const auto vae = std::make_shared<DiscreteVae>(config);
  const auto parameters_of = [&](const std::string& name) {
    std::vector<NamedParameter> own = vae->Parameters();
    std::erase_if(own, [&](const NamedParameter& named) { return !named.name.starts_with(name + "."); });
    return own;
  };
  Network network;
  const auto add = [&](const Steps& steps, std::string value, const std::string& last) {
    for (const Step& step : steps) {
      const std::string writes = &step == &steps.back() ? last : step.name;
      network.Add({step.name,
                   {std::exchange(value, writes)},
                   {writes},
                   [&step](const Tensors& in, const Rng&) { return Tensors{step.run(in[0])}; },
                   parameters_of(step.name),
                   vae});
    }
  };
  add(vae->encoder_, "image", "logits");
  network.Add({"codebook",
               {"logits", "gumbel", "temperature"},
               {"latent", "tokens", "divergence"},
               [vae](const Tensors& in, const Rng&) { return vae->Choose(in[0], in[1], in[2]); },
               parameters_of("codebook"),
               vae});
  add(vae->decoder_, "latent", "output");
  return network;
}

double VaeObjective::Temperature(int64_t step) const {
  return std::max(config_.temperature() * std::exp(-config_.anneal_rate() * static_cast<double>(step)),
                  config_.temp_min());
}

Objective::Example VaeObjective::Prepare(const TensorMap& batch, const Rng& rng, int64_t step,
                                         const InferFn& /*infer*/) const {
  const at::Tensor& image = batch.at(keys::kImage);
  const int64_t side = image.size(2) >> config_.num_layers();
  const at::Tensor gumbel =
      rng.Fork("gumbel").DeviceUniform({side * side, config_.num_tokens()}).log_().neg_().log_().neg_();
  return {{{"image", image},
           {"gumbel", gumbel},
           {"temperature", at::full({image.size(0)}, Temperature(step), image.options())}},
          {{"image", image}}};
}

at::Tensor VaeObjective::Loss(const TensorMap& outputs, const TensorMap& targets) const {
  const at::Tensor output = Normalized(outputs.at("output"));
  const at::Tensor image = Normalized(targets.at("image"));
  const at::Tensor error =
      config_.smooth_l1_loss() ? at::smooth_l1_loss(output, image, at::Reduction::None) : (output - image).square();
  return error.mean({1, 2, 3}) + config_.kl_div_loss_weight() * outputs.at("divergence");
}

TensorMap VaeObjective::Reconstruct(const TensorMap& batch, const InferFn& infer) {
  const at::Tensor& image = batch.at(keys::kImage);
  TensorMap outputs = infer({{"image", image},
                             {"gumbel", at::zeros({1}, image.options())},
                             {"temperature", at::full({image.size(0)}, 1e-20, image.options())}});
  outputs["output"] = outputs["output"].clamp(0, 1);
  return outputs;
}

}  // namespace dalle2
