// A DALLE2-pytorch prior, from that project's files to a checkpoint's tensors and back.
#pragma once

#include "absl/status/statusor.h"
#include "dalle2/compat/python_weights.h"

namespace dalle2 {

absl::StatusOr<Imported> ImportPrior(const TorchFile& file, const ModelLayout& layout);

// A state_dict that Python's DiffusionPrior loads with strict=True.
TensorMap ExportPrior(const ModelLayout& layout, const TensorMap& weights);

}  // namespace dalle2
