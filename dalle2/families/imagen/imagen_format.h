// The weights of imagen-pytorch's U-Nets.
#pragma once

#include "dalle2/families/python_format.h"

namespace dalle2 {

class ImagenFormat : public PythonFormat {
 public:
  Traits traits() const override { return {.imports_with_config = true}; }
  bool RecognizesJson(const Json& json) const override;
  absl::StatusOr<Recipe> ReadJson(const Json& json, std::vector<std::string>& notes) const override;
  int64_t CountNetworks(const TorchFile& file) const override;
  Versions versions() const override;
  absl::StatusOr<Imported> ImportWithConfig(const NetworkRequest& request) const override;
  absl::StatusOr<ExportPlan> PlanExport(const PlanRequest& request) const override;
  absl::StatusOr<TensorMap> Export(const ExportRequest& request) const override;
};

// Where a file keeps the U-Net at this place of the cascade.
PythonNames ImagenNames(const ModelLayout& layout, int64_t stage);

}  // namespace dalle2
