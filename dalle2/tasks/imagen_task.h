// A stage of Imagen.
#pragma once

#include "absl/status/statusor.h"
#include "dalle2/compat/python_weights.h"
#include "dalle2/data/layout.h"
#include "dalle2/training/task.h"

namespace dalle2 {

SampleSpec SpecOf(const ImagenConfig& config);

absl::StatusOr<Task> MakeImagenTask(const Config& config, at::Device device);

// The parameters that imagen-pytorch's U-Net has and does not use.
Shapes UnusedInPython(const ImagenConfig& resolved);

}  // namespace dalle2
