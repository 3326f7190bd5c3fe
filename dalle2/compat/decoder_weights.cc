#include "dalle2/compat/decoder_weights.h"

#include "dalle2/base/status.h"

namespace dalle2 {
namespace {

// Python's U-Net always has these, and ours only if it uses them.
Shapes AlwaysInPython(const UnetConfig& unet) {
  return {{"null_image_embed", {1, unet.num_image_tokens(), unet.cond_dim()}},
          {"null_image_hiddens", {1, 4 * unet.dim()}},
          {"null_text_embed", {1, unet.max_text_len(), unet.cond_dim()}},
          {"norm_cond.weight", {unet.cond_dim()}},
          {"norm_cond.bias", {unet.cond_dim()}}};
}

PythonNames NamesOf(const ModelLayout& layout, int64_t stage) {
  PythonNames names = {
      .prefix = absl::StrCat("unets.", stage, "."),
      .ema_prefix = absl::StrCat(stage, ".ema_model."),
      .schedule = absl::StrCat("noise_schedulers.", stage, "."),
      .optimizer = absl::StrCat("optim", stage),
      .steps = "steps",
      .stage = stage,
      .unused = layout.config.has_imagen() ? layout.python_only : AlwaysInPython(layout.config.decoder().unet())};
  if (layout.config.has_imagen()) {
    names.project = "imagen-pytorch";
    names.version = "2.1.0";
  }
  return names;
}

}  // namespace

int64_t CountUnets(const TorchFile& file) {
  const Pickled& model = file.root()["model"].entries.empty() ? file.root() : file.root()["model"];
  return std::ranges::count_if(model.entries, [](const auto& entry) {
    return entry.first->text.starts_with("unets.") && entry.first->text.ends_with(".null_text_embed");
  });
}

absl::StatusOr<Imported> ImportUnet(const TorchFile& file, const ModelLayout& layout, int64_t stage) {
  if (layout.config.decoder().has_latent())
    return BadInput("DALLE2-pytorch's own VAE is not supported, so its latent stages cannot be imported.");
  return ImportNetwork(file, layout, NamesOf(layout, stage));
}

TensorMap ExportUnet(const ModelLayout& layout, const TensorMap& weights, int64_t stage,
                     std::vector<std::string>& notes) {
  const DecoderConfig& resolved = layout.config.decoder();
  const UnetConfig& unet = resolved.unet();
  const PythonNames names = NamesOf(layout, stage);
  TensorMap state;
  for (const auto& [name, shape] : names.unused) state[names.prefix + name] = at::zeros(shape);
  for (const auto& [name, tensor] : weights) state[names.prefix + name] = tensor;
  if (layout.config.has_imagen()) return state;
  if (resolved.has_latent())
    notes.emplace_back("Python has another kind of VAE for latents, and cannot use this stage with ours.");
  AddSchedule(names.schedule, resolved.diffusion(), layout.alpha_bar, state);
  if (unet.lowres_noise_cond()) {
    const at::Tensor alpha_bar = (1 - at::linspace(1e-4, 0.02, 1000, at::kDouble)).cumprod(0);
    AddSchedule(absl::StrCat("lowres_conds.", stage, ".noise_scheduler."), {},
                {alpha_bar.data_ptr<double>(), alpha_bar.data_ptr<double>() + 1000}, state);
  }

  if (stage > 0 && unet.image_embed_dim() > 0)
    notes.emplace_back("Python cannot load this upsampler: it gives image embeddings to the first U-Net only.");
  if (resolved.normalize_image_embeds() && unet.image_embed_dim() > 0) {
    notes.emplace_back("this decoder expects image embeddings of unit length, and Python will not scale them.");
  }
  if (unet.self_attn_scale() != (unet.cosine_sim_self_attn() ? 16 : 1.0 / unet.attn_dim_head())) {
    notes.emplace_back(
        "Python has no decoder.unet.self_attn_scale, so it will compute something else with these weights.");
  }
  if (unet.init_dim() + (unet.memory_efficient() ? unet.init_dim() : unet.dim() * unet.dim_mults(0)) !=
      2 * unet.dim()) {
    notes.emplace_back(
        "Python cannot load this U-Net: its last block takes 2 * dim channels, whatever init_dim and dim_mults say.");
  }
  return state;
}

}  // namespace dalle2
