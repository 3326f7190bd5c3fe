// Collects the features of images on all ranks, and only then takes statistics. All ranks call each method, in one
// order.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "dalle2/distributed/comm/communicator.h"
#include "dalle2/distributed/parallel/batch_split.h"
#include "dalle2/metrics/feature_extractor.h"
#include "dalle2/tracking/metrics_log.h"
#include "dalle2/training/feature_cache.h"

namespace dalle2 {

// This rank's part of some rows. All get equally many, so the last ranks may get the first rows again.
at::Tensor ShareOf(const Communicator& group, const at::Tensor& rows);

Path FeatureCacheFolder(const EvaluateConfig& config);

class ScoreSheet {
 public:
  // `source` names the real images, so that those of other sources do not push them out of the cache. Without
  // `share`, all ranks have equally many rows of a batch, as ShareOf gives them.
  ScoreSheet(EvaluateConfig config, const FeatureExtractor& extractor, Communicator& group, at::Device device,
             std::string_view source, std::optional<BatchShare> share = std::nullopt);

  // Each takes this rank's share of a batch, in [0, 1], of which the first `count` over all ranks are used.
  void AddReal(const at::Tensor& real, int64_t count);
  void AddGenerated(const at::Tensor& drawn, int64_t count);
  void AddPairs(const at::Tensor& real, const at::Tensor& drawn, int64_t count);
  void AddCaptioned(const at::Tensor& drawn, const std::vector<std::string>& captions, int64_t count);

  // The scores, on the group's first rank. With `announce` it logs each warning once. The sheet is then blank again.
  Metrics Finish(bool announce);
  void Clear();

 private:
  // `find` gets a few rows at a time, as [begin, end).
  TensorMap InParts(int64_t rows, const std::function<TensorMap(int64_t begin, int64_t end)>& find) const;
  TensorMap Describe(const at::Tensor& pictures) const;
  at::Tensor AsFile(const at::Tensor& pictures) const;
  void Collect(const std::string& kind, const TensorMap& own, int64_t count);

  EvaluateConfig config_;
  const FeatureExtractor& extractor_;
  Communicator& group_;
  std::optional<BatchShare> share_;
  at::Device device_;
  FeatureCache cache_;
  std::vector<TensorMap> own_real_;
  std::map<std::string, std::vector<TensorMap>> collected_;  // On the first rank.
  std::set<std::string> warned_;
};

}  // namespace dalle2
