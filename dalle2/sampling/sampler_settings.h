// Changes how a cascade's stages sample, without changing their networks.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "dalle2/sampling/cascade.h"

namespace dalle2 {

// Whether this "key=value" sets a key that some family lets `sample` change.
bool IsSamplingOverride(std::string_view text);

// Applies such overrides, each to the stages that have its key.
absl::Status OverrideSampling(const std::vector<std::string>& overrides, Cascade& cascade);

// Sets the image stages' steps and guidance. Each list has one value for each, or one for all. A single scale passes
// over the upsamplers that have no condition.
absl::Status SetDecoderSamplers(const std::vector<int>& steps, const std::vector<double>& cond_scales,
                                Cascade& cascade);

}  // namespace dalle2
