#include "dalle2/sampling/generation_inputs.h"

#include <span>

#include "absl/strings/str_replace.h"
#include "dalle2/base/status.h"
#include "dalle2/data/batch.h"
#include "dalle2/data/transform.h"
#include "dalle2/io/formats/npy.h"
#include "dalle2/training/stepper.h"

namespace dalle2 {
namespace {

// An array of [rows, row_shape...], in which a size of -1 is free. A single row may come without its first dimension.
absl::StatusOr<at::Tensor> ReadRows(std::string_view flag, const Path& path, const std::vector<int64_t>& row_shape) {
  absl::StatusOr<NpyArray> array = ReadNpy(path);
  RETURN_IF_ERROR(At(flag, array.status()));
  std::vector<int64_t> shape = array->shape;
  if (shape.size() == row_shape.size()) shape.insert(shape.begin(), 1);
  const auto fits = [](int64_t size, int64_t wanted) { return wanted < 0 || size == wanted; };
  if (shape.empty() || array->values.empty() || !std::ranges::equal(std::span(shape).subspan(1), row_shape, fits)) {
    return BadInput(flag, ": ", path.string(), " has shape ", FormatShape(array->shape),
                    ", and this model needs rows of ", absl::StrReplaceAll(FormatShape(row_shape), {{"-1", "tokens"}}),
                    ".");
  }
  at::Tensor rows = at::from_blob(array->values.data(), shape).clone();
  if (const at::Tensor bad = ~rows.isfinite().flatten(1).all(1); bad.any().item<bool>()) {
    return BadInput(flag, ": row ", bad.nonzero()[0].item<int64_t>(), " of ", path.string(),
                    " is not finite. Remove it.");
  }
  return rows;
}

// The image's centre, [1, channels, size, size] in [0, 1].
absl::StatusOr<at::Tensor> ReadPicture(std::string_view flag, const Path& path, int channels, int size,
                                       bool for_clip = false) {
  if (path.extension() == ".npy" && !for_clip) return ReadRows(flag, path, {channels, size, size});
  const absl::StatusOr<std::string> bytes = ReadFile(path);
  RETURN_IF_ERROR(At(flag, bytes.status()));
  const at::Tensor pixels = at::empty({1, size, size, channels}, at::kByte);
  DataConfig fit;
  fit.set_image_size(size);
  const absl::StatusOr<EncodedImage> image = EncodedImage::Open(*bytes);
  absl::Status status = image.status();
  if (status.ok())
    status = for_clip ? FitForClip(*image, size, pixels.data_ptr<uint8_t>())
                      : FitPicture(*image, fit, channels, std::nullopt, pixels.data_ptr<uint8_t>());
  if (!status.ok()) return BadInput(flag, ": ", path.string(), ": ", status.message(), ".");
  return ToModelInput({{keys::kImage, pixels}}, at::kCPU).at(keys::kImage);
}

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
  }
  return needs;
}

