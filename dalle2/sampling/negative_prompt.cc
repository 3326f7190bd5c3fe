#include "dalle2/sampling/negative_prompt.h"

#include "dalle2/base/status.h"
#include "dalle2/data/batch.h"

namespace dalle2 {
namespace {

bool ReadsNegativeImageEmbed(const Cascade::Stage& stage, const GenerationInputs& inputs) {
  return inputs.negative_prior && stage.traits().follows_prior && stage.family()->Inputs().sample.image_embed_dim > 0;
}

}  // namespace

absl::Status CheckNegativePromptGuides(Cascade& cascade, const GenerationInputs& inputs) {
  if (!inputs.rows.contains(keys::kNegativeTokens)) return absl::OkStatus();
  std::vector<const Cascade::Stage*> unguided;
  bool guides = false;
  bool decoder_can_be_guided = false;
  for (const Cascade::Stage* stage : cascade.stages()) {
    if (!ReadsText(stage->family()->Inputs().sample) && !ReadsNegativeImageEmbed(*stage, inputs)) continue;
    const SamplingTraits traits = stage->traits();
    if (traits.cond_scale == 1) {
      unguided.push_back(stage);
    } else {
      guides = true;
    }
    if (traits.role == SamplingTraits::Role::kImageGenerator && traits.can_be_guided) decoder_can_be_guided = true;
  }
  if (guides) {
    for (const Cascade::Stage* stage : unguided)
      LOG(INFO) << stage->folder.string()
                << " samples without guidance, so the negative prompt guides only the other stages.";
    return absl::OkStatus();
  }
  if (decoder_can_be_guided || cascade.decoders.empty()) {
    return BadInput("--negative_prompt works through guidance, and the guidance scale is 1. Add ",
                    decoder_can_be_guided ? "--cond_scale=3" : "--prior_cond_scale=3", ", for example.");
  }
  return BadInput(
      "--negative_prompt works through guidance, which needs a model that is trained both with and without its "
      "condition. Leave it out, or train with the model's cond_drop_prob or null_cond_prob above 0.");
}

bool NeedsNegativeImageEmbed(const Cascade& cascade, const GenerationInputs& inputs) {
  return std::ranges::any_of(cascade.decoders, [&](const Cascade::Stage& stage) {
    return ReadsNegativeImageEmbed(stage, inputs) && stage.traits().cond_scale != 1;
  });
}

void EncodeNegativePrompt(const Encoders& text_encoders, const Family& family, const Executor::Options& options,
                          const at::Tensor& tokens, TensorMap& batch) {
  Encoders encoders = text_encoders;
  encoders.vae = nullptr;
  const TensorMap negative = encoders.Encode(family, ToModelInput({{keys::kTokens, tokens}}, options.device), options);
  for (const auto& [from, to] : {std::pair{keys::kTokens, keys::kNegativeTokens},
                                 {keys::kTextEmbed, keys::kNegativeTextEmbed},
                                 {keys::kTextEncodings, keys::kNegativeTextEncodings}}) {
    if (negative.contains(from)) batch[to] = negative.at(from);
  }
  if (!batch.contains(keys::kTextEncodings) || !batch.contains(keys::kNegativeTextEncodings)) return;
  // Both prompts pass through the network in one batch, so the shorter is padded. Zeros are no tokens.
  const int64_t length = std::max(batch[keys::kTextEncodings].size(1), batch[keys::kNegativeTextEncodings].size(1));
  for (const char* name : {keys::kTextEncodings, keys::kNegativeTextEncodings})
    batch[name] = at::constant_pad_nd(batch[name], {0, 0, 0, length - batch[name].size(1)});
}

}  // namespace dalle2
