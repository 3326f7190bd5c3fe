// The JSON config of DALLE2-pytorch's train_diffusion_prior.py, with its defaults.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/compat/json_section.h"
#include "dalle2/config/config.pb.h"

namespace dalle2 {

// Adds a line to `notes` for each key that has no effect here.
absl::StatusOr<Config> TranslatePriorJson(const Json& json, std::vector<std::string>& notes);

}  // namespace dalle2
