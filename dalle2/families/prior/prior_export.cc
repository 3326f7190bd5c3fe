// PriorFormat's export: a prior as the config and the state_dict of DALLE2-pytorch's DiffusionPrior.

#include "dalle2/base/status.h"
#include "dalle2/compat/dalle2_pytorch.h"
#include "dalle2/compat/dalle2_pytorch_export.h"
#include "dalle2/families/prior/prior_format.h"
#include "dalle2/families/prior/prior_versions.h"

namespace dalle2 {
namespace {

// The versions that brought these to Python's config, or that broke or mended them.
constexpr Version kDdim = {0, 19, 5};
constexpr Version kFinalClamp = {0, 19, 6};
constexpr Version kPaddingGivesNan = {0, 20, 0};
constexpr Version kGuidanceKeepsMask = {0, 22, 0};
constexpr Version kDdimOfXStart = {0, 25, 2};
constexpr Version kDdimOfNoiseBroken = {1, 10, 5};
constexpr Version kDdimOfNoiseMended = {1, 11, 2};

constexpr int kUnusedImageSize = 224;  // Python's config insists on a size, and its prior never reads it.

bool UsesDdim(const PriorConfig& prior) {
  const PriorSamplerConfig& sampler = prior.sampler();
  return sampler.solver() == SamplerConfig::ddim && sampler.has_steps() &&
         sampler.steps() < prior.diffusion().timesteps();
}

bool HasSoundDdim(const Version& version, const PriorConfig& prior) {
  if (prior.diffusion().prediction() != DiffusionConfig::noise) return version >= kDdimOfXStart;
  return version >= kDdim && (version < kDdimOfNoiseBroken || version >= kDdimOfNoiseMended);
}

// The prior as that version would build it from the config that we write.
Config AsBuiltBy(const Version& version, const Config& ours) {
  Config config = ours;
  PriorNetworkConfig& net = *config.mutable_prior()->mutable_net();
  net.clear_cosine_sim();
  net.clear_position_bias_scale();
  net.clear_stable_norms();
  net.clear_mask_text();
  net.clear_drop_text_embed();
  net.clear_self_cond_token();
  config.mutable_prior()->mutable_sampler()->clear_ddim_ends_at_zero();
  config.mutable_prior()->mutable_sampler()->clear_ddim_unclipped_noise();
  std::vector<std::string> notes;
  AdaptPrior(version, config, notes);
  if (!UsesDdim(ours.prior())) *config.mutable_prior()->mutable_sampler() = ours.prior().sampler();
  return config;
}

Misfit MisfitOf(const Config& config, const Version& version) {
  const PriorConfig& prior = config.prior();
  Misfit misfit;
  AddDifferences(config, AsBuiltBy(version, config), misfit);
  const bool drops = prior.text_cond_drop_prob() > 0 || prior.image_cond_drop_prob() > 0;
  if (drops && version >= kLearnedPadding && version < kLearnedNulls)
    misfit.in_network.emplace_back("the learned tokens for dropped conditions");
  if (prior.condition_on_text_encodings() && version >= kPaddingGivesNan && version < kLearnedPadding)
    misfit.in_network.emplace_back("padded text");
  if (prior.condition_on_text_encodings() && prior.sampler().cond_scale() != 1 && version < kGuidanceKeepsMask)
    misfit.in_settings.emplace_back("guidance, which there erases the text's mask");
  if (UsesDdim(prior) && !HasSoundDdim(version, prior))
    misfit.in_settings.emplace_back("having no sound DDIM, so its config samples by DDPM");
  return misfit;
}

// With predict_v, Python's predict_x_start only says that the estimates are not clipped.
bool PredictsXStart(const PriorConfig& prior) {
  const DiffusionConfig::Prediction prediction = prior.diffusion().prediction();
  return prediction == DiffusionConfig::v ? !prior.sampler().clip_estimates() : prediction == DiffusionConfig::x_start;
}

Json PriorSection(const PriorConfig& prior, const Version& version, ExportPlan& plan) {
  const DiffusionConfig& diffusion = prior.diffusion();
  const PriorSamplerConfig& sampler = prior.sampler();
  Json section = {{"net", FieldsAsJson(prior.net(), {"cosine_sim", "position_bias_scale", "stable_norms", "mask_text",
                                                     "drop_text_embed", "self_cond_token"})},
                  {"image_embed_dim", prior.net().dim()},
                  {"image_size", kUnusedImageSize},
                  {"timesteps", diffusion.timesteps()},
                  {"beta_schedule", DiffusionConfig::Schedule_Name(diffusion.beta_schedule())},
                  {"loss_type", DiffusionConfig::Loss_Name(diffusion.loss_type())},
                  {"predict_x_start", PredictsXStart(prior)},
                  {"predict_v", diffusion.prediction() == DiffusionConfig::v},
                  {"init_image_embed_l2norm", sampler.init_image_embed_l2norm()},
                  {"sampling_clamp_l2norm", sampler.sampling_clamp_l2norm()},
                  {"sampling_final_clamp_l2norm", sampler.sampling_final_clamp_l2norm()}};
  section.update(FieldsAsJson(prior, {"normalize_embeds"}));
  if (sampler.has_steps() && HasSoundDdim(version, prior)) section["sample_timesteps"] = sampler.steps();
  section["cond_drop_prob"] = prior.text_cond_drop_prob();
  RemoveIfNewer("sampling_final_clamp_l2norm", kFinalClamp, false, section, plan);
  // MisfitOf has seen to these.
  for (const auto& [key, since] : {std::pair{"text_cond_drop_prob", kLearnedNulls},
                                   {"image_cond_drop_prob", kLearnedNulls},
                                   {"predict_v", kPredictV}})
    RemoveIfNewer(key, since, nullptr, section, plan);
  for (const auto& [key, since] :
       {std::pair{"max_text_len", kLearnedPadding}, {"norm_in", kNormIn}, {"self_cond", kSelfCond}})
    RemoveIfNewer(key, since, nullptr, section["net"], plan);
  return section;
}

void FindConventions(const PriorConfig& prior, ExportPlan& plan) {
  const PriorSamplerConfig& sampler = prior.sampler();
  const auto warn_if = [&](bool holds, std::string_view what) {
    if (holds) plan.warnings.push_back(absl::StrCat("this prior ", what));
  };
  warn_if(prior.normalize_embeds(), "expects embeddings of unit length, and Python scales only those of its own CLIP.");
  warn_if(sampler.solver() == SamplerConfig::dpm_solver, "samples with dpm_solver, which Python lacks.");
  warn_if(sampler.solver() == SamplerConfig::ddim && sampler.has_steps() && sampler.ddim_eta() != 1,
          "has a prior.sampler.ddim_eta, which Python takes only as an argument of p_sample_loop_ddim.");
  warn_if(sampler.clip_estimates() == PredictsXStart(prior),
          "has prior.sampler.clip_estimates, and Python clips just if it does not predict x_start.");
  warn_if(!PredictsXStart(prior) && (sampler.sampling_clamp_l2norm() || sampler.sampling_final_clamp_l2norm()),
          "scales its estimates when it samples, and Python does that only with predict_x_start.");
  warn_if(prior.diffusion().p2_loss_weight_gamma() > 0, "has p2 weighting, which Python's training of a prior lacks.");
}

// To the bit as Python computes them.
at::Tensor RotaryFrequencies(const PriorNetworkConfig& net) {
  const int turned = std::min(net.dim_head(), 32);
  return 1 / at::pow(10000.0, at::arange(0, turned, 2, at::kFloat) / turned);
}

}  // namespace

absl::StatusOr<ExportPlan> PriorFormat::PlanExport(const PlanRequest& request) const {
  const PriorConfig& prior = request.stages[0].prior();
  ExportPlan plan = {.package = "dalle2-pytorch"};
  const Version version = ChooseVersion(std::bind_front(MisfitOf, request.stages[0]), plan);
  FindConventions(prior, plan);
  AddMissingRecipes("prior.diffusion", prior.diffusion(), plan);
  Json section = PriorSection(prior, version, plan);
  if (request.clip) section["clip"] = ClipSection(*request.clip, plan);
  plan.config = {{"prior", section}};
  return plan;
}

absl::StatusOr<TensorMap> PriorFormat::Export(const ExportRequest& request) const {
  const ModelLayout& layout = request.layout;
  const PriorNetworkConfig& net = layout.config.prior().net();
  TensorMap state = StateDictAs(PriorNames(request.version, layout), request.weights);
  for (int layer = 0; layer < net.depth() && net.rotary_emb(); ++layer)
    state["net." + RotaryName(layer)] = RotaryFrequencies(net);
  AddSchedule("noise_scheduler.", layout.config.prior().diffusion(), layout.alpha_bar, state);
  return state;
}

}  // namespace dalle2
