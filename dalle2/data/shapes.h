// The built-in data set: 48 kinds of coloured shape, captioned like "a large red circle".
#pragma once

#include <string_view>

#include "absl/status/status.h"
#include "dalle2/io/file.h"

namespace dalle2 {

inline constexpr std::string_view kShapesUrl = "builtin:shapes";

// Writes WebDataset shards into `folder`, unless they are there. Beside them go img_emb_N.npy, whose 12 columns say
// the size, the colour and the shape, and kinds.npy and kinds.txt, with the embedding and the caption of each kind.
absl::Status WriteShapes(const Path& folder);

}  // namespace dalle2
