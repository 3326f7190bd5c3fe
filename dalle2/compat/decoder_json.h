// The JSON config of DALLE2-pytorch's train_decoder.py, with its defaults and its older key names.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/config/config.pb.h"

namespace dalle2 {

// Adds a line to `notes` for each key that has no effect here.
absl::StatusOr<Config> TranslateDecoderJson(std::string_view text, std::vector<std::string>& notes);

}  // namespace dalle2
