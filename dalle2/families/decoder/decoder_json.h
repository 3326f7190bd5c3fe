// The JSON config of DALLE2-pytorch's train_decoder.py, with its defaults and its older key names.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/compat/json_section.h"
#include "dalle2/config/config.pb.h"

namespace dalle2 {

// A stage for each U-Net: unet1, unet2 and so on, or one with no name. Adds a line to `notes` for each key that has no
// effect here.
absl::StatusOr<Recipe> TranslateDecoderJson(const Json& json, std::vector<std::string>& notes);

}  // namespace dalle2
