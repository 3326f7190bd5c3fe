// Changes how a cascade's stages sample, without changing their networks.
#pragma once

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "dalle2/sampling/cascade.h"

namespace dalle2 {

// Applies each "key=value" of a model's section to the stages that have that model.
absl::Status OverrideSampling(const std::vector<std::string>& overrides, Cascade& cascade);

// Sets the image stages' steps and guidance. Each list has one value for each, or one for all. A single scale passes
// over the upsamplers that have no condition.
absl::Status SetDecoderSamplers(const std::vector<int>& steps, const std::vector<double>& cond_scales,
                                Cascade& cascade);

}  // namespace dalle2
