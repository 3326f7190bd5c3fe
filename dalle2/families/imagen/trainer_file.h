// What a file from ImagenTrainer.save says about its run, beside the tensors.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/compat/json_section.h"
#include "dalle2/compat/torch_file.h"
#include "dalle2/config/config.pb.h"

namespace dalle2 {

// A JSON config with the file's model and the settings of its optimizers. It is null if the file has no model config,
// which Python stores only for a model that ImagenConfig or ElucidatedImagenConfig made.
absl::StatusOr<Json> StoredImagenConfig(const TorchFile& file, std::vector<std::string>& notes);

// Adds a note for each setting in which `config` would take another step after `step` than Python's `optimizer`.
void CompareOptimizers(const Pickled& optimizer, const OptimizerConfig& config, int64_t step,
                       std::vector<std::string>& notes);

}  // namespace dalle2
