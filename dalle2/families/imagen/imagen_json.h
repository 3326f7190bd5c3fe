// The JSON config of imagen-pytorch's `imagen train`, with the defaults of its configs.py.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/compat/json_section.h"
#include "dalle2/config/config.pb.h"

namespace dalle2 {

// A stage for each U-Net that is not a NullUnet, named by its place: unet1, unet2 and so on. A list of one U-Net gives
// a stage with no name. Adds a line to `notes` for each key that has no effect here.
absl::StatusOr<Recipe> TranslateImagenJson(const Json& json, std::vector<std::string>& notes);

}  // namespace dalle2
