#include "dalle2/compat/dalle2_pytorch_export.h"

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "dalle2/compat/clip_files.h"
#include "dalle2/compat/dalle2_pytorch.h"
#include "dalle2/config/differences.h"

namespace dalle2 {
namespace {

// Those that can be installed, newest first. 0.15.4 computes what 0.16.0 does.
constexpr std::string_view kReleases =
    "1.15.6 1.15.5 1.15.4 1.15.3 1.15.2 1.15.1 1.15.0 1.14.2 1.14.1 1.14.0 1.12.4 1.12.3 1.12.2 1.12.1 1.12.0 "
    "1.11.4 1.11.2 1.11.1 1.11.0 1.10.9 1.10.8 1.10.7 1.10.6 1.10.5 1.10.4 1.10.3 1.10.2 1.10.1 1.10.0 1.9.0 1.8.4 "
    "1.8.3 1.8.2 1.8.1 1.8.0 1.7.0 1.6.5 1.6.4 1.6.3 1.6.2 1.6.1 1.6.0 1.5.0 1.4.6 1.4.5 1.4.4 1.4.3 1.4.2 1.4.1 "
    "1.4.0 1.2.2 1.2.1 1.2.0 1.1.0 1.0.6 1.0.5 1.0.4 1.0.3 1.0.1 1.0.0 0.26.2 0.26.1 0.26.0 0.25.2 0.25.1 0.25.0 "
    "0.24.3 0.24.2 0.24.1 0.24.0 0.23.10 0.23.9 0.23.8 0.23.7 0.23.6 0.23.5 0.23.4 0.23.3 0.23.2 0.23.1 0.23.0 "
    "0.22.3 0.22.1 0.22.0 0.21.3 0.21.2 0.21.1 0.21.0 0.20.1 0.20.0 0.19.6 0.19.5 0.19.4 0.19.3 0.19.2 0.19.1 "
    "0.19.0 0.18.0 0.17.1 0.17.0 0.16.19 0.16.18 0.16.17 0.16.16 0.16.15 0.16.14 0.16.13 0.16.12 0.16.11 0.16.10 "
    "0.16.9 0.16.8 0.16.7 0.16.6 0.16.5 0.16.3 0.16.2 0.16.1 0.16.0";

constexpr Version kOpenClipInConfig = {1, 11, 2};
constexpr Version kPydantic2 = {1, 15, 0};

}  // namespace

Version ChooseVersion(const std::function<Misfit(const Version&)>& misfit_of, ExportPlan& plan) {
  std::optional<Version> best;
  for (const std::string_view release : absl::StrSplit(kReleases, ' ')) {
    const Version version = Version::Parse(release).value();
    const Misfit misfit = misfit_of(version);
    if (!misfit.in_network.empty()) continue;
    if (!best || misfit.in_settings.empty()) best = version;
    if (misfit.in_settings.empty()) break;
  }
  const Version chosen = best.value_or(kNewestDalle2Pytorch);
  plan.version = chosen;
  const std::string name = chosen.ToString();
  const Misfit misfit = misfit_of(chosen);
  if (!best) {
    plan.obstacles.push_back(absl::StrCat("No version has all of this model's options together, and ", name,
                                          " differs in ", absl::StrJoin(misfit.in_network, ", "), "."));
  } else if (!misfit.in_settings.empty()) {
    plan.warnings.push_back(absl::StrCat("DALLE2-pytorch ", name, " computes this network, and differs in ",
                                         absl::StrJoin(misfit.in_settings, ", "), "."));
  }
  if (chosen < kPydantic2) {
    plan.warnings.push_back(
        absl::StrCat("this model has the mathematics of an old version. Install it with: pip install ", plan.package,
                     "==", name, " 'pydantic<2'"));
  }
  return chosen;
}

void AddDifferences(const Config& ours, const Config& theirs, Misfit& misfit) {
  for (const Difference& difference : Differences(ours, theirs)) {
    const bool is_setting = difference.may_change || difference.key.ends_with("cond_drop_prob");
    std::vector<std::string>& keys = is_setting ? misfit.in_settings : misfit.in_network;
    if (std::ranges::count(keys, difference.key) == 0) keys.push_back(difference.key);
  }
}

void RemoveIfNewer(const std::string& key, const Version& since, const Json& older, Json& section, ExportPlan& plan) {
  if (plan.version >= since || !section.contains(key)) return;
  // This visits each item of a list, or the one value.
  const Json& values = section.at(key);
  if (!older.is_null() && std::any_of(values.begin(), values.end(), [&](const Json& value) { return value != older; }))
    plan.warnings.push_back(
        absl::StrCat(key, " is left out, as DALLE2-pytorch has it only from ", since.ToString(), "."));
  section.erase(key);
}

void AddMissingRecipes(const std::string& section, const DiffusionConfig& diffusion, ExportPlan& plan) {
  if (diffusion.prediction() == DiffusionConfig::flow)
    plan.obstacles.push_back(section + ".prediction is flow, and Python has no flow matching.");
  if (diffusion.has_beta_start() || diffusion.has_beta_end())
    plan.obstacles.push_back(section + " has beta_start or beta_end, and Python's schedules have fixed ends.");
  if (diffusion.has_min_snr_gamma())
    plan.warnings.push_back(section + " has min_snr_gamma, which Python's training lacks.");
  if (diffusion.has_logit_normal())
    plan.warnings.push_back(section + " has logit_normal, which Python's training lacks.");
}

Json ClipSection(std::string_view name, ExportPlan& plan) {
  for (const std::string& known : KnownClipNames()) {
    if (name != known && name != HubModelOf(known)) continue;
    // OpenAI's names have a slash, as in ViT-L/14, and OpenCLIP's have none.
    if (absl::StrContains(known, '/')) return {{"make", "openai"}, {"model", known}};
    if (plan.version >= kOpenClipInConfig) return {{"make", "open_clip"}, {"model", known}};
  }
  plan.warnings.push_back(
      absl::StrCat("Python's config cannot name the CLIP ", name,
                   ". Before you load the weights, set model.clip to an adapter whose own `clip` is that model."));
  return {};
}

TensorMap StateDictAs(const PythonNames& names, const TensorMap& weights) {
  TensorMap all = weights;
  for (const auto& [name, shape] : names.unused) all.emplace(name, at::zeros(shape));
  TensorMap state;
  for (const auto& [name, tensor] : all) {
    if (!names.absent.contains(name)) state[names.prefix + names.key(name)] = tensor;
  }
  return state;
}

}  // namespace dalle2
