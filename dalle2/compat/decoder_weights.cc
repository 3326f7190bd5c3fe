#include "dalle2/compat/decoder_weights.h"

#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "dalle2/base/status.h"

namespace dalle2 {
namespace {

using Shapes = std::map<std::string, std::vector<int64_t>>;

constexpr std::string_view kUnet = "unets.0.";
// The mathematics has changed under the same keys between releases, so matching keys prove nothing.
constexpr std::string_view kTestedVersion = "1.15.6";
constexpr std::string_view kCure = " Give the config that it was trained with.";

// Python's U-Net always has these, and ours only if it uses them.
Shapes AlwaysInPython(const UnetConfig& unet) {
  return {{"null_image_embed", {1, unet.num_image_tokens(), unet.cond_dim()}},
          {"null_image_hiddens", {1, 4 * unet.dim()}},
          {"null_text_embed", {1, unet.max_text_len(), unet.cond_dim()}},
          {"norm_cond.weight", {unet.cond_dim()}},
          {"norm_cond.bias", {unet.cond_dim()}}};
}

absl::StatusOr<at::Tensor> Read(const TorchFile& file, const Pickled& value, const std::string& key,
                                at::IntArrayRef shape) {
  if (value.kind == Pickled::Kind::kNone) return BadInput("it has no ", key, ".", kCure);
  const absl::StatusOr<at::Tensor> tensor = file.Tensor(value);
  RETURN_IF_ERROR(At(key, tensor.status()));
  if (tensor->sizes() != shape) {
    return BadInput(key, " is [", absl::StrJoin(tensor->sizes(), ", "), "], and the config makes it [",
                    absl::StrJoin(shape, ", "), "].", kCure);
  }
  if (!tensor->isfinite().all().item<bool>()) return BadInput(key, " is not finite. Import an earlier checkpoint.");
  return tensor->to(at::kFloat);
}

// The first U-Net's keys, in the order of its parameters(), with their numbers of dimensions.
absl::StatusOr<std::vector<std::pair<std::string, int64_t>>> UnetKeys(const TorchFile& file, const Pickled& model,
                                                                      const Shapes& known,
                                                                      std::vector<std::string>& notes) {
  std::vector<std::pair<std::string, int64_t>> keys;
  bool more_unets = false;
  for (const auto& [key, value] : model.entries) {
    std::string_view name = key->text;
    more_unets = more_unets || name.starts_with("unets.1.");
    if (!absl::ConsumePrefix(&name, kUnet)) continue;
    if (!known.contains(std::string(name)))
      return BadInput("it has ", key->text, ", and the config's U-Net does not.", kCure);
    ASSIGN_OR_RETURN(const at::Tensor tensor, file.Tensor(*value));
    keys.emplace_back(name, tensor.dim());
  }
  if (keys.empty()) return BadInput("it has no key that starts with ", kUnet, " Give a file of a decoder.");
  if (more_unets) notes.emplace_back("it holds a cascade, and only the first U-Net is imported.");
  return keys;
}

// The optimizer's state is keyed by each parameter's place. With weight decay, the matrices come first.
absl::Status ImportAdam(const TorchFile& file, std::vector<std::pair<std::string, int64_t>> keys, const Shapes& shapes,
                        ImportedDecoder& out) {
  const Pickled& optimizer = file.root()["optim0"];
  const Pickled& state = optimizer["state"];
  if (state.entries.empty()) out.notes.emplace_back("it has no optimizer state, so Adam would start afresh.");
  if (optimizer["param_groups"].items.size() == 2)
    std::ranges::stable_partition(keys, [](const auto& key) { return key.second >= 2; });
  out.state["trainer/updates"] = at::zeros({});
  for (int64_t place = 0; place < std::ssize(keys); ++place) {
    const std::string& name = keys[place].first;
    const auto shape = shapes.find(name);
    if (shape == shapes.end()) continue;
    for (const auto& [ours, theirs] : {std::pair{"adam_m/", "exp_avg"}, {"adam_v/", "exp_avg_sq"}}) {
      at::Tensor& moment = out.state[ours + name] = at::zeros({}).expand(shape->second);
      if (state[place].entries.empty()) continue;
      ASSIGN_OR_RETURN(moment, Read(file, state[place][theirs], absl::StrCat(theirs, " of ", name), shape->second));
    }
    // A number before PyTorch 1.12, and a tensor since.
    const Pickled& updates = state[place]["step"];
    const at::Tensor count = file.Tensor(updates).value_or(at::full({}, updates.integer)).to(at::kFloat).sum();
    out.state["trainer/updates"] = at::maximum(out.state["trainer/updates"], count);
  }
  return absl::OkStatus();
}

// NoiseScheduler's buffers, which Python stores beside the weights.
TensorMap ScheduleBuffers(const DiffusionConfig& config, const std::vector<double>& alpha_bar) {
  const at::Tensor now = at::tensor(alpha_bar, at::kDouble);
  const at::Tensor before = at::constant_pad_nd(now, {1, -1}, 1);
  const at::Tensor betas = 1 - now / before;
  const at::Tensor variance = betas * (1 - before) / (1 - now);
  return {{"betas", betas},
          {"alphas_cumprod", now},
          {"alphas_cumprod_prev", before},
          {"sqrt_alphas_cumprod", now.sqrt()},
          {"sqrt_one_minus_alphas_cumprod", (1 - now).sqrt()},
          {"log_one_minus_alphas_cumprod", (1 - now).log()},
          {"sqrt_recip_alphas_cumprod", now.rsqrt()},
          {"sqrt_recipm1_alphas_cumprod", (1 / now - 1).sqrt()},
          {"posterior_variance", variance},
          {"posterior_log_variance_clipped", variance.clamp_min(1e-20).log()},
          {"posterior_mean_coef1", betas * before.sqrt() / (1 - now)},
          {"posterior_mean_coef2", (1 - before) * (1 - betas).sqrt() / (1 - now)},
          {"p2_loss_weight", (config.p2_loss_weight_k() + now / (1 - now)).pow(-config.p2_loss_weight_gamma())}};
}

}  // namespace

absl::StatusOr<ImportedDecoder> ImportDecoder(const TorchFile& file, const Config& resolved, const Shapes& shapes,
                                              const std::vector<double>& alpha_bar) {
  const Pickled& root = file.root();
  const bool bare = root["model"].entries.empty();
  const Pickled& model = bare ? root : root["model"];
  ImportedDecoder out;
  Shapes known = shapes;
  known.merge(AlwaysInPython(resolved.decoder().unet()));
  if (!bare && root["version"].text != kTestedVersion) {
    return BadInput("it was saved by DALLE2-pytorch '", root["version"].text, "', and only ", kTestedVersion,
                    " has been tested. ", "If that release loads it and samples well, save it again from there.");
  }
  ASSIGN_OR_RETURN(const auto keys, UnetKeys(file, model, known, out.notes));
  if (bare)
    out.notes.push_back(
        absl::StrCat("it names no version, and is read as DALLE2-pytorch ", kTestedVersion, " would read it."));

  const at::Tensor schedule = at::tensor(alpha_bar, at::kDouble).to(at::kFloat);
  const std::string schedule_key = "noise_schedulers.0.alphas_cumprod";
  ASSIGN_OR_RETURN(const at::Tensor theirs, Read(file, model[schedule_key], schedule_key, schedule.sizes()));
  if (!at::allclose(theirs, schedule, 0, 2e-3))
    return BadInput("its noise schedule is not the config's beta_schedule.", kCure);

  const Pickled& ema = root["ema"];
  if (ema.entries.empty() == resolved.ema().enabled()) {
    out.notes.emplace_back(ema.entries.empty() ? "it has no EMA, so that starts as a copy of the weights."
                                               : "its EMA is left out, as the config turns the EMA off.");
  }
  for (const auto& [name, shape] : shapes) {
    const std::string key = absl::StrCat(kUnet, name);
    ASSIGN_OR_RETURN(out.state["weights/" + name], Read(file, model[key], key, shape));
    if (!resolved.ema().enabled()) continue;
    const std::string averaged = "0.ema_model." + name;
    ASSIGN_OR_RETURN(out.state["ema/" + name], Read(file, ema.entries.empty() ? model[key] : ema[averaged], averaged, shape));
  }
  RETURN_IF_ERROR(ImportAdam(file, keys, shapes, out));
  if (const absl::StatusOr<at::Tensor> steps = file.Tensor(root["steps"]); steps.ok() && steps->numel() > 0) {
    out.step = std::max<int64_t>(steps->flatten()[0].item<int64_t>(), 0);
  }
  return out;
}

TensorMap ExportDecoder(const DecoderConfig& resolved, const TensorMap& weights, const std::vector<double>& alpha_bar,
                        std::vector<std::string>& notes) {
  const UnetConfig& unet = resolved.unet();
  TensorMap state;
  for (const auto& [name, shape] : AlwaysInPython(unet)) state[absl::StrCat(kUnet, name)] = at::zeros(shape);
  for (const auto& [name, tensor] : weights) state[absl::StrCat(kUnet, name)] = tensor;
  for (const auto& [name, buffer] : ScheduleBuffers(resolved.diffusion(), alpha_bar))
    state["noise_schedulers.0." + name] = buffer.to(at::kFloat);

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
