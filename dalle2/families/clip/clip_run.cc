#include "dalle2/families/clip/clip_run.h"

#include "dalle2/base/status.h"
#include "dalle2/checkpoint/checkpoint.h"
#include "dalle2/checkpoint/history.h"
#include "dalle2/model/clip/clip.h"
#include "dalle2/model/clip/towers.h"

namespace dalle2 {

absl::StatusOr<StoredClip> ClipOfConfig(const Config& config) {
  if (!config.has_clip()) return BadInput("its model is no CLIP.");
  return StoredClip{.config = config.clip(), .image_size = config.data().image_size()};
}

absl::StatusOr<StoredClip> ReadClipRun(const Path& folder) {
  ASSIGN_OR_RETURN(const Path found, FindCheckpoint(folder));
  ASSIGN_OR_RETURN(CheckpointReader reader, CheckpointReader::Open(found));
  absl::StatusOr<StoredClip> clip = ClipOfConfig(reader.manifest().config());
  if (!clip.ok()) return BadInput(found.string(), " is not a checkpoint of a CLIP.");
  clip->weights_file = found;
  const Network network = BuildClip(clip->config, clip->image_size);
  for (const auto& [name, parameter] : network.Parameters()) clip->weights[name] = at::empty(parameter->shape);
  RETURN_IF_ERROR(reader.ReadWeights(clip->weights, /*averaged=*/true).status());
  return clip;
}

}  // namespace dalle2
