#pragma once

#include "absl/status/statusor.h"
#include "dalle2/base/torch.h"
#include "dalle2/compat/torch_file.h"
#include "dalle2/io/file.h"

namespace dalle2 {

// All floating-point tensors of a safetensors file, of a state_dict that torch.save wrote, or of a TorchScript module,
// as fp32. `scripted` is told if it was the last. A file that is damaged or not finite gives an error with its name.
absl::StatusOr<TensorMap> ReadWeightsFile(const Path& path, bool* scripted = nullptr);

// The same for a part of a file, which may also be a whole pickled module.
absl::StatusOr<TensorMap> WeightsIn(const TorchFile& file, const Pickled& value);

// The same for a folder of `transformers`, with only the tensors whose names are `wanted`.
absl::StatusOr<TensorMap> ReadModelFolder(const Path& folder, const std::function<bool(std::string_view)>& wanted);

}  // namespace dalle2
