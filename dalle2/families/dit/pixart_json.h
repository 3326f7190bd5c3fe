// Between our config and the config files of diffusers' transformer and scheduler.
#pragma once

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "dalle2/compat/json_section.h"

namespace dalle2 {

// `resolved` has its defaults written out.
Json TransformerJson(const DitConfig& resolved);
Json SchedulerJson(const DitConfig& resolved);

// Each refuses what would train or compute something else here. What only samples differently gets a line in `notes`.
// The scheduler is read once `config` says whether it works on latents.
absl::Status ReadTransformerJson(const Json& json, DitConfig& config, std::vector<std::string>& notes);
absl::Status ReadSchedulerJson(const Json& json, DitConfig& config, std::vector<std::string>& notes);

}  // namespace dalle2
