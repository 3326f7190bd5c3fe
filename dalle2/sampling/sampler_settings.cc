#include "dalle2/sampling/sampler_settings.h"

#include "absl/strings/str_format.h"
#include "dalle2/base/status.h"
#include "dalle2/config/fields.h"
#include "dalle2/recipes/load_config.h"

namespace dalle2 {

absl::Status OverrideSampling(const std::vector<std::string>& overrides, Cascade& cascade) {
  Recipe recipe;
  for (const Cascade::Stage* stage : cascade.stages()) *recipe.add_stage()->mutable_config() = stage->config;
  RETURN_IF_ERROR(OverrideStages(overrides, recipe));
  for (int i = 0; Cascade::Stage* stage : cascade.stages()) {
    Config config = recipe.stage(i++).config();
    RETURN_IF_ERROR(At(stage->folder.string(), stage->family()->SettleSamplingKeys(config)));
    stage->config = config;
  }
  return absl::OkStatus();
}

absl::Status SetDecoderSamplers(const std::vector<int>& steps, const std::vector<double>& cond_scales,
                                Cascade& cascade) {
  const size_t count = cascade.decoders.size();
  for (const size_t given : {steps.size(), cond_scales.size()}) {
    if (given > 0 && count == 0)
      return BadInput("--steps and --cond_scale are for decoders. A prior takes --prior_steps and --prior_cond_scale.");
    if (given > 1 && given != count)
      return BadInput("--steps and --cond_scale take one value, or one for each of the ", count,
                      " decoder stages that run.");
  }
  const bool any_guided =
      std::ranges::any_of(cascade.decoders, [](const Cascade::Stage& stage) { return stage.traits().can_be_guided; });
  for (size_t i = 0; i < count; ++i) {
    Cascade::Stage& stage = cascade.decoders[i];
    const SamplingTraits traits = stage.traits();
    const std::string sampler = stage.family()->name() + ".sampler.";
    if (!steps.empty()) {
      if (!traits.is_diffusion) return BadInput("this model takes a step for each token. Leave --steps out.");
      RETURN_IF_ERROR(SetField(sampler + "steps", absl::StrCat(steps[i % steps.size()]), stage.config));
    }
    const bool passed_over = cond_scales.size() == 1 && any_guided && !traits.can_be_guided;
    if (cond_scales.empty() || passed_over) continue;
    const std::string scale = absl::StrFormat("%.17g", cond_scales[i % cond_scales.size()]);
    RETURN_IF_ERROR(SetField(sampler + "cond_scale", scale, stage.config));
  }
  return absl::OkStatus();
}

}  // namespace dalle2
