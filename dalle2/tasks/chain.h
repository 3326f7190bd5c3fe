// Checkpoints that were trained apart, put in the order in which they draw.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/checkpoint/checkpoint.h"
#include "dalle2/tasks/frozen_clip.h"

namespace dalle2 {

struct Chain {
  struct Stage {
    Path folder;
    int64_t step;
    Config config;
    std::vector<FrozenModel> frozen;
  };

  // `list` is as FindCheckpoints takes it. Of two checkpoints for one place, the later one counts. It is an error if
  // they were trained with different CLIPs, or if an upsampler takes another size than the stage before draws.
  static absl::StatusOr<Chain> Open(const std::string& list);

  // The prior, then the decoders.
  std::vector<Stage*> stages();

  // The CLIP that the stages were trained with. `given` may say where it is now, and is refused if it is another.
  absl::StatusOr<std::shared_ptr<const FrozenClip>> LoadClip(EncoderConfig given) const;

  std::optional<Stage> clip;
  std::optional<Stage> prior;
  std::vector<Stage> decoders;  // From small to large.
};

}  // namespace dalle2
