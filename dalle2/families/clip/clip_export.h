// A CLIP that we trained, as OpenCLIP's config and state_dict. Our parameters have OpenCLIP's names.
#pragma once

#include "dalle2/families/python_format.h"

namespace dalle2 {

class ClipFormat : public PythonFormat {
 public:
  absl::StatusOr<ExportPlan> PlanExport(const PlanRequest& request) const override;
  absl::StatusOr<TensorMap> Export(const ExportRequest& request) const override { return request.weights; }
};

}  // namespace dalle2
