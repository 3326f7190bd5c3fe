#include "dalle2/base/status.h"
#include "dalle2/config/fields.h"
#include "dalle2/encoders/frozen_t5.h"
#include "dalle2/families/dit/dit_family.h"
#include "dalle2/families/dit/pipeline_vae.h"
#include "dalle2/families/dit/pixart_format.h"
#include "dalle2/families/dit/pixart_json.h"
#include "dalle2/families/vae/diffusers_vae.h"
#include "dalle2/io/formats/json.h"
#include "dalle2/model/dit/transformer.h"
#include "dalle2/nn/frozen.h"

namespace dalle2 {
namespace {

// The defaults of diffusers' two pipelines.
constexpr double kGuidanceScale = 4.5;
constexpr int kAlphaTokens = 120;
constexpr int kSigmaTokens = 300;
// A start for fine-tuning.
constexpr std::string_view kTraining = "train { batch_size_per_rank: 8 steps: 10000 } optimizer { lr: 2e-5 }";

absl::StatusOr<Json> ReadObject(const Path& folder, const std::string& name) {
  ASSIGN_OR_RETURN(const std::string text, ReadFile(folder / name));
  // A scheduler's config has -Infinity.
  absl::StatusOr<Json> json = ParseJson(AsStrictJson(text, /*quote_non_finite=*/false));
  RETURN_IF_ERROR(At(name, json.status()));
  if (!json->is_object()) return BadInput(name, " is no config of diffusers.");
  return json;
}

// Sets dit.latent and encoder.vae, unless the pipeline works on pixels.
absl::Status ReadVae(const Path& pipeline, Config& config) {
  ASSIGN_OR_RETURN(const Json json, ReadObject(pipeline, "vae/config.json"));
  if (IsIdentityVae(json)) return absl::OkStatus();
  config.mutable_encoder()->set_vae(pipeline);
  ASSIGN_OR_RETURN(const std::optional<AutoencoderKlConfig> sizes, FrozenVae::SizesOf(config.encoder()));
  if (!sizes || sizes->shift_factor != 0) {
    return BadInput(
        "its VAE has a shift_factor, which diffusers' PixArt pipelines pass over and dalle2 applies. If the "
        "model was trained without it, remove it from vae/config.json.");
  }
  config.mutable_dit()->mutable_latent()->set_stride(1 << (sizes->block_out_channels.size() - 1));
  return absl::OkStatus();
}

absl::StatusOr<Config> ConfigOf(const Path& pipeline, const Json& index, std::vector<std::string>& notes) {
  const Json kind = index.value("_class_name", Json());
  if (kind != "PixArtAlphaPipeline" && kind != "PixArtSigmaPipeline") {
    return BadInput("it is a ", kind.dump(),
                    ", and only PixArtAlphaPipeline and PixArtSigmaPipeline can be imported. "
                    "encoder.vae can name any pipeline's folder as it is.");
  }
  Config config;
  RETURN_IF_ERROR(ParseText(kTraining, "", config));
  config.mutable_encoder()->set_t5(pipeline);
  config.mutable_encoder()->set_t5_lowercase(true);
  DitConfig& dit = *config.mutable_dit();
  ASSIGN_OR_RETURN(const Json transformer, ReadObject(pipeline, "transformer/config.json"));
  RETURN_IF_ERROR(At("transformer/config.json", ReadTransformerJson(transformer, dit, notes)));
  RETURN_IF_ERROR(ReadVae(pipeline, config));
  ASSIGN_OR_RETURN(const Json scheduler, ReadObject(pipeline, "scheduler/scheduler_config.json"));
  RETURN_IF_ERROR(At("scheduler/scheduler_config.json", ReadSchedulerJson(scheduler, dit, notes)));
  dit.mutable_transformer()->set_max_text_len(kind == "PixArtAlphaPipeline" ? kAlphaTokens : kSigmaTokens);
  dit.mutable_sampler()->set_cond_scale(kGuidanceScale);
  config.mutable_data()->set_image_size(static_cast<int>(dit.transformer().sample_size() * StrideOf(dit)));
  return config;
}

// The checkpoint records them, so that no other model can take their place unnoticed.
absl::StatusOr<std::vector<FrozenModel>> IdentifyEncoders(const Config& config) {
  const DitFamily family(config);
  ASSIGN_OR_RETURN(const std::shared_ptr<const FrozenT5> t5, FrozenT5::Load(config.encoder()));
  const ModelInputs inputs = family.Inputs();
  RETURN_IF_ERROR(t5->WithOwnInputs(inputs.sample, inputs.t5_dim_key).status());
  std::vector<FrozenModel> frozen = t5->identity();
  if (!config.dit().has_latent()) return frozen;
  ASSIGN_OR_RETURN(const std::shared_ptr<const FrozenVae> vae,
                   FrozenVae::Load(config.encoder().vae(), "", config.encoder()));
  RETURN_IF_ERROR(vae->CheckFits(family));
  frozen.push_back(vae->identity());
  return frozen;
}

// The EMA starts as a copy of the weights, and Adam afresh.
absl::StatusOr<TensorMap> StateOf(const Config& resolved, TensorMap weights) {
  const Network network = BuildDitTransformer(resolved.dit());
  RETURN_IF_ERROR(BindWeights(network.Parameters(), weights, "transformer/"));
  TensorMap state = {{"trainer/updates", at::zeros({})}};
  for (const auto& [name, parameter] : network.Parameters()) {
    state["weights/" + name] = parameter->value;
    if (resolved.ema().enabled()) state["ema/" + name] = parameter->value;
    state["adam_m/" + name] = state["adam_v/" + name] = at::zeros({}).expand(parameter->shape);
    weights.erase(name);
  }
  // PixArt-α's files keep an encoding of no caption, which diffusers does not read either.
  weights.erase("caption_projection.y_embedding");
  if (weights.empty()) return state;
  return BadInput("transformer/ has ", weights.begin()->first, ", for which its config has no place.");
}

}  // namespace

absl::StatusOr<ImportedRuns> PixArtFormat::Import(const ImportRequest& request) const {
  if (!request.config.empty() || request.saved_by)
    return BadInput("a pipeline says its own config. Leave --config and --saved_by out, and give key=value instead.");
  const Path pipeline = std::filesystem::absolute(request.from).lexically_normal();
  ImportedStage stage = {.folder = request.out};
  ASSIGN_OR_RETURN(const Json index, ReadObject(pipeline, kIndex));
  ASSIGN_OR_RETURN(stage.given, ConfigOf(pipeline, index, stage.imported.notes));
  RETURN_IF_ERROR(ApplyOverrides(request.overrides, stage.given));
  if (!stage.given.has_dit()) return BadInput("it has the weights of a dit. Leave out the keys of any other model.");
  ASSIGN_OR_RETURN(const ModelLayout layout, request.lay_out(stage.given));
  stage.config = layout.config;
  ASSIGN_OR_RETURN(stage.frozen, IdentifyEncoders(stage.config));
  ASSIGN_OR_RETURN(TensorMap weights, ReadDiffusersWeights(pipeline / "transformer"));
  ASSIGN_OR_RETURN(stage.imported.state, StateOf(stage.config, std::move(weights)));
  return ImportedRuns{.stages = {std::move(stage)}};
}

}  // namespace dalle2
