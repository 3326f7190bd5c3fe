// The checkpoints of DALLE-pytorch's train_dalle.py. One is imported as a recipe with the stages `vae` and `dalle`.
#pragma once

#include "dalle2/families/python_format.h"

namespace dalle2 {

class DalleFormat : public PythonFormat {
 public:
  Traits traits() const override { return {.exports_checkpoint = true}; }
  void Describe(const Task& task, ModelLayout& layout) const override;
  bool RecognizesWeights(const ImportRequest& request) const override;
  absl::StatusOr<ImportedRuns> Import(const ImportRequest& request) const override;
  absl::StatusOr<ExportPlan> PlanExport(const PlanRequest& request) const override;
  absl::StatusOr<TensorMap> Export(const ExportRequest& request) const override;
};

}  // namespace dalle2
