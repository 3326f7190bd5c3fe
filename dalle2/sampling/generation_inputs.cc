#include "dalle2/sampling/generation_inputs.h"

#include "dalle2/base/status.h"
#include "dalle2/data/batch.h"
#include "dalle2/sampling/image_size.h"
#include "dalle2/sampling/input_files.h"

namespace dalle2 {
namespace {

// The longest of each kind that a stage takes.
SampleSpec Needs(Cascade& cascade) {
  SampleSpec needs;
  for (const Cascade::Stage* stage : cascade.stages()) {
    const SampleSpec own = stage->family()->Inputs().sample;
    needs.context_length = std::max(needs.context_length, own.context_length);
    needs.tokenizer = own.tokenizer;
    needs.always_tokens = own.always_tokens;
    if (stage->traits().follows_prior) needs.image_embed_dim = std::max(needs.image_embed_dim, own.image_embed_dim);
    needs.text_embed_dim = std::max(needs.text_embed_dim, own.text_embed_dim);
    needs.text_encoding_dim = std::max(needs.text_encoding_dim, own.text_encoding_dim);
    needs.empty_text_encoding = needs.empty_text_encoding || own.empty_text_encoding;
  }
  return needs;
}

// Whether --image is given for its embedding alone.
bool MakesVariations(const GenerationRequest& request) {
  return !request.variations_of.empty() && request.strengths.empty();
}

absl::Status ChooseStages(const GenerationRequest& request, Cascade& cascade, GenerationInputs& inputs) {
  if (request.inpaint.empty() != request.mask.empty()) return BadInput("--inpaint and --mask go together.");
  if (MakesVariations(request) && !request.image_embeds.empty())
    return BadInput("--image and --image_embeds say the same. Give one.");
  if (!request.prompts.empty() && (!request.text_embeds.empty() || !request.text_encodings.empty()))
    return BadInput("give prompts, or else --text_embeds and --text_encodings.");
  const bool has_base = !cascade.decoders.empty() && cascade.decoders[0].from_size() == 0;
  if (!request.upsample.empty() && has_base) cascade.decoders.erase(cascade.decoders.begin());
  if (!request.upsample.empty() && cascade.decoders.empty())
    return BadInput("--upsample needs the checkpoint of an upsampler.");
  if (request.upsample.empty() && !has_base && !cascade.decoders.empty()) {
    return BadInput(cascade.decoders[0].folder.string(),
                    " is an upsampler. Add the stages before it to --checkpoint, or give it an image with --upsample.");
  }
  if (cascade.decoders.empty()) {
    if (!cascade.prior || !request.inpaint.empty()) return BadInput("--checkpoint has no decoder. Add one.");
    return absl::OkStatus();
  }
  const bool has_text = !request.prompts.empty() || !request.text_embeds.empty();
  const int64_t length = Needs(cascade).image_embed_dim;
  if (length > 0 && !request.negative_prompts.empty()) inputs.negative_prior = cascade.prior;
  if (length == 0 || MakesVariations(request) || !request.image_embeds.empty() || !has_text) cascade.prior.reset();
  const std::optional<Cascade::Stage>& prior = cascade.prior ? cascade.prior : inputs.negative_prior;
  if (!prior) return absl::OkStatus();
  const int64_t prior_length = prior->family()->Inputs().sample.image_embed_dim;
  if (prior_length == length) return absl::OkStatus();
  return BadInput("the prior's embeddings have length ", prior_length, ", and the decoder takes ", length,
                  ". Give stages of one CLIP.");
}

absl::Status ReadArrays(const GenerationRequest& request, const SampleSpec& needs, TensorMap& rows) {
  const auto read = [&](const char* name, std::string_view flag, const Path& path,
                        const std::vector<int64_t>& shape) -> absl::Status {
    if (path.empty()) return absl::OkStatus();
    if (shape.back() == 0) return BadInput("no stage takes ", flag, ". Leave it out.");
    ASSIGN_OR_RETURN(rows[name], ReadRows(flag, path, shape));
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(read(keys::kImageEmbed, "--image_embeds", request.image_embeds, {needs.image_embed_dim}));
  RETURN_IF_ERROR(read(keys::kTextEmbed, "--text_embeds", request.text_embeds, {needs.text_embed_dim}));
  return read(keys::kTextEncodings, "--text_encodings", request.text_encodings, {-1, needs.text_encoding_dim});
}

// The size in this request of an image that had `trained_side` pixels in training.
ImageSize SizeOf(const GenerationRequest& request, const Cascade& cascade, int64_t trained_side) {
  return request.size ? ScaledSize(cascade, *request.size, trained_side) : ImageSize{trained_side, trained_side};
}

absl::Status ChooseOptions(const GenerationRequest& request, const Cascade& cascade, GenerationInputs& inputs) {
  if (request.size) RETURN_IF_ERROR(At("--size", CheckImageSize(cascade, *request.size)));
  const std::vector<double>& strengths = request.strengths;
  if (!strengths.empty() && cascade.decoders.empty()) return BadInput("--strength needs a decoder in --checkpoint.");
  if (!strengths.empty() && !cascade.decoders[0].traits().is_diffusion)
    return BadInput("--strength is for diffusion models. DALL-E 1 has --prime.");
  if (strengths.size() > 1 && strengths.size() != cascade.decoders.size()) {
    return BadInput("--strength takes one value, or one for each of the ", cascade.decoders.size(),
                    " decoder stages that run.");
  }
  for (const double strength : strengths) {
    const bool in_range = strength > 0 && strength <= 1;
    if (!in_range) return BadInput("--strength is ", strength, ". It must be above 0, and at most 1.");
  }
  for (size_t i = 0; i < cascade.decoders.size(); ++i) {
    const Cascade::Stage& stage = cascade.decoders[i];
    SampleOptions& options = inputs.options[&stage];
    options.inpaint_repeats = request.inpaint_repeats;
    options.size = SizeOf(request, cascade, stage.size());
    if (i < strengths.size()) options.strength = strengths[i];
  }
  return absl::OkStatus();
}

// Of the stage's images.
int Channels(const Cascade::Stage& stage, const GenerationInputs& inputs) {
  const std::shared_ptr<const FrozenVae>& vae = inputs.vaes.at(&stage);
  return vae == nullptr ? stage.family()->Inputs().sample.channels : static_cast<int>(vae->shape().channels);
}

absl::Status ReadImages(const GenerationRequest& request, const Cascade& cascade, GenerationInputs& inputs) {
  TensorMap& rows = inputs.rows;
  if (!request.upsample.empty()) {
    const Cascade::Stage& first = cascade.decoders[0];
    ASSIGN_OR_RETURN(rows[keys::kLowresImage], ReadImage("--upsample", request.upsample, Channels(first, inputs),
                                                         SizeOf(request, cascade, first.from_size())));
  }
  if (!request.prime.empty()) {
    if (cascade.decoders.empty() || cascade.decoders[0].traits().is_diffusion)
      return BadInput("--prime is for DALL-E 1. A diffusion model has --inpaint.");
    const Cascade::Stage& first = cascade.decoders[0];
    ASSIGN_OR_RETURN(rows[keys::kPrimeImage], ReadImage("--prime", request.prime, Channels(first, inputs),
                                                        SizeOf(request, cascade, first.size())));
  }
  if (request.inpaint.empty()) return absl::OkStatus();
  if (std::ranges::any_of(inputs.vaes, [](const auto& entry) { return entry.second != nullptr; }))
    return BadInput("--inpaint needs stages that work on pixels, and one has a VAE. DALL-E 1 has --prime.");
  const Cascade::Stage& last = cascade.decoders.back();
  const ImageSize size = SizeOf(request, cascade, last.size());
  ASSIGN_OR_RETURN(rows[keys::kInpaintImage], ReadImage("--inpaint", request.inpaint, Channels(last, inputs), size));
  ASSIGN_OR_RETURN(const at::Tensor mask, ReadImage("--mask", request.mask, 1, size));
  rows[keys::kInpaintKeep] = mask < 0.5;
  if (rows[keys::kInpaintKeep].all().item<bool>())
    return BadInput("--mask is all dark. Make it white where the image is to be repainted.");
  return absl::OkStatus();
}

absl::Status ChooseStartImage(const GenerationRequest& request, const Cascade& cascade, GenerationInputs& inputs) {
  if (request.strengths.empty()) return absl::OkStatus();
  TensorMap& rows = inputs.rows;
  if (!request.variations_of.empty()) {
    const Cascade::Stage& last = cascade.decoders.back();
    ASSIGN_OR_RETURN(rows[keys::kStartImage], ReadImage("--image", request.variations_of, Channels(last, inputs),
                                                        SizeOf(request, cascade, last.size())));
  } else if (!request.inpaint.empty() || !request.upsample.empty()) {
    rows[keys::kStartImage] = rows.at(request.inpaint.empty() ? keys::kLowresImage : keys::kInpaintImage);
  } else {
    return BadInput("--strength needs an image to start from. Give --image, --inpaint or --upsample.");
  }
  return absl::OkStatus();
}

absl::Status CheckNegativePrompts(const GenerationRequest& request, const SampleSpec& needs, bool has_prior) {
  const size_t count = request.negative_prompts.size();
  if (count > 1 && count != request.prompts.size()) {
    return BadInput("there are ", count, " negative prompts for ", request.prompts.size(),
                    " prompts. Give --negative_prompt once, or once for each prompt.");
  }
  if (count == 0 || has_prior || ReadsText(needs)) return absl::OkStatus();
  return BadInput("no stage that runs reads a prompt. Leave --negative_prompt out",
                  needs.image_embed_dim > 0 ? ", or add a prior to --checkpoint." : ".");
}

// A decoder that reads no text gets a prompt only through the prior, which does not run if an embedding is given.
std::string_view CureForUnreadPrompt(const GenerationRequest& request, const SampleSpec& needs) {
  if (needs.image_embed_dim == 0) return "Leave the prompt out.";
  if (MakesVariations(request)) {
    return "Add --strength, such as 0.6, to start from --image and let a prior in --checkpoint read the prompt. For "
           "variations of the image, leave the prompt out.";
  }
  if (!request.image_embeds.empty())
    return "Leave the prompt out, or leave --image_embeds out and let a prior in --checkpoint read the prompt.";
  return "Add a prior to --checkpoint, or leave the prompt out.";
}

absl::Status AddEncoderInputs(const GenerationRequest& request, const Cascade& cascade, const SampleSpec& needs,
                              GenerationInputs& inputs) {
  const bool embeds_prompt = request.text_embed_replaces_prior && needs.image_embed_dim > 0;
  const bool lacks_embed =
      needs.image_embed_dim > 0 && !cascade.prior && request.image_embeds.empty() && !embeds_prompt;
  if (MakesVariations(request) && !lacks_embed)
    return BadInput(
        "no stage takes the embedding of --image. Leave it out, or add --strength to start from the image.");
  Path picture = lacks_embed ? request.variations_of : Path();
  // An image that is worked on can also say what it shows.
  if (picture.empty() && lacks_embed) picture = request.inpaint.empty() ? request.upsample : request.inpaint;
  if (picture.empty() && lacks_embed) {
    return BadInput("this decoder needs --image_embeds (a .npy whose last dimension is ", needs.image_embed_dim,
                    "), or --image, or --prompt with a prior in --checkpoint.");
  }
  if (!request.prompts.empty() && !ReadsText(needs) && !embeds_prompt)
    return BadInput("no stage that runs reads a prompt. ", CureForUnreadPrompt(request, needs));
  RETURN_IF_ERROR(CheckNegativePrompts(request, needs, inputs.negative_prior.has_value()));
  // Stored encodings need no encoder, unless guidance needs that of the empty caption.
  const bool encodes_empty =
      needs.empty_text_encoding && (request.text_encodings.empty() || cascade.decoders[0].traits().cond_scale != 1);
  if (request.prompts.empty() && request.negative_prompts.empty() && picture.empty() && !encodes_empty)
    return absl::OkStatus();

  ASSIGN_OR_RETURN(inputs.text_encoders, cascade.LoadTextEncoders(request.encoder, needs));
  const SampleSpec& encoded = inputs.text_encoders.spec;
  if (!picture.empty()) {
    ASSIGN_OR_RETURN(inputs.rows[keys::kClipImage], ReadImageForClip("--image", picture, encoded.clip_image_size));
  }
  if (!request.negative_prompts.empty()) {
    inputs.rows[keys::kNegativeTokens] =
        TokenizePrompts(request.negative_prompts, *encoded.tokenizer, encoded.context_length, "negative prompt");
  }
  if (request.prompts.empty()) return absl::OkStatus();
  inputs.rows[keys::kTokens] = TokenizePrompts(request.prompts, *encoded.tokenizer, encoded.context_length);
  if (cascade.decoders.empty() || cascade.decoders[0].traits().clip_candidates <= 1) return absl::OkStatus();
  absl::StatusOr<std::shared_ptr<const FrozenClip>> ranker = cascade.LoadAnyClip(request.encoder);
  RETURN_IF_ERROR(At("--best_of", ranker.status()));
  inputs.ranker = *std::move(ranker);
  inputs.rows[keys::kRankerTokens] =
      TokenizePrompts(request.prompts, inputs.ranker->tokenizer(), inputs.ranker->config().text().context_length());
  return absl::OkStatus();
}

absl::Status CountPictures(const GenerationRequest& request, const Cascade::Stage& first, GenerationInputs& inputs) {
  int64_t conditions = 1;
  for (const auto& [name, rows] : inputs.rows) {
    if (rows.size(0) != 1 && conditions != 1 && rows.size(0) != conditions)
      return BadInput("one input has ", conditions, " rows, and another (", name, ") has ", rows.size(0),
                      ". They must agree.");
    conditions = std::max(conditions, rows.size(0));
  }
  inputs.pictures = conditions * request.count;
  if (request.init_noise.empty()) return absl::OkStatus();
  if (!first.traits().is_diffusion) return BadInput("--init_noise is for diffusion models. Leave it out.");
  const SampleOptions options = inputs.options.contains(&first) ? inputs.options.at(&first) : SampleOptions();
  ASSIGN_OR_RETURN(inputs.init_noise,
                   ReadRows("--init_noise", request.init_noise, first.family()->NoiseShape(options)));
  if (inputs.rows.empty() && request.count == 1) inputs.pictures = inputs.init_noise.size(0);
  if (inputs.init_noise.size(0) == inputs.pictures) return absl::OkStatus();
  return BadInput("--init_noise has ", inputs.init_noise.size(0), " rows, and there are ", inputs.pictures,
                  " images to generate. They must agree.");
}

}  // namespace

bool ReadsText(const SampleSpec& spec) {
  return spec.text_embed_dim + spec.text_encoding_dim > 0 || spec.always_tokens;
}

at::Tensor TokenizePrompts(const std::vector<std::string>& prompts, const Tokenizer& tokenizer, int64_t length,
                           std::string_view called) {
  at::Tensor tokens = at::empty({std::ssize(prompts), length}, at::kLong);
  for (int64_t i = 0; i < tokens.size(0); ++i) {
    const bool whole = tokenizer.Encode(prompts[i], {tokens[i].data_ptr<int64_t>(), static_cast<size_t>(length)});
    LOG_IF(WARNING, !whole) << called << " " << i + 1 << " is cut to " << length << " tokens.";
  }
  return tokens;
}

absl::StatusOr<GenerationInputs> GenerationInputs::Read(const GenerationRequest& request, Cascade& cascade) {
  GenerationInputs inputs;
  RETURN_IF_ERROR(ChooseStages(request, cascade, inputs));
  RETURN_IF_ERROR(ChooseOptions(request, cascade, inputs));
  const SampleSpec needs = Needs(cascade);
  RETURN_IF_ERROR(ReadArrays(request, needs, inputs.rows));
  for (const Cascade::Stage* stage : cascade.stages()) {
    ASSIGN_OR_RETURN(inputs.vaes[stage], cascade.LoadVae(*stage, request.encoder));
  }
  RETURN_IF_ERROR(ReadImages(request, cascade, inputs));
  RETURN_IF_ERROR(ChooseStartImage(request, cascade, inputs));
  RETURN_IF_ERROR(AddEncoderInputs(request, cascade, needs, inputs));
  if (request.prompts.empty() && needs.always_tokens) return BadInput("this model needs --prompt.");
  if (request.prompts.empty() && needs.text_embed_dim > 0 && request.text_embeds.empty())
    return BadInput("the prior needs --prompt, or --text_embeds.");
  if (request.prompts.empty() && needs.text_encoding_dim > 0 && request.text_encodings.empty()) {
    if (cascade.prior || inputs.rows.empty()) return BadInput("this model needs --prompt, or --text_encodings.");
    LOG(INFO) << "There is no prompt, so the decoder samples without its text.";
    inputs.rows[keys::kTextEncodings] = at::zeros({1, 1, needs.text_encoding_dim});
  }
  RETURN_IF_ERROR(CountPictures(request, *cascade.stages()[0], inputs));
  return inputs;
}

}  // namespace dalle2
