// The VAEs of DALLE-pytorch's train_vae.py, of OpenAI and of taming-transformers. Each is imported as a run.
#pragma once

#include "dalle2/compat/hparams.h"
#include "dalle2/families/python_format.h"

namespace dalle2 {

inline constexpr Version kExportedDallePytorch = {1, 6, 6};

class VaeFormat : public PythonFormat {
 public:
  Traits traits() const override { return {.exports_checkpoint = true}; }
  bool RecognizesWeights(const ImportRequest& request) const override;
  absl::StatusOr<ImportedRuns> Import(const ImportRequest& request) const override;
  absl::StatusOr<ExportPlan> PlanExport(const PlanRequest& request) const override;
  absl::StatusOr<TensorMap> Export(const ExportRequest& request) const override;
};

// For DALL-E 1, whose files hold their VAE too.

// `weights` are those of the whole DALL-E, and `hparams` is its file's vae_params.
absl::StatusOr<ImportedStage> ImportInnerVae(const ImportRequest& request, const TensorMap& weights,
                                             const Pickled& hparams);
// The arguments of DALLE-pytorch's DiscreteVAE.
Json VaeHparams(const VaeConfig& vae, int image_size);

// The entries whose names begin with `prefix`, without it.
TensorMap WithPrefix(const TensorMap& weights, std::string_view prefix);

}  // namespace dalle2
