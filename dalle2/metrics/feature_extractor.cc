#include "dalle2/metrics/feature_extractor.h"

#include <cmath>
#include <set>

#include "dalle2/base/status.h"
#include "dalle2/base/strings.h"
#include "dalle2/metrics/inception.h"
#include "dalle2/metrics/lpips.h"
#include "dalle2/metrics/statistics.h"

namespace dalle2 {
namespace {

int LayerOf(const EvaluateConfig::InceptionScore& config) {
  return config.has_feature() ? config.feature() : Inception::kLogits;
}

at::Tensor Find(const TensorMap& features, const std::string& name) {
  return features.contains(name) ? features.at(name) : at::empty({0, 0});
}

class Summary {
 public:
  Summary(const Findings& findings, std::vector<std::string>& warnings) : findings_(findings), warnings_(warnings) {}

  void AddFrechet(const std::string& name, const std::string& layer) {
    const at::Tensor real = Find(findings_.real, layer);
    const at::Tensor drawn = Find(findings_.drawn, layer);
    if (Suffice(name, {real, drawn}, 2, real.size(1) + 1)) scores.emplace_back(name, FrechetDistance(real, drawn));
  }

  void AddKid(const EvaluateConfig::Kid& config) {
    const at::Tensor real = Find(findings_.real, absl::StrCat(config.feature()));
    const at::Tensor drawn = Find(findings_.drawn, absl::StrCat(config.feature()));
    if (Suffice("kid", {real, drawn}, 2, config.subset_size())) Add("kid", KernelDistance(real, drawn, config));
  }

  void AddInceptionScore(const EvaluateConfig::InceptionScore& config) {
    const at::Tensor logits = Find(findings_.drawn, absl::StrCat(LayerOf(config)));
    if (Suffice("inception_score", {logits}, 2, int64_t{100} * config.splits()))
      Add("inception_score", InceptionScore(Shuffled(logits, 0), config.splits()));
  }

  void AddMean(const std::string& name, const at::Tensor& values, const std::function<double(double mean)>& finish) {
    if (Suffice(name, {values.defined() ? values : at::empty({0})}, 1, 30))
      scores.emplace_back(name, finish(values.to(at::kDouble).mean().item<double>()));
  }

  std::vector<std::pair<std::string, double>> scores;

 private:
  void Add(const std::string& name, const Estimate& estimate) {
    scores.insert(scores.end(), {{name, estimate.mean}, {name + "_std", estimate.deviation}});
  }

  bool Suffice(const std::string& name, const Tensors& sets, int64_t least, int64_t sound) {
    const int64_t count = std::min(sets.front().size(0), sets.back().size(0));
    const bool finite =
        std::ranges::all_of(sets, [](const at::Tensor& rows) { return rows.isfinite().all().item<bool>(); });
    if (count < least || !finite) {
      warnings_.push_back(absl::StrCat(name, " has no value, as ",
                                       finite ? absl::StrCat("there are only ", count, " images for it.")
                                              : "its network's outputs are not finite."));
      scores.emplace_back(name, NAN);
      return false;
    }
    if (count < sound) {
      warnings_.push_back(absl::StrCat(name, " is taken on ", count, " images, which is too few: it wants at least ",
                                       WithCommas(sound),
                                       ". Compare it only with values from as many, or raise evaluate.samples."));
    }
    return true;
  }

  const Findings& findings_;
  std::vector<std::string>& warnings_;
};

}  // namespace

std::map<std::string, bool> ConfiguredScores(const EvaluateConfig& config) {
  std::map<std::string, bool> scores;
  if (config.has_fid()) scores["fid"] = false;
  if (config.has_kid()) scores["kid"] = false;
  if (config.has_inception_score()) scores["inception_score"] = true;
  if (config.has_lpips()) scores["lpips"] = false;
  if (config.has_clip_score()) scores["clip_score"] = true;
  if (config.has_fd_dinov2()) scores["fd_dinov2"] = false;
  return scores;
}

std::set<int> InceptionLayers(const EvaluateConfig& config) {
  std::set<int> layers;
  if (config.has_fid()) layers.insert(config.fid().feature());
  if (config.has_kid()) layers.insert(config.kid().feature());
  if (config.has_inception_score()) layers.insert(LayerOf(config.inception_score()));
  return layers;
}

absl::Status CheckEvaluateConfig(const EvaluateConfig& config, int64_t image_size) {
  for (const int layer : InceptionLayers(config)) {
    if (layer != Inception::kLogits && std::ranges::count(Inception::kPooled, layer) == 0)
      return BadInput("evaluate: Inception has no feature of ", layer, ". Give 64, 192, 768 or 2048.");
  }
  if (const int64_t least = Lpips::LeastSide(config.lpips().net_type()); config.has_lpips() && image_size < least) {
    return BadInput("evaluate.lpips.net_type needs images of at least ", least, " pixels, and these have ", image_size,
                    ". vgg takes the smallest, of 16.");
  }
  return absl::OkStatus();
}

std::vector<std::pair<std::string, double>> Summarize(const EvaluateConfig& config, const Findings& findings,
                                                      std::vector<std::string>& warnings) {
  Summary summary(findings, warnings);
  if (config.has_fid()) summary.AddFrechet("fid", absl::StrCat(config.fid().feature()));
  if (config.has_kid()) summary.AddKid(config.kid());
  if (config.has_inception_score()) summary.AddInceptionScore(config.inception_score());
  if (config.has_lpips()) {
    summary.AddMean("lpips", findings.lpips, [&](double mean) {
      return config.lpips().reduction() == EvaluateConfig::Lpips::sum
                 ? mean * static_cast<double>(findings.lpips.size(0))
                 : mean;
    });
  }
  if (config.has_clip_score())
    summary.AddMean("clip_score", findings.cosines, [](double mean) { return std::max(100 * mean, 0.0); });
  if (config.has_fd_dinov2()) summary.AddFrechet("fd_dinov2", "dinov2");
  return summary.scores;
}

}  // namespace dalle2
