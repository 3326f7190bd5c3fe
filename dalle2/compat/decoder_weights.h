// The U-Nets of DALLE2-pytorch and imagen-pytorch, from their files to a checkpoint's tensors and back.
// `stage` counts the cascade's U-Nets from 0.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/compat/python_weights.h"

namespace dalle2 {

// How many U-Nets the file holds.
int64_t CountUnets(const TorchFile& file);

absl::StatusOr<Imported> ImportUnet(const TorchFile& file, const ModelLayout& layout, int64_t stage);

// That U-Net's part of a state_dict that Python's Decoder loads with strict=True. Adds a line to `notes` for each thing
// that Python will do differently.
TensorMap ExportUnet(const ModelLayout& layout, const TensorMap& weights, int64_t stage,
                     std::vector<std::string>& notes);

}  // namespace dalle2
