#include "dalle2/base/status.h"
#include "dalle2/checkpoint/checkpoint.h"
#include "dalle2/encoders/frozen_t5.h"
#include "dalle2/families/dit/pipeline_vae.h"
#include "dalle2/families/dit/pixart_format.h"
#include "dalle2/families/dit/pixart_json.h"
#include "dalle2/model/dit/transformer.h"

namespace dalle2 {
namespace {

absl::Status Write(const Path& file, std::string_view contents) {
  RETURN_IF_ERROR(MakeFolders(file.parent_path()));
  return WriteFileAtomically(file, contents);
}

absl::Status WriteJson(const Path& file, const Json& json) { return Write(file, json.dump(2) + "\n"); }

absl::Status CopyInto(const Path& folder, const Path& file) {
  ASSIGN_OR_RETURN(const std::string contents, ReadFile(file));
  return Write(folder / file.filename(), contents);
}

absl::Status WriteModel(const Path& folder, const DiffusersModel& model) {
  RETURN_IF_ERROR(WriteJson(folder / "config.json", model.config));
  return WriteSafetensors(folder / "diffusion_pytorch_model.safetensors", model.weights, {{"format", "pt"}});
}

absl::Status WriteT5(const Path& folder, const FrozenT5& t5) {
  RETURN_IF_ERROR(CopyInto(folder / "text_encoder", t5.files().model / "config.json"));
  RETURN_IF_ERROR(WriteSafetensors(folder / "text_encoder/model.safetensors", t5.weights(), {{"format", "pt"}}));
  RETURN_IF_ERROR(CopyInto(folder / "tokenizer", t5.files().tokenizer));
  return WriteJson(folder / "tokenizer/tokenizer_config.json", {{"tokenizer_class", "T5Tokenizer"}});
}

// Without those that only training has.
TensorMap TransformerWeights(const PipelineRequest& request) {
  TensorMap weights;
  for (const NamedParameter& named : BuildDitTransformer(request.config.dit()).Parameters())
    weights[named.name] = request.weights.at(named.name);
  return weights;
}

std::string CallOf(const Config& config) {
  const DitConfig& dit = config.dit();
  const int size = config.data().image_size();
  return absl::StrCat("pipe(prompt, height=", size, ", width=", size, ", num_inference_steps=", dit.sampler().steps(),
                      ", guidance_scale=", dit.sampler().cond_scale(),
                      ", max_sequence_length=", dit.transformer().max_text_len(),
                      ", use_resolution_binning=False, clean_caption=False)");
}

}  // namespace

absl::StatusOr<std::string> PixArtFormat::ExportPipeline(const PipelineRequest& request) const {
  const DitConfig& dit = request.config.dit();
  if (request.vae != nullptr && !request.vae->diffusers_config())
    return BadInput(
        "its VAE is a discrete one, which a PixArt pipeline cannot hold. Only a model of pixels, or of an "
        "AutoencoderKL's latents, can be exported.");
  LOG_IF(WARNING, !request.config.encoder().t5_lowercase())
      << "diffusers puts prompts in lower case, and this model was trained without encoder.t5_lowercase. A prompt with "
         "capitals gives another image there.";
  LOG_IF(WARNING, request.config.data().image_size() % 8 != 0)
      << "diffusers generates only sides that are multiples of 8.";
  const Path& folder = request.folder;
  const DiffusersModel vae =
      dit.has_latent() ? UnshiftedVae(*request.vae, dit.latent().scale()) : IdentityVae(ChannelsOf(dit));
  const Json transformer = TransformerJson(dit);
  const Json scheduler = SchedulerJson(dit);
  RETURN_IF_ERROR(WriteModel(folder / "transformer", {transformer, TransformerWeights(request)}));
  RETURN_IF_ERROR(WriteModel(folder / "vae", vae));
  RETURN_IF_ERROR(WriteJson(folder / "scheduler/scheduler_config.json", scheduler));
  RETURN_IF_ERROR(WriteT5(folder, *request.t5));
  // Only PixArt-α's pipeline tells the transformer the image's size.
  const Json index = {
      {"_class_name", dit.transformer().use_additional_conditions() ? "PixArtAlphaPipeline" : "PixArtSigmaPipeline"},
      {"scheduler", Json::array({"diffusers", scheduler["_class_name"]})},
      {"text_encoder", Json::array({"transformers", "T5EncoderModel"})},
      {"tokenizer", Json::array({"transformers", "T5Tokenizer"})},
      {"transformer", Json::array({"diffusers", transformer["_class_name"]})},
      {"vae", Json::array({"diffusers", vae.config["_class_name"]})}};
  RETURN_IF_ERROR(WriteJson(folder / kIndex, index));
  return CallOf(request.config);
}

}  // namespace dalle2
