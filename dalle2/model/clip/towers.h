// CLIP's two transformers, as lists of blocks, with OpenCLIP's parameter names.
//
// The image tower reads `image`, [batch, 3, size, size] in [0, 1], and writes `image_embed`. The text tower reads
// `tokens`, [batch, context_length], and writes `text_embed` and `text_encodings`, which is zero after the end token.
// The embeddings have unit length.
#pragma once

#include "absl/status/statusor.h"
#include "dalle2/config/config.pb.h"
#include "dalle2/nn/network.h"

namespace dalle2 {

// `config` with its defaults written out. An error names the key.
absl::StatusOr<ClipConfig> ResolveClip(ClipConfig config, int64_t image_size);

void AddImageTower(const ClipConfig& resolved, int64_t image_size, Network& network);
void AddTextTower(const ClipConfig& resolved, bool with_encodings, Network& network);

}  // namespace dalle2
