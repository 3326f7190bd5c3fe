// Reads a CLIP that dalle2 trained, for use as a frozen encoder.
#pragma once

#include "absl/status/statusor.h"
#include "dalle2/compat/clip_files.h"

namespace dalle2 {

// The sizes of the CLIP that this config trains, with no weights.
absl::StatusOr<StoredClip> ClipOfConfig(const Config& config);

// `folder` is a run or one of its checkpoints.
absl::StatusOr<StoredClip> ReadClipRun(const Path& folder);

}  // namespace dalle2
