// The built-in data set: 48 kinds of coloured shape, captioned like "a large red circle".
#pragma once

#include <string_view>

#include "absl/status/status.h"
#include "dalle2/io/file.h"

namespace dalle2 {

inline constexpr std::string_view kShapesUrl = "builtin:shapes";
// The same shapes on square, wide (3:2) and tall (2:3) images of about one area, a third of each.
inline constexpr std::string_view kMixedShapesUrl = "builtin:mixed_shapes";

// Writes WebDataset shards into `folder`, unless they are there, and kinds.txt with the caption of each kind. The
// embeddings stand in for a CLIP's: img_emb_N.npy and kinds.npy, whose 12 columns say the size, the colour and the
// shape.
absl::Status WriteShapes(const Path& folder, bool with_embeddings, bool mixed = false);

}  // namespace dalle2
