// DALLE2-pytorch's DiffusionPrior: the JSON config of train_diffusion_prior.py, and its weights.
#pragma once

#include "dalle2/families/python_format.h"

namespace dalle2 {

class PriorFormat : public PythonFormat {
 public:
  Traits traits() const override { return {.imports_with_config = true, .may_hold_clip = true}; }
  void Describe(const Task& task, ModelLayout& layout) const override;
  bool RecognizesJson(const Json& json) const override;
  absl::StatusOr<Recipe> ReadJson(const Json& json, std::vector<std::string>& notes) const override;
  int64_t CountNetworks(const TorchFile& file) const override;
  absl::StatusOr<Json> StoredConfig(const TorchFile& file, std::vector<std::string>& notes) const override;
  Versions versions() const override;
  absl::Status AdaptTo(const Version& version, Config& config, std::vector<std::string>& notes) const override;
  absl::StatusOr<Imported> ImportWithConfig(const NetworkRequest& request) const override;
  absl::StatusOr<ExportPlan> PlanExport(const PlanRequest& request) const override;
  absl::StatusOr<TensorMap> Export(const ExportRequest& request) const override;
};

}  // namespace dalle2
