// DalleFormat's export: a DALL-E and its VAE, as DALLE-pytorch's generate.py loads them.

#include "dalle2/base/status.h"
#include "dalle2/encoders/encoders.h"
#include "dalle2/families/dalle/dalle_format.h"
#include "dalle2/families/vae/vae_files.h"
#include "dalle2/families/vae/vae_format.h"
#include "dalle2/model/dalle/positions.h"

namespace dalle2 {

absl::StatusOr<ExportPlan> DalleFormat::PlanExport(const PlanRequest& request) const {
  const Config& config = request.stages[0];
  ASSIGN_OR_RETURN(const std::shared_ptr<const FrozenVae> frozen, request.load_vae());
  const VaeConfig& vae = frozen->config().vae();
  const bool is_pretrained = vae.has_openai() || vae.has_vqgan();
  const char* pretrained_class = vae.has_openai() ? "OpenAIDiscreteVAE" : "VQGanVAE";
  ExportPlan plan = {.package = "dalle-pytorch", .version = kExportedDallePytorch};
  plan.config = {{"hparams", FieldsAsJson(config.dalle(), {"num_image_tokens", "image_fmap_size", "null_cond_prob"})},
                 {"vae_params", is_pretrained ? Json() : VaeHparams(vae, config.data().image_size())},
                 {"vae_class_name", is_pretrained ? pretrained_class : "DiscreteVAE"}};
  if (std::ranges::count(config.dalle().attn_types(), DalleConfig::sparse) > 0)
    plan.warnings.emplace_back("dalle.attn_types has sparse, and DeepSpeed's sparse layers see other random blocks.");
  if (vae.has_vqgan()) {
    plan.warnings.emplace_back(
        "the VQGAN's discriminator is not kept. In its .yaml, set lossconfig to `target: "
        "taming.modules.losses.vqperceptual.DummyLoss` alone.");
  }
  if (!config.encoder().tokenizer().empty())
    plan.warnings.push_back(absl::StrCat("give generate.py --hug --bpe_path=", config.encoder().tokenizer(), "."));
  return plan;
}

absl::StatusOr<TensorMap> DalleFormat::Export(const ExportRequest& request) const {
  const Config& config = request.layout.config;
  TensorMap state = request.weights;
  for (const auto& [alias, name] : request.layout.aliases) state[alias] = state.at(name);
  // Python stores the rotary table beside the weights.
  if (config.dalle().rotary_emb())
    state["transformer.pos_emb"] = RotaryAngles(config.dalle()).repeat_interleave(2, 1).unsqueeze(0);
  ASSIGN_OR_RETURN(const std::shared_ptr<const FrozenVae> vae, request.load_vae());
  for (const auto& [name, tensor] : vae->weights()) state[PythonVaeName(vae->config().vae(), name)] = tensor;
  return state;
}

}  // namespace dalle2
