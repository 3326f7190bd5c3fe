// imagen-pytorch's JSON configs, and the weights of its U-Nets. tools/peer/compare_versions.py finds which versions
// compute the same, by running each release.
#pragma once

#include "dalle2/families/python_format.h"

namespace dalle2 {

class ImagenFormat : public PythonFormat {
 public:
  Traits traits() const override { return {.imports_with_config = true}; }
  bool RecognizesJson(const Json& json) const override;
  absl::StatusOr<Recipe> ReadJson(const Json& json, std::vector<std::string>& notes) const override;
  int64_t CountNetworks(const TorchFile& file) const override;
  absl::StatusOr<Json> StoredConfig(const TorchFile& file, std::vector<std::string>& notes) const override;
  Versions versions() const override;
  absl::Status AdaptTo(const Version& version, Config& config, std::vector<std::string>& notes) const override;
  absl::StatusOr<Imported> ImportWithConfig(const NetworkRequest& request) const override;
  // These two only refuse the files of versions before 2.0.0, so that the reason comes before any error in a config.
  bool RecognizesWeights(const ImportRequest& request) const override;
  absl::StatusOr<ImportedRuns> Import(const ImportRequest& request) const override;

  absl::StatusOr<ExportPlan> PlanExport(const PlanRequest& request) const override;
  absl::StatusOr<TensorMap> Export(const ExportRequest& request) const override;
};

// Where a file keeps the U-Net at this place of the cascade.
PythonNames ImagenNames(const ModelLayout& layout, int64_t stage);

}  // namespace dalle2
