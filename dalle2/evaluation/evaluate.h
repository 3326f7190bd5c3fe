// What `evaluate` scores: a checkpoint, stages that draw together, or images that are drawn already. The results are
// on rank 0.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "dalle2/distributed/job.h"
#include "dalle2/sampling/cascade.h"
#include "dalle2/tracking/metrics_log.h"

namespace dalle2 {

// The losses and scores that training would log for it, on its validation split.
absl::StatusOr<Metrics> EvaluateCheckpoint(const Path& checkpoint, Config config, bool averaged, const Job& job);

// Draws for the captions of the validation split that `config` has, which is that of the last stage. Its
// encoder section has only overrides, which say where the stages' frozen models are now.
absl::StatusOr<Metrics> EvaluateCascade(Cascade& cascade, Config config, bool averaged, const Job& job);

// Both are read as data.url is. Without data.image_size, they get the size of the first generated image.
absl::StatusOr<Metrics> EvaluateImages(const std::string& real, const std::string& generated, Config config,
                                       const Job& job);

}  // namespace dalle2
