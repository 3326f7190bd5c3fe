// DALLE2-pytorch's Decoder: the JSON config of train_decoder.py, and the weights of its U-Nets.
#pragma once

#include "dalle2/families/python_format.h"

namespace dalle2 {

class DecoderFormat : public PythonFormat {
 public:
  Traits traits() const override { return {.imports_with_config = true, .may_hold_clip = true}; }
  void Describe(const Task& task, ModelLayout& layout) const override;
  bool RecognizesJson(const Json& json) const override;
  absl::StatusOr<Recipe> ReadJson(const Json& json, std::vector<std::string>& notes) const override;
  void AddOldDefaults(const Version& version, Json& json) const override;
  int64_t CountNetworks(const TorchFile& file) const override;
  // Python's first U-Net is never an upsampler.
  int64_t FirstPlace(const Config& first) const override { return first.decoder().has_upsampler() ? 1 : 0; }
  bool HoldsStage(const TorchFile& file, int64_t stage) const override;
  absl::StatusOr<Json> StoredConfig(const TorchFile& file, std::vector<std::string>& notes) const override;
  Versions versions() const override;
  absl::Status AdaptTo(const Version& version, Config& config, std::vector<std::string>& notes) const override;
  absl::StatusOr<Imported> ImportWithConfig(const NetworkRequest& request) const override;
  absl::StatusOr<ExportPlan> PlanExport(const PlanRequest& request) const override;
  absl::StatusOr<TensorMap> Export(const ExportRequest& request) const override;
};

}  // namespace dalle2
