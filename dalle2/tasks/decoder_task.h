// DALL-E 2's decoder, and its upsamplers.
#pragma once

#include "absl/status/statusor.h"
#include "dalle2/data/layout.h"
#include "dalle2/training/task.h"

namespace dalle2 {

SampleSpec SpecOf(const DecoderConfig& config);

absl::StatusOr<Task> MakeDecoderTask(const Config& config, at::Device device);

}  // namespace dalle2
