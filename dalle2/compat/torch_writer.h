#pragma once

#include "absl/status/statusor.h"
#include "dalle2/base/torch.h"
#include "dalle2/io/file.h"

namespace dalle2 {

// What torch.load reads as `value`: dicts with text keys, tuples, numbers, text, None and host tensors. The file is
// replaced atomically.
absl::Status WriteTorchFile(const Path& path, const c10::IValue& value);

}  // namespace dalle2