absl::Status ChooseStages(const GenerationRequest& request, Cascade& cascade) {
  if (request.inpaint.empty() != request.mask.empty()) return BadInput("--inpaint and --mask go together.");
  if (!request.variations_of.empty() && !request.image_embeds.empty())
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
  if (length == 0 || !request.variations_of.empty() || !request.image_embeds.empty() || !has_text)
    cascade.prior.reset();
  if (!cascade.prior) return absl::OkStatus();
  const int64_t prior_length = cascade.prior->family()->Inputs().sample.image_embed_dim;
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

absl::Status ReadPictures(const GenerationRequest& request, const Cascade& cascade, GenerationInputs& inputs) {
  TensorMap& rows = inputs.rows;
  const auto channels = [&](const Cascade::Stage& stage) {
    const std::shared_ptr<const FrozenVae>& vae = inputs.vaes.at(&stage);
    return vae == nullptr ? stage.family()->Inputs().sample.channels : static_cast<int>(vae->shape().channels);
  };
  if (!request.upsample.empty()) {
    ASSIGN_OR_RETURN(
        rows[keys::kLowresImage],
        ReadPicture("--upsample", request.upsample, channels(cascade.decoders[0]), cascade.decoders[0].from_size()));
  }
  if (!request.prime.empty()) {
    if (cascade.decoders.empty() || cascade.decoders[0].traits().is_diffusion)
      return BadInput("--prime is for DALL-E 1. A diffusion model has --inpaint.");
    ASSIGN_OR_RETURN(rows[keys::kPrimeImage],
                     ReadPicture("--prime", request.prime, channels(cascade.decoders[0]), cascade.decoders[0].size()));
  }
  if (request.inpaint.empty()) return absl::OkStatus();
  if (std::ranges::any_of(inputs.vaes, [](const auto& entry) { return entry.second != nullptr; }))
    return BadInput("--inpaint needs stages that work on pixels, and one has a VAE. DALL-E 1 has --prime.");
  const Config& last = cascade.decoders.back().config;
  ASSIGN_OR_RETURN(rows[keys::kInpaintImage], ReadPicture("--inpaint", request.inpaint,
                                                          channels(cascade.decoders.back()), last.data().image_size()));
  ASSIGN_OR_RETURN(const at::Tensor mask, ReadPicture("--mask", request.mask, 1, last.data().image_size()));
  rows[keys::kInpaintKeep] = mask < 0.5;
  if (rows[keys::kInpaintKeep].all().item<bool>())
    return BadInput("--mask is all dark. Make it white where the image is to be repainted.");
  return absl::OkStatus();
}

at::Tensor Tokenized(const std::vector<std::string>& prompts, const Tokenizer& tokenizer, int64_t length) {
  at::Tensor tokens = at::empty({std::ssize(prompts), length}, at::kLong);
  for (int64_t i = 0; i < tokens.size(0); ++i) {
    const bool whole = tokenizer.Encode(prompts[i], {tokens[i].data_ptr<int64_t>(), static_cast<size_t>(length)});
    LOG_IF(WARNING, !whole) << "prompt " << i + 1 << " is cut to " << length << " tokens.";
  }
  return tokens;
}

absl::Status AddEncoderInputs(const GenerationRequest& request, const Cascade& cascade, const SampleSpec& needs,
                              GenerationInputs& inputs) {
  const bool lacks_embed = needs.image_embed_dim > 0 && !cascade.prior && request.image_embeds.empty();
  Path picture = request.variations_of;
  if (!picture.empty() && !lacks_embed) return BadInput("no stage takes the embedding of --image. Leave it out.");
  // An image that is worked on can also say what it shows.
  if (picture.empty() && lacks_embed) picture = request.inpaint.empty() ? request.upsample : request.inpaint;
  if (picture.empty() && lacks_embed) {
    return BadInput("this decoder needs --image_embeds (a .npy whose last dimension is ", needs.image_embed_dim,
                    "), or --image, or --prompt with a prior in --checkpoint.");
  }
  if (!request.prompts.empty() && needs.text_embed_dim + needs.text_encoding_dim == 0 && !needs.always_tokens)
    return BadInput(
        "no stage that runs reads a prompt. Add a prior to --checkpoint, and give no --image or --image_embeds.");
  if (request.prompts.empty() && picture.empty()) return absl::OkStatus();

  ASSIGN_OR_RETURN(inputs.text_encoders, cascade.LoadTextEncoders(request.encoder, needs));
  const SampleSpec& encoded = inputs.text_encoders.spec;
  if (!picture.empty()) {
    ASSIGN_OR_RETURN(inputs.rows[keys::kClipImage],
                     ReadPicture("--image", picture, 3, encoded.clip_image_size, /*for_clip=*/true));
  }
  if (request.prompts.empty()) return absl::OkStatus();
  inputs.rows[keys::kTokens] = Tokenized(request.prompts, *encoded.tokenizer, encoded.context_length);
  if (cascade.decoders.empty() || cascade.decoders[0].traits().clip_candidates <= 1) return absl::OkStatus();
  absl::StatusOr<std::shared_ptr<const FrozenClip>> ranker = cascade.LoadAnyClip(request.encoder);
  RETURN_IF_ERROR(At("--best_of", ranker.status()));
  inputs.ranker = *std::move(ranker);
  inputs.rows[keys::kRankerTokens] =
      Tokenized(request.prompts, inputs.ranker->tokenizer(), inputs.ranker->config().text().context_length());
  return absl::OkStatus();
}

absl::Status CountPictures(const GenerationRequest& request, const Family& first, GenerationInputs& inputs) {
  int64_t conditions = 1;
  for (const auto& [name, rows] : inputs.rows) {
    if (rows.size(0) != 1 && conditions != 1 && rows.size(0) != conditions)
      return BadInput("one input has ", conditions, " rows, and another (", name, ") has ", rows.size(0),
                      ". They must agree.");
    conditions = std::max(conditions, rows.size(0));
  }
  inputs.pictures = conditions * request.count;
  if (request.init_noise.empty()) return absl::OkStatus();
  if (!first.Traits().is_diffusion) return BadInput("--init_noise is for diffusion models. Leave it out.");
  ASSIGN_OR_RETURN(inputs.init_noise, ReadRows("--init_noise", request.init_noise, first.NoiseShape()));
  if (inputs.rows.empty() && request.count == 1) inputs.pictures = inputs.init_noise.size(0);
  if (inputs.init_noise.size(0) == inputs.pictures) return absl::OkStatus();
  return BadInput("--init_noise has ", inputs.init_noise.size(0), " rows, and there are ", inputs.pictures,
                  " images to generate. They must agree.");
}

}  // namespace

absl::StatusOr<GenerationInputs> GenerationInputs::Read(const GenerationRequest& request, Cascade& cascade) {
  RETURN_IF_ERROR(ChooseStages(request, cascade));
  const SampleSpec needs = Needs(cascade);
  GenerationInputs inputs;
  RETURN_IF_ERROR(ReadArrays(request, needs, inputs.rows));
  for (const Cascade::Stage* stage : cascade.stages()) {
    ASSIGN_OR_RETURN(inputs.vaes[stage], cascade.LoadVae(*stage, request.encoder));
  }
  RETURN_IF_ERROR(ReadPictures(request, cascade, inputs));
  RETURN_IF_ERROR(AddEncoderInputs(request, cascade, needs, inputs));
  if (request.prompts.empty() && needs.always_tokens) return BadInput("this model needs --prompt.");
  if (request.prompts.empty() && needs.text_embed_dim > 0 && request.text_embeds.empty())
    return BadInput("the prior needs --prompt, or --text_embeds.");
  if (request.prompts.empty() && needs.text_encoding_dim > 0 && request.text_encodings.empty()) {
    if (cascade.prior || inputs.rows.empty()) return BadInput("this model needs --prompt, or --text_encodings.");
    LOG(INFO) << "There is no prompt, so the decoder samples without its text.";
    inputs.rows[keys::kTextEncodings] = at::zeros({1, 1, needs.text_encoding_dim});
  }
  RETURN_IF_ERROR(CountPictures(request, *cascade.stages()[0]->family(), inputs));
  return inputs;
}

}  // namespace dalle2
