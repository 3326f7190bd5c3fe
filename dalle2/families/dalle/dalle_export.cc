// DalleFormat's export.

#include "dalle2/base/status.h"
#include "dalle2/compat/hparams.h"
#include "dalle2/encoders/encoders.h"
#include "dalle2/families/dalle/dalle_format.h"
#include "dalle2/families/vae/vae_files.h"
#include "dalle2/families/vae/vae_format.h"
#include "dalle2/model/dalle/positions.h"

namespace dalle2 {
namespace {

c10::IValue DalleCheckpoint(const Config& config, const Config& vae, const TensorMap& state) {
  const char* pretrained = vae.vae().has_openai() ? "OpenAIDiscreteVAE" : "VQGanVAE";
  const bool discrete = !vae.vae().has_openai() && !vae.vae().has_vqgan();
  return DictOf(
      {{"hparams", Hparams(config.dalle(), {"num_image_tokens", "image_fmap_size", "null_cond_prob", "sampler"})},
       {"vae_params", discrete ? c10::IValue(VaeHparams(vae)) : c10::IValue()},
       {"vae_class_name", discrete ? "DiscreteVAE" : pretrained},
       {"version", "1.6.6"},
       {"epoch", 0},
       {"weights", DictOf({state.begin(), state.end()})}});
}

}  // namespace

absl::StatusOr<Exported> DalleFormat::Export(const ExportRequest& request) const {
  const Config& config = request.layout.config;
  TensorMap state = request.weights;
  for (const auto& [alias, name] : request.layout.aliases) state[alias] = state.at(name);
  // Python stores the rotary table beside the weights.
  if (config.dalle().rotary_emb())
    state["transformer.pos_emb"] = RotaryAngles(config.dalle()).repeat_interleave(2, 1).unsqueeze(0);
  ASSIGN_OR_RETURN(const std::shared_ptr<const FrozenVae> vae, request.load_vae());
  for (const auto& [name, tensor] : vae->weights()) state[PythonVaeName(vae->config().vae(), name)] = tensor;
  Config vae_config = vae->config();
  vae_config.mutable_data()->set_image_size(config.data().image_size());
  LOG_IF(WARNING, vae_config.vae().has_vqgan())
      << "the VQGAN's discriminator is not kept. In its .yaml, set lossconfig to `target: "
         "taming.modules.losses.vqperceptual.DummyLoss` alone.";
  LOG_IF(WARNING, std::ranges::count(config.dalle().attn_types(), DalleConfig::sparse) > 0)
      << "DeepSpeed's sparse layers see other random blocks than ours.";
  return Exported{state, DalleCheckpoint(config, vae_config, state)};
}

}  // namespace dalle2
