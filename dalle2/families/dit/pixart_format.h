// The folder of a PixArt pipeline, as diffusers saves and loads it: model_index.json, and a folder for each of the
// transformer, the scheduler, the VAE, T5 and its tokenizer.
#pragma once

#include "dalle2/families/python_format.h"

namespace dalle2 {

class PixArtFormat : public PythonFormat {
 public:
  Traits traits() const override { return {.exports_pipeline = true}; }
  bool RecognizesWeights(const ImportRequest& request) const override { return Exists(request.from / kIndex); }
  absl::StatusOr<ImportedRuns> Import(const ImportRequest& request) const override;
  absl::StatusOr<std::string> ExportPipeline(const PipelineRequest& request) const override;

 private:
  static constexpr const char* kIndex = "model_index.json";
};

}  // namespace dalle2
