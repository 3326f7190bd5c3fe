// The config's keys that select parameters by name: train.freeze and optimizer.groups. See docs/fine_tuning.md.
#pragma once

#include <string>

#include "absl/status/status.h"
#include "dalle2/config/config.pb.h"
#include "dalle2/nn/freezing.h"

namespace dalle2 {

Freezing FreezingOf(const Config& config, const Network& network);

// Refuses patterns and groups that would have no effect, and the keys that need train.init_from.
absl::Status CheckFineTuning(const Config& config, const Network& network);

// "1,200 parameters", or "1,000 parameters (200 more are frozen)".
std::string DescribeTrainedParameters(const Config& config, const Network& network);

// A line for each parameter, in the order of the forward pass: its name, its shape, its size, and how it is trained.
std::string ListParameters(const Config& config, const Network& network);

}  // namespace dalle2
