// `convert import` of a whole DALL-E 2 that a dalle2-laion inference config describes, such as LAION's published one.
// The result is a recipe with the stages prior, unet1, unet2 and so on.
#pragma once

#include <string>

#include "absl/status/status.h"
#include "dalle2/conversion/import.h"

namespace dalle2 {

// Whether --from is such a config, or the name of LAION's models on the hub.
bool NamesLaionConfig(const Path& from);

// `options.saved_by` is for the files that name no version. Nothing is written until all files have been read.
absl::Status ImportLaion(const ImportOptions& options, const std::string& build);

}  // namespace dalle2
