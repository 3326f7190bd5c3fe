#include "dalle2/training/score_sheet.h"

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_format.h"
#include "dalle2/base/environment.h"
#include "dalle2/base/hash.h"
#include "dalle2/nn/layers.h"
#include "dalle2/training/whole_batch.h"

namespace dalle2 {

Path FeatureCacheFolder(const EvaluateConfig& config) {
  if (config.has_cache_dir()) return config.cache_dir();
  return CacheHome(CurrentEnvironment()) / Path("dalle2/features");
}

at::Tensor ShareOf(const Communicator& group, const at::Tensor& rows) {
  const int64_t share = (rows.size(0) + group.size() - 1) / group.size();
  return rows.index_select(0, at::arange(group.rank() * share, (group.rank() + 1) * share) % rows.size(0));
}

ScoreSheet::ScoreSheet(EvaluateConfig config, const FeatureExtractor& extractor, Communicator& group, at::Device device,
                       std::string_view source, std::optional<BatchShare> share)
    : config_(std::move(config)),
      extractor_(extractor),
      group_(group),
      share_(std::move(share)),
      device_(device),
      cache_(FeatureCacheFolder(config_) /
             absl::StrFormat("1_%016x.safetensors", Hash(extractor.fingerprint, source))) {}

TensorMap ScoreSheet::InParts(int64_t rows, const std::function<TensorMap(int64_t, int64_t)>& find) const {
  const at::NoGradGuard no_grad;
  // TF32 would make a score depend on the GPU. LibTorch's guard covers cuBLAS, and not cuDNN's convolutions.
  const at::NoTF32Guard exact_products;
  const absl::Cleanup restore = [allowed = at::globalContext().allowTF32CuDNN()] {
    at::globalContext().setAllowTF32CuDNN(allowed);
  };
  at::globalContext().setAllowTF32CuDNN(false);
  std::vector<TensorMap> parts;
  for (int64_t begin = 0; begin < rows; begin += config_.batch_size()) {
    for (auto& [name, values] : parts.emplace_back(find(begin, std::min(begin + config_.batch_size(), rows))))
      values = values.cpu();
  }
  return JoinBatches(parts);
}

// In 8 bits, so that a run's scores are those of the files that `sample` would write.
at::Tensor ScoreSheet::AsFile(const at::Tensor& pictures) const {
  return (AsRgb(pictures.to(device_, at::kFloat).nan_to_num().clamp(0, 1)) * 255).round() / 255;
}

TensorMap ScoreSheet::Describe(const at::Tensor& pictures) const {
  return InParts(pictures.size(0), [&](int64_t begin, int64_t end) {
    return extractor_.describe(AsFile(pictures.slice(0, begin, end)));
  });
}

void ScoreSheet::Collect(const std::string& kind, const TensorMap& own, int64_t count) {
  const TensorMap all = share_ ? GatherBatch(group_, *share_, own) : GatherBatch(group_, own);
  if (group_.rank() == 0) collected_[kind].push_back(SliceBatch(all, 0, count));
}

void ScoreSheet::AddReal(const at::Tensor& real, int64_t count) {
  if (!extractor_.describe) return;
  Collect("real",
          own_real_.emplace_back(cache_.Features(real, [&](const at::Tensor& pictures) { return Describe(pictures); })),
          count);
}

void ScoreSheet::AddGenerated(const at::Tensor& drawn, int64_t count) {
  if (extractor_.describe) Collect("drawn", Describe(drawn), count);
}

void ScoreSheet::AddPairs(const at::Tensor& real, const at::Tensor& drawn, int64_t count) {
  const auto find = [&](int64_t begin, int64_t end) {
    return TensorMap{
        {"value", extractor_.lpips(AsFile(real.slice(0, begin, end)), AsFile(drawn.slice(0, begin, end)))}};
  };
  if (extractor_.lpips) Collect("lpips", InParts(real.size(0), find), count);
}

void ScoreSheet::AddCaptioned(const at::Tensor& drawn, const std::vector<std::string>& captions, int64_t count) {
  const auto find = [&](int64_t begin, int64_t end) {
    const std::vector<std::string> part(captions.begin() + begin, captions.begin() + end);
    at::Tensor captioned = at::empty({end - begin});
    std::ranges::transform(part, captioned.data_ptr<float>(),
                           [](const std::string& caption) { return caption.empty() ? 0 : 1; });
    return TensorMap{{"value", extractor_.cosine(AsFile(drawn.slice(0, begin, end)), part)}, {"captioned", captioned}};
  };
  if (extractor_.cosine) Collect("cosines", InParts(drawn.size(0), find), count);
}

Metrics ScoreSheet::Finish(bool announce) {
  const auto joined = [&](const char* kind) {
    return collected_.contains(kind) ? JoinBatches(collected_[kind]) : TensorMap();
  };
  Findings findings = {.real = joined("real"), .drawn = joined("drawn"), .lpips = joined("lpips")["value"]};
  if (TensorMap cosines = joined("cosines"); !cosines.empty())
    findings.cosines = cosines["value"].masked_select(cosines["captioned"] > 0);
  if (AnyRank(group_, cache_.missed()) && announce) {
    cache_.Keep(findings.real);
    cache_.Write();
  }
  if (!own_real_.empty()) cache_.Keep(JoinBatches(own_real_));
  Clear();
  if (group_.rank() != 0) return {};
  std::vector<std::string> warnings;
  const auto scores = Summarize(config_, findings, warnings);
  for (const std::string& warning : warnings) LOG_IF(WARNING, announce && warned_.insert(warning).second) << warning;
  return {scores.begin(), scores.end()};
}

void ScoreSheet::Clear() {
  own_real_.clear();
  collected_.clear();
}

}  // namespace dalle2
