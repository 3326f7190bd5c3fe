#pragma once

#include "absl/status/statusor.h"
#include "dalle2/base/torch.h"
#include "dalle2/compat/json_section.h"
#include "dalle2/io/file.h"

namespace dalle2 {

// Writes what torch.load reads as a dict of `entries`, with tuples for their lists, and of `state_dict` under `key`.
// The tensors are on the host. The file is replaced atomically.
absl::Status WriteTorchFile(const Path& path, const Json& entries, const std::string& key, const TensorMap& state_dict);

}  // namespace dalle2
