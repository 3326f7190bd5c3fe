// The JSON files in the folder of a pretrained CLIP. What would make it compute something else than ours is refused.
#pragma once

#include "absl/status/statusor.h"
#include "dalle2/config/config.pb.h"
#include "dalle2/io/file.h"

namespace dalle2 {

absl::Status ReadOpenClipConfig(const Path& folder, ClipConfig& config, int& image_size);
absl::Status ReadTransformersConfig(const Path& folder, ClipConfig& config, int& image_size);

}  // namespace dalle2
