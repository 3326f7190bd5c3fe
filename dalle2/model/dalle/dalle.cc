#include "dalle2/model/dalle/dalle.h"

#include "dalle2/data/batch.h"
#include "dalle2/kernels/softmax.h"
#include "dalle2/model/dalle/transformer.h"

namespace dalle2 {
namespace {

at::Tensor MeanCrossEntropy(const at::Tensor& logits, const at::Tensor& labels) {
  return CrossEntropy(logits, labels).mean(1);
}

}  // namespace

// The start token is 0, and padding has a token of its own for each position.
at::Tensor Dalle::Sequence(const at::Tensor& text, const at::Tensor& image_tokens) const {
  const at::Tensor padding = at::arange(text.size(1), text.options()) + config_.num_text_tokens();
  return at::constant_pad_nd(at::cat({at::where(text == 0, padding, text), image_tokens}, 1), {1, 0});
}

Objective::Example Dalle::Prepare(const TensorMap& batch, const Rng& rng, int64_t /*step*/,
                                  const InferFn& /*infer*/) const {
  const at::Tensor keep = rng.Fork("keep_text").Bernoulli(1 - config_.null_cond_prob());
  const at::Tensor sequence = Sequence(batch.at(keys::kTokens) * keep.unsqueeze(1), batch.at(keys::kImageTokens));
  Example example = {PassInputs(config_, {}, sequence.device()), {{"labels", sequence.slice(1, 1)}}};
  example.inputs["tokens"] = sequence.slice(1, 0, -1);
  return example;
}

at::Tensor Dalle::Loss(const TensorMap& outputs, const TensorMap& targets) const {
  const at::Tensor& labels = targets.at("labels");
  const at::Tensor text = MeanCrossEntropy(outputs.at("text_logits"), labels.slice(1, 0, config_.text_seq_len()));
  const at::Tensor image = MeanCrossEntropy(outputs.at("image_logits"), labels.slice(1, config_.text_seq_len()));
  return (text + config_.loss_img_weight() * image) / (1 + config_.loss_img_weight());
}

at::Tensor Dalle::Pick(at::Tensor logits, const at::Tensor& uniform) const {
  const DalleSamplerConfig& sampler = config_.sampler();
  if (sampler.cond_scale() != 1) {
    const Tensors halves = logits.chunk(2);
    logits = halves[1] + (halves[0] - halves[1]) * sampler.cond_scale();
  }
  if (sampler.temperature() == 0) return logits.argmax(1, /*keepdim=*/true);
  const double all = config_.num_text_tokens() + config_.text_seq_len() + config_.num_image_tokens();
  const int64_t wanted =
      sampler.has_top_k() ? sampler.top_k() : static_cast<int64_t>((1 - sampler.filter_thres()) * all);
  const auto [likeliest, tokens] = logits.topk(std::clamp<int64_t>(wanted, 1, logits.size(1)), 1);
  // The largest after Gumbel noise is a draw from the softmax.
  const at::Tensor noised = likeliest / sampler.temperature() - (-uniform.gather(1, tokens).log()).log();
  return tokens.gather(1, noised.argmax(1, /*keepdim=*/true));
}

at::Tensor Dalle::Generate(const TensorMap& batch, const Rng& rng, const InferFn& infer) const {
  return GenerateWith(
      batch, [&](int64_t place) { return rng.Fork("token").Fork(place).DeviceUniform({config_.num_image_tokens()}); },
      infer);
}

at::Tensor Dalle::GenerateWith(const TensorMap& batch, const Noise& noise, const InferFn& infer, bool cached) const {
  const at::Tensor& text = batch.at(keys::kTokens);
  const int64_t places = int64_t{config_.image_fmap_size()} * config_.image_fmap_size();
  const int64_t primed = config_.sampler().has_prime_tokens() ? config_.sampler().prime_tokens() : places * 7 / 16;
  const at::Tensor given =
      batch.contains(keys::kPrimeTokens) ? batch.at(keys::kPrimeTokens).slice(1, 0, primed) : text.slice(1, 0, 0);
  // Guidance runs each caption in the same batch as an empty one, or as the negative prompt.
  const at::Tensor other =
      batch.contains(keys::kNegativeTokens) ? batch.at(keys::kNegativeTokens) : at::zeros_like(text);
  const int64_t copies = config_.sampler().cond_scale() == 1 ? 1 : 2;
  at::Tensor sequence = Sequence(copies == 1 ? text : at::cat({text, other}), given.repeat({copies, 1}));

  TensorMap inputs = PassInputs(config_, {}, text.device());
  for (int64_t place = given.size(1), first = 0; place < places; ++place) {
    inputs["span"] = Span{first, sequence.size(1) - 1, cached}.AsInput();
    inputs["tokens"] = sequence.slice(1, first);
    const at::Tensor token = Pick(infer(inputs).at("image_logits").squeeze(1).to(at::kFloat), noise(place));
    if (cached) first = sequence.size(1);
    sequence = at::cat({sequence, token.repeat({copies, 1})}, 1);
  }
  return sequence.slice(0, 0, text.size(0)).slice(1, -places);
}

}  // namespace dalle2
